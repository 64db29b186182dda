"""What every dense head gives: for each cell a box, and a logit for each class."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from houghnet.models.ops.boxes import cell_centres
from houghnet.models.ops.decoding import Detections
from houghnet.models.vote_field import VoteField
from houghnet.models.voting import Voting

INITIAL_PRIOR = -8.0  # about the share of (cell, class) pairs that stand for an object


class DenseMaps(NamedTuple):
    """Cells are counted row by row, and level after level from the finest."""

    hidden: list[Tensor]
    """[B, width, H, W] for each level: what a cell's evidence is a linear function of."""
    votes: Tensor
    """[B, cells, classes]: the sum of the votes that each cell receives from its own level."""
    objectness: Tensor
    """[B, cells]: how well a cell's box fits some object. It is the same for every class."""
    boxes: Tensor
    """[B, cells, 4], in input pixels."""
    sides: Tensor | None = None
    """[B, cells, 4, bins]: logits of each side's distance from the cell, in cells."""


class DenseHead(nn.Module):
    """A cell's logit is its class's constant `prior`, plus its objectness, plus its votes."""

    strides: ClassVar[tuple[int, ...]]

    def __init__(self, width: int, classes: int, field: VoteField) -> None:
        super().__init__()
        self.voting = Voting(field, width, classes)
        self.prior = nn.Parameter(torch.full((classes,), INITIAL_PRIOR))

    def forward(
        self, stride8: Tensor, stride16: Tensor, stride32: Tensor, voters: Sequence[Tensor] = ()
    ) -> DenseMaps:
        """In training, `voters` weighs each cell's votes: [B, 1, H, W] for each level."""
        raise NotImplementedError

    def decode(self, maps: DenseMaps, count: int) -> Detections:
        """The best `count` detections, with no duplicates."""
        raise NotImplementedError

    def propose(self, maps: DenseMaps, count: int) -> Detections:
        """Those, and as many of the best duplicates, for a second stage."""
        raise NotImplementedError

    def cells_near(self, maps: DenseMaps, boxes: Tensor) -> Tensor:
        """[B, N]: the cells that could see any of boxes [B, K, 4]. Some may be repeated."""
        return torch.arange(maps.boxes.shape[1], device=boxes.device).expand(boxes.shape[0], -1)

    def best_logits(self, maps: DenseMaps) -> Tensor:
        """[B, cells]: the highest logit of any class."""
        return (maps.votes + self.prior).amax(dim=2) + maps.objectness

    def logits(self, maps: DenseMaps) -> Tensor:
        """[B, cells, classes]."""
        return maps.votes + self.prior + maps.objectness[..., None]

    def grid(self, hidden: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each cell's centre [cells, 2] and stride [cells, 1], in input pixels."""
        levels = [(cell_centres(x, s), s) for x, s in zip(hidden, self.strides, strict=True)]
        strides = [torch.full_like(points[:, :1], stride) for points, stride in levels]
        return torch.cat([points for points, _ in levels]), torch.cat(strides)

    def presence(self, maps: DenseMaps) -> Tensor:
        """[B, H, W] at the finest stride: the highest logit of any class at any level."""
        lengths = [x.shape[2] * x.shape[3] for x in maps.hidden]
        best = self.best_logits(maps).split(lengths, dim=1)
        levels = [
            nn.functional.interpolate(flat[:, None].unflatten(2, x.shape[2:]), None, 2.0**level)
            for level, (flat, x) in enumerate(zip(best, maps.hidden, strict=True))
        ]
        return torch.cat(levels, dim=1).amax(dim=1)


def gather_votes(voting: Voting, hidden: Sequence[Tensor], voters: Sequence[Tensor] = ()) -> Tensor:
    """[B, cells, classes], of each level's hidden features."""
    if voters:
        hidden = [x * weights.to(x) for x, weights in zip(hidden, voters, strict=True)]
    return torch.cat([voting(x).movedim(1, -1).flatten(1, 2) for x in hidden], dim=1).float()
