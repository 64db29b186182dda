"""What the stages share: views in, the trunk's features and moved labels out."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from houghnet.models.backbones.trunk import LEVELS, Features
from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.dense import DenseMaps
from houghnet.models.ops.boxes import sizes
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Instance
from houghnet.training.engine.loop import Stage

Views = Callable[[int], Sequence[View]]
"""An epoch's views."""
Source = Callable[[Sequence[View]], Features]
"""The trunk's features of views that share a shape."""


@torch.no_grad()
def frozen_dense(network: DetrNet, levels: Sequence[Tensor]) -> DenseMaps:
    """For a stage that builds on the dense branch, in the precision that the levels have."""
    with torch.autocast(levels[0].device.type, torch.bfloat16, levels[0].dtype == torch.bfloat16):
        maps: DenseMaps = network.dense(*levels)
    return maps


def jittered(boxes: Tensor, rng: np.random.Generator, amount: float, limit: float) -> Tensor:
    """Each side moved as a detector's would be. `amount` and `limit` are shares of the size."""
    noise = rng.normal(0, amount, boxes.shape).clip(-limit, limit)
    return boxes + torch.from_numpy(noise).to(boxes) * sizes(boxes).repeat(1, 2)


class ViewStage(Stage[View]):
    learns_from_empty = False
    """Whether an image with no objects teaches what is not one."""

    def __init__(self, network: nn.Module, views: Views) -> None:
        self.network, self.views = network, views

    def teaches(self, instance: Instance) -> bool:
        """Whether an object has the label that this stage learns from."""
        return not instance.crowd

    def instances(self, view: View) -> list[Instance]:
        return [instance for instance in view.instances if self.teaches(instance)]

    def items(self, epoch: int) -> Sequence[View]:
        return [view for view in self.views(epoch) if self.learns_from_empty or self.count(view)]

    def count(self, item: View) -> int:
        return len(self.instances(item))

    def shape(self, item: View) -> Hashable:
        return item.fit.canvas


class HeadStage(ViewStage):
    """A head that learns from a frozen trunk's features."""

    def __init__(self, network: nn.Module, views: Views, source: Source, dropout: float) -> None:
        super().__init__(network, views)
        self.source, self.dropout = source, dropout

    def levels(self, views: Sequence[View], seeds: Sequence[int]) -> list[Tensor]:
        """The three levels, with some of each image's channels hidden."""
        features = self.source(views)
        levels = []
        for number, name in enumerate(LEVELS):
            maps = features[name]
            draws = [np.random.default_rng([seed, number]).random(maps.shape[1]) for seed in seeds]
            kept = torch.from_numpy((np.stack(draws) >= self.dropout) / (1 - self.dropout))
            levels.append(maps * kept.to(maps)[..., None, None])
        return levels

    def jittered_boxes(self, view: View, seed: int, amount: float) -> Tensor:
        boxes = torch.from_numpy(view.boxes(self.instances(view)))
        return jittered(boxes, np.random.default_rng(seed), amount, 0.25)
