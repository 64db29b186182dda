"""The dense branch learns presence, size and offset."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.dense import DenseMaps
from houghnet.models.heads.extents import STRIDE
from houghnet.models.ops.boxes import cell_centres
from houghnet.models.spec.card import Category
from houghnet.training.augment.views import View
from houghnet.training.losses.dense import Losses, dense_losses, extent_losses
from houghnet.training.losses.targets import Objects
from houghnet.training.recipe import Objective
from houghnet.training.tasks.base import HeadStage, Source, Views


def objects_in(view: View, categories: Sequence[Category]) -> Objects:
    index = {category.id: label for label, category in enumerate(categories)}
    instances = view.instances
    return Objects(
        torch.from_numpy(view.boxes(instances)),
        torch.tensor([index[instance.category_id] for instance in instances], dtype=torch.long),
        torch.tensor([instance.crowd for instance in instances], dtype=torch.bool),
    )


class BoxStage(HeadStage):
    learns_from_empty = True

    def __init__(
        self,
        network: nn.Module,
        views: Views,
        source: Source,
        dropout: float,
        *,
        whole: DetrNet,
        objective: Objective,
        voter_dropout: float = 0,
    ) -> None:
        super().__init__(network, views, source, dropout)
        self.categories, self.dense = whole.card.categories, whole.dense
        self.objective: Objective = objective
        self.voter_dropout = voter_dropout

    def load(
        self, items: Sequence[View], seeds: Sequence[int]
    ) -> tuple[list[Tensor], list[Objects]]:
        inputs = [*self.levels(items, seeds), self._heard(items[0], seeds)]
        return inputs, [objects_in(view, self.categories) for view in items]

    def _heard(self, view: View, seeds: Sequence[int]) -> Tensor:
        """Silence squares of 2x2 voters, so that no score rests on the few cells at a centre."""
        width, height = (side // (2 * STRIDE) for side in view.fit.canvas)
        draws = np.stack([np.random.default_rng(seed).random((1, height, width)) for seed in seeds])
        heard = (draws >= self.voter_dropout) / (1 - self.voter_dropout)
        return torch.from_numpy(heard.repeat(2, axis=2).repeat(2, axis=3)).float()

    def losses(self, outputs: DenseMaps, targets: list[Objects]) -> Losses:
        logits = self.dense.logits(outputs.votes)
        losses = dense_losses(logits, outputs.boxes, targets, STRIDE, self.objective)
        points = cell_centres(logits[..., ::2, ::2], 2 * STRIDE)
        return losses | extent_losses(outputs.extents, points, targets)
