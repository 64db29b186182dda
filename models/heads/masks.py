"""Instance masks. A head takes the trunk's levels and boxes [B, N, 4], and knows no classes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.heads.extents import STRIDE
from houghnet.models.heads.single_level import Neck
from houghnet.models.ops.boxes import at_centres
from houghnet.models.ops.layers import Upsample, conv, zeroed
from houghnet.models.ops.roi_align import RegionNet, enlarge, roi_align_each


class Masks(NamedTuple):
    logits: Tensor
    """[N, side, side]."""
    frames: Tensor
    """[N, 4]: the part of the input that each square covers."""


class RegionMasks(nn.Module):
    """A small U-shaped network inside each box."""

    def __init__(self, channels: tuple[int, int, int]) -> None:
        super().__init__()
        self.regions = RegionNet(channels, 96, (28, 28))
        self.logits = nn.Sequential(nn.ReLU(), zeroed(conv(48, 4)), nn.PixelShuffle(2))

    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor, boxes: Tensor) -> Masks:
        frames = enlarge(boxes, 1.15)
        logits = self.logits(self.regions(stride8, stride16, stride32, frames))
        return Masks(logits[:, 0].float(), frames.flatten(0, 1))


class PrototypeMasks(nn.Module):
    """The paper's head: one prototype for the image, times 14x14 attention from a box's centre."""

    def __init__(self, channels: tuple[int, int, int]) -> None:
        super().__init__()
        self.neck = Neck(channels, 96)
        self.up = Upsample(96, 48)
        self.fine = conv(channels[0], 48, 1)
        self.prototype = nn.Sequential(conv(48, 48), nn.ReLU(), conv(48, 4, 1), nn.PixelShuffle(2))
        self.hidden = nn.Sequential(conv(96, 96), nn.ReLU())
        self.attention = nn.Linear(96, 14 * 14)

    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor, boxes: Tensor) -> Masks:
        merged = self.neck(stride8, stride16, stride32)
        prototype = self.prototype(self.up(merged) + self.fine(stride8))
        attention = self.attention(at_centres(self.hidden(merged), list(boxes), STRIDE))
        return attend(prototype, attention, list(boxes))


def attend(prototype: Tensor, attention: Tensor, boxes: Sequence[Tensor]) -> Masks:
    """Logits [B, 1, H, W] at stride 4 and [N, 14 * 14], multiplied as probabilities in each box."""
    prototype = roi_align_each(prototype, boxes, 4, (56, 56)).float()
    attention = F.interpolate(attention.float().reshape(-1, 1, 14, 14), (56, 56), mode="bilinear")
    product = (prototype.sigmoid() * attention.sigmoid())[:, 0].clamp(1e-4, 1 - 1e-4)
    return Masks((product / (1 - product)).log(), torch.cat(list(boxes)))
