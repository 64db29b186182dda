"""Full training: the trunk learns together with the dense branch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from houghnet.models.backbones.trunk import LEVELS
from houghnet.models.heads.dense import DenseHead, DenseMaps
from houghnet.training.augment.views import View
from houghnet.training.tasks.boxes import BoxStage


class Whole(nn.Module):
    def __init__(self, trunk: nn.Module, dense: DenseHead) -> None:
        super().__init__()
        self.trunk, self.dense = trunk, dense

    def forward(self, images: Tensor, heard: Tensor) -> DenseMaps:
        features = self.trunk(images)
        maps: DenseMaps = self.dense(*(features[level] for level in LEVELS), heard)
        return maps


class EndToEndStage(BoxStage):
    """Set `network` to a `Whole`: its input is then the pixels, in place of the trunk's levels."""

    def levels(self, views: Sequence[View], seeds: Sequence[int]) -> list[Tensor]:
        return [torch.from_numpy(np.stack([view.render() for view in views]))]
