"""Modulated deformable convolution (Zhu et al., 2019), from operators that every runtime has."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.ops.boxes import cell_centres
from houghnet.models.ops.layers import conv, zeroed

TAPS = 9


class DeformableConv(nn.Conv2d):
    """3x3, with DCNv2's parameters and results.

    Sampling is linear, so each tap's weights are applied first and the fewer output channels are
    sampled. That needs no plugin, and in a neck it is several times less work.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)
        self.conv_offset_mask = zeroed(conv(inputs, 3 * TAPS))

    def forward(self, input: Tensor) -> Tensor:
        assert self.bias is not None
        batch, _, height, width = input.shape
        offsets, mask = self.conv_offset_mask(input).float().split([2 * TAPS, TAPS], dim=1)
        dy, dx = offsets.flatten(2).unflatten(1, (TAPS, 2)).unbind(2)
        cells, taps = cell_centres(input, 1), cell_centres(self.weight, 1) - 1.5
        points = cells + taps[:, None] + torch.stack([dx, dy], dim=-1)  # [B, taps, cells, 2]
        grid = (2 * points / (cells[-1] + 0.5) - 1).reshape(-1, height, width, 2)
        mixed = F.conv2d(input, self.weight.permute(2, 3, 0, 1).flatten(0, 2)[..., None, None])
        mixed = mixed.reshape(-1, self.out_channels, height, width)
        sampled = F.grid_sample(mixed.float(), grid, align_corners=False)
        sampled = sampled.unflatten(0, (batch, TAPS)) * mask.sigmoid()[:, :, None]
        return sampled.sum(dim=1) + self.bias[:, None, None]
