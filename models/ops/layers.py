"""Small building blocks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


def conv(inputs: int, outputs: int, kernel: int = 3, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation)


def conv_norm(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """A convolution, a batch norm and a ReLU."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs, momentum=0.03), nn.ReLU())


def fold_batch_norms(module: nn.Module) -> None:
    """Merge each batch norm into the convolution registered just before it."""
    children = list(module.named_children())
    for (conv_name, layer), (norm_name, norm) in pairwise(children):
        if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            setattr(module, conv_name, fuse_conv_bn_eval(layer, norm))
            setattr(module, norm_name, nn.Identity())
    for _, child in children:
        fold_batch_norms(child)


def zeroed(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def per_cell(maps: Tensor) -> Tensor:
    """[B, C, H, W] to [B, H * W, C]. In the other order, OpenVINO is slow for some widths."""
    return maps.flatten(2).mT


class Normalise(nn.Module):
    """Bytes [B, H, W, 3] to a network's input [B, 3, H, W]. `mean` and `std` are for 0 to 1."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        centre, spread = 255 * torch.tensor([mean, std])[..., None, None]
        self.register_buffer("mean", centre, persistent=False)
        self.register_buffer("scale", 1 / spread, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        # Planes first: a runtime cannot vectorise along an axis of three.
        return (images.float().permute(0, 3, 1, 2) - self.mean) * self.scale


class Residual(nn.Module):
    """A 3x3 and a 1x1 convolution beside a shortcut. It starts as the identity."""

    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.spatial = conv(width, width, dilation=dilation)
        self.mix = zeroed(conv(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(F.relu(self.spatial(x)))


class NormedResidual(nn.Module):
    """A `Residual` with batch norms, and a ReLU after the sum."""

    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.spatial = conv_norm(width, width, dilation=dilation)
        self.mix = conv_norm(width, width, 1)[:2]
        nn.init.constant_(self.mix.get_parameter("1.weight"), 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.mix(self.spatial(x)))


class CellNorm(nn.Module):
    """Normalises each cell over its channels."""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(dim=1, keepdim=True)
        return centred * (centred.square().mean(dim=1, keepdim=True) + 1e-5).rsqrt()


def residuals(width: int, *dilations: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(width, dilation) for dilation in dilations), CellNorm())


class Upsample(nn.Sequential):
    """Doubles the resolution. Each of a cell's four children has its own weights."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(conv(inputs, 4 * outputs, 1), nn.PixelShuffle(2))
