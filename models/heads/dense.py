"""HoughNet's dense branch: a neck, then evidence and voting beside size and offset."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from houghnet.models.heads.extents import Extents, GeometryHead
from houghnet.models.ops.layers import Upsample, conv, residuals
from houghnet.models.vote_field import VoteField
from houghnet.models.voting import Voting

INITIAL_PRIOR = -8.0  # about the share of (cell, class) pairs that stand for an object


class DenseMaps(NamedTuple):
    hidden: Tensor
    """[B, width, H, W]: what each cell's evidence is a linear function of."""
    votes: Tensor
    """[B, classes, H, W]: the sum of the votes that each cell receives."""
    boxes: Tensor
    """[B, H * W, 4]: the object that each cell would stand for, in input pixels."""
    extents: Extents


class Neck(nn.Module):
    """Merges three levels into one map at stride 16."""

    def __init__(self, channels: tuple[int, int, int], width: int) -> None:
        super().__init__()
        deep = width * 3 // 2
        self.fine = nn.Conv2d(channels[0], width, 2, stride=2)
        self.middle = conv(channels[1], width, 1)
        self.coarse = nn.Sequential(
            conv(channels[2], deep, 1), residuals(deep, 1, 2, 1), Upsample(deep, width)
        )
        self.merge = residuals(width, 1, 1)

    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor) -> Tensor:
        return self.merge(self.fine(stride8) + self.middle(stride16) + self.coarse(stride32))


class DenseHead(nn.Module):
    """A cell's logit for a class is that class's constant `prior` plus the votes it receives."""

    def __init__(
        self, channels: tuple[int, int, int], width: int, classes: int, field: VoteField
    ) -> None:
        super().__init__()
        self.neck = Neck(channels, width)
        self.hidden = nn.Sequential(conv(width, width), nn.GELU())
        self.voting = Voting(field, width, classes)
        self.prior = nn.Parameter(torch.full((classes,), INITIAL_PRIOR))
        self.geometry = GeometryHead(channels[2], width)

    def forward(
        self, stride8: Tensor, stride16: Tensor, stride32: Tensor, heard: Tensor | None = None
    ) -> DenseMaps:
        """In training, `heard` [B, 1, H, W] weighs each voter."""
        merged = self.neck(stride8, stride16, stride32)
        hidden = self.hidden(merged)
        votes = self.voting(hidden if heard is None else hidden * heard.to(hidden))
        return DenseMaps(hidden, votes.float(), *self.geometry(stride32, merged))

    def logits(self, votes: Tensor) -> Tensor:
        return votes + self.prior[:, None, None]
