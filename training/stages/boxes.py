"""The dense branch learns presence, size and offset."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from houghnet.models.boxes import cell_centres
from houghnet.models.card import Category
from houghnet.models.dense import DenseMaps
from houghnet.models.geometry import STRIDE
from houghnet.models.network import HoughNet
from houghnet.training.losses import Losses, dense_losses, extent_losses
from houghnet.training.recipe import Objective
from houghnet.training.stages.base import Source, Views, ViewStage
from houghnet.training.targets import Objects
from houghnet.training.views import View


def objects_in(view: View, categories: Sequence[Category]) -> Objects:
    index = {category.id: label for label, category in enumerate(categories)}
    instances = view.instances
    return Objects(
        torch.from_numpy(view.boxes(instances)),
        torch.tensor([index[instance.category_id] for instance in instances], dtype=torch.long),
        torch.tensor([instance.crowd for instance in instances], dtype=torch.bool),
    )


class BoxStage(ViewStage):
    def __init__(
        self,
        network: nn.Module,
        views: Views,
        source: Source,
        dropout: float,
        *,
        whole: HoughNet,
        objective: Objective,
    ) -> None:
        super().__init__(network, views, source, dropout)
        self.categories, self.dense = whole.card.categories, whole.dense
        self.objective: Objective = objective

    def items(self, epoch: int) -> Sequence[View]:
        return self.views(epoch)  # an image with no objects teaches what is not one

    def load(
        self, items: Sequence[View], seeds: Sequence[int]
    ) -> tuple[list[Tensor], list[Objects]]:
        return self.levels(items, seeds), [objects_in(view, self.categories) for view in items]

    def losses(self, outputs: DenseMaps, targets: list[Objects]) -> Losses:
        logits = self.dense.logits(outputs.votes)
        losses = dense_losses(logits, outputs.boxes, targets, STRIDE, self.objective)
        points = cell_centres(logits[..., ::2, ::2], 2 * STRIDE)
        return losses | extent_losses(outputs.extents, points, targets)
