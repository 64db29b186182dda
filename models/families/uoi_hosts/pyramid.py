"""A feature pyramid, and voting as its refinement."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from houghnet.models.ops.layers import CellNorm, conv
from houghnet.models.vote_field import LIGHT
from houghnet.models.voting import Voting


class VotingNeck(nn.Module):
    """Libra R-CNN's balanced pyramid (Pang et al., 2019), with votes for its non-local block.

    The three levels are averaged at the middle one's size, each channel votes, and the result is
    added back to every level.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(conv(width, width // 2), nn.ReLU())
        self.voting = Voting(LIGHT, width // 2, width)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        fine, middle, coarse = levels
        merged = (F.max_pool2d(fine, 2) + middle + F.interpolate(coarse, scale_factor=2.0)) / 3
        refined = merged + self.voting(self.hidden(merged))
        finer, coarser = F.interpolate(refined, scale_factor=2.0), F.max_pool2d(refined, 2)
        return [fine + finer, middle + refined, coarse + coarser]


class Pyramid(nn.Module):
    def __init__(self, channels: Sequence[int], width: int, *, voting: bool) -> None:
        super().__init__()
        self.top_down = FeaturePyramidNetwork(list(channels), width)
        self.refine = VotingNeck(width) if voting else nn.Identity()
        self.norm = CellNorm()

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = self.top_down({str(number): level for number, level in enumerate(maps)})
        return [self.norm(level) for level in self.refine(list(levels.values()))]
