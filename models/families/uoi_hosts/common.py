"""What the hosts share: their output, anchors, and moving a box."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from houghnet.models.ops.boxes import around, cell_centres, centres, sizes

STRIDES = (8, 16, 32)
INITIAL_LOGIT = -5.0
Shapes = Sequence[Sequence[tuple[float, float]]]
"""For each level, the width and height of each of its anchors."""


class Predictions(NamedTuple):
    boxes: Tensor
    """[B, N, 4]: the proposals, in input pixels."""
    regressed: Tensor
    """[B, N, 4]."""
    logits: Tensor
    """[B, N, classes]."""


def anchors(levels: Sequence[Tensor], shapes: Shapes) -> Tensor:
    """[B, N, 4], level by level and cell by cell."""
    every = []
    for level, stride, own in zip(levels, STRIDES, shapes, strict=True):
        points, size = cell_centres(level, stride)[:, None], torch.tensor(own, device=level.device)
        every.append(torch.cat([points - size / 2, points + size / 2], dim=-1).flatten(0, 1))
    return torch.cat(every).expand(levels[0].shape[0], -1, -1)


def by_anchor(maps: Sequence[Tensor], values: int) -> Tensor:
    """Each level's [B, anchors * values, H, W] to [B, N, values], in the order of `anchors`."""
    rows = [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, values) for level in maps]
    return torch.cat(rows, dim=1).float()


def moved(boxes: Tensor, deltas: Tensor) -> Tensor:
    """R-CNN's encoding: a shift in box sizes, and the log of a scale."""
    size, (shift, scale) = sizes(boxes), (deltas.float() / 4).split(2, dim=-1)
    return around(centres(boxes) + shift * size, size * scale.clamp(max=4).exp())
