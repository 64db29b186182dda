"""Features inside boxes, for heads that run only on the detections that were kept."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.ops.boxes import around, centres, sizes
from houghnet.models.ops.layers import Upsample, conv, residuals


def enlarge(boxes: Tensor, factor: float) -> Tensor:
    """The region that a head crops: a margin forgives a box that is a little off."""
    return around(centres(boxes), sizes(boxes).clamp(min=1) * factor + 4)


def roi_align(
    maps: Tensor, frames: Tensor, stride: int, shape: tuple[int, int], samples: int = 1
) -> Tensor:
    """RoIAlign of maps [..., C, H, W] at frames [..., N, 4], to [..., N, C, *shape].

    It is two matrix products, so it is anti-aliased, fast on a CPU and exports anywhere. Both
    keep the channels last, as the convolutions after them want. A bin is the mean of `samples`
    points along each axis.
    """
    height, width = maps.shape[-2:]
    x1, y1, x2, y2 = (frames / stride).unbind(-1)
    down, across = (
        bilinear_weights(start, stop, bins * samples, cells).unflatten(-2, (-1, samples)).mean(-2)
        for start, stop, bins, cells in ((y1, y2, shape[0], height), (x1, x2, shape[1], width))
    )
    rows = down.flatten(-3, -2) @ maps.movedim(-3, -1).flatten(-2)
    rows = rows.unflatten(-1, (width, -1)).unflatten(-3, (-1, shape[0]))  # [..., N, bins, W, C]
    return (across.unsqueeze(-3) @ rows).movedim(-1, -3)


def roi_align_each(
    maps: Tensor, frames: Sequence[Tensor], stride: int, shape: tuple[int, int]
) -> Tensor:
    """`roi_align` for a batch, with one tensor of frames an image."""
    return torch.cat([roi_align(maps[i], own, stride, shape) for i, own in enumerate(frames)])


def bilinear_weights(start: Tensor, stop: Tensor, bins: int, cells: int) -> Tensor:
    """[..., bins, cells]: each bin's weights along one axis, fading to zero beyond the map."""
    step = ((stop - start) / bins)[..., None, None]
    numbers = torch.arange(bins, device=start.device)[:, None]
    middles = start[..., None, None] + (numbers + 0.5) * step
    distance = (torch.arange(cells, device=start.device) + 0.5 - middles).abs()
    radius = step.clamp(min=1)
    weights = (1 - distance / radius).relu()
    return weights / torch.maximum(weights.sum(dim=-1, keepdim=True), radius / 2)


class RegionNet(nn.Module):
    """Three levels, cropped coarse to fine and merged into [B * N, width / 2, *shape]."""

    def __init__(self, channels: tuple[int, int, int], width: int, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shapes = [(shape[0] // step, shape[1] // step) for step in (1, 2, 4)]
        self.fine = conv(channels[0], width // 2, 1)
        self.middle = conv(channels[1] + channels[0], width, 1)
        self.coarse = conv(channels[2], width, 1)
        self.extent = nn.Linear(2, width)
        self.place = nn.Parameter(torch.zeros(1, width, *self.shapes[2]))
        self.coarse_up = nn.Sequential(residuals(width, 1, 2, 1), Upsample(width, width))
        self.middle_up = nn.Sequential(residuals(width, 1, 2, 1), Upsample(width, width // 2))
        self.merge = residuals(width // 2, 1)

    def forward(
        self, stride8: Tensor, stride16: Tensor, stride32: Tensor, frames: Tensor
    ) -> Tensor:
        """`frames` is [B, N, 4]. Cropping is linear, so a 1x1 layer that narrows comes first."""

        def crop(maps: Tensor, stride: int, level: int, samples: int = 1) -> Tensor:
            return roi_align(maps, frames, stride, self.shapes[level], samples).flatten(0, 1)

        extent = self.extent((sizes(frames.flatten(0, 1)) / 128).log()) + self.coarse.bias
        x = crop(F.conv2d(stride32, self.coarse.weight), 32, 2)
        x = self.coarse_up(x + (self.place + extent[..., None, None]).to(x.dtype))
        of16, of8 = self.middle.weight.split([stride16.shape[1], stride8.shape[1]], dim=1)
        x = x + F.conv2d(crop(stride8, 8, 1, samples=2), of8, self.middle.bias)
        x = self.middle_up(x + crop(F.conv2d(stride16, of16), 16, 1))
        fine = crop(F.conv2d(stride8, self.fine.weight), 8, 0)
        return self.merge(x + fine + self.fine.get_parameter("bias")[:, None, None].to(x.dtype))
