"""What the paper's 3D heads mean: depth, and the observation angle in two overlapping bins."""

import math

import torch
from torch import Tensor

BIN_CENTRES = (-math.pi / 2, math.pi / 2)
BIN_REACH = 2 * math.pi / 3


def depth_of(dep: Tensor) -> Tensor:
    """[N, 1] to metres [N], for the model's own focal length."""
    return 1 / (dep[:, 0].sigmoid() + 1e-6) - 1


def bins_of(rot: Tensor) -> tuple[Tensor, Tensor]:
    """[N, 8] to each bin's logits, out then in, and its sine and cosine: [N, 2, 2] each."""
    logits, turns = rot.unflatten(1, (2, 4)).split(2, dim=-1)
    return logits, turns


def direction_of(rot: Tensor) -> Tensor:
    """[N, 2]: the sine and cosine of the observation angle, not normalised."""
    logits, turns = bins_of(rot)
    (sin1, cos1), (sin2, cos2) = (turn.unbind(-1) for turn in turns.unbind(1))
    first = logits[:, 0, 1:] > logits[:, 1, 1:]
    return torch.where(first, torch.stack([-cos1, sin1], -1), torch.stack([cos2, -sin2], -1))
