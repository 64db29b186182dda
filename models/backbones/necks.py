"""The paper's two ways up to 64 channels at stride 4."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from houghnet.models.backbones.deformable import DeformableConv


def _enlarger(width: int, factor: int, groups: int) -> nn.ConvTranspose2d:
    """It starts as bilinear interpolation."""
    layer = nn.ConvTranspose2d(
        width, width, 2 * factor, factor, factor // 2, groups=groups, bias=False
    )
    tent = 1 - ((torch.arange(2 * factor) + 0.5) / factor - 1).abs()
    own = torch.eye(width) if groups == 1 else torch.ones(width, 1)
    layer.weight = nn.Parameter(own[..., None, None] * tent.outer(tent))
    return layer


class UpsamplingNeck(nn.Module):
    """Three times a 3x3 and a transposed convolution, from stride 32 (Xiao et al., 2018)."""

    def __init__(self, channels: int, deformable: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, width in pairwise((channels, 256, 128, 64)):
            mix = (
                DeformableConv(inputs, width)
                if deformable
                else nn.Conv2d(inputs, width, 3, padding=1, bias=False)
            )
            for layer in (mix, _enlarger(width, 2, groups=1)):
                self.layers.extend([layer, nn.BatchNorm2d(width), nn.ReLU()])

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [self.layers(maps[-1])]


class _Node(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = DeformableConv(inputs, outputs)
        self.actf = nn.Sequential(nn.BatchNorm2d(outputs), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return self.actf(self.conv(x))


class _Aggregation(nn.ModuleDict):
    """Brings each later map to the first one's shape, and merges it with the one before."""

    def __init__(self, width: int, inputs: Sequence[int], factors: Sequence[int]) -> None:
        super().__init__()
        for step, (channels, factor) in enumerate(zip(inputs, factors, strict=True), 1):
            self[f"proj_{step}"] = _Node(channels, width)
            self[f"up_{step}"] = _enlarger(width, factor, groups=width)
            self[f"node_{step}"] = _Node(width, width)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [maps[0]]
        for step, level in enumerate(maps[1:], 1):
            enlarged = self[f"up_{step}"](self[f"proj_{step}"](level))
            merged.append(self[f"node_{step}"](enlarged + merged[-1]))
        return merged


class AggregationNeck(nn.Module):
    """Deep layer aggregation (Yu et al., 2018) of strides 4 to 32, under CenterNet's names."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.dla_up = nn.ModuleDict()
        for step, (deeper, width) in enumerate(pairwise(reversed(channels)), 1):
            self.dla_up[f"ida_{step - 1}"] = _Aggregation(width, [deeper] * step, [2] * step)
        self.ida_up = _Aggregation(channels[0], channels[1:3], (2, 4))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged, ends = [maps[-1]], list[Tensor]()
        for level, aggregation in zip(reversed(maps[:-1]), self.dla_up.values(), strict=True):
            merged = aggregation([level, *merged])
            ends.insert(0, merged[-1])
        return self.ida_up(ends)[-1:]
