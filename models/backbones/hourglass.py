"""Hourglass-104 (Law and Deng, 2018). Attribute names are those of the published weight files."""

from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (256, 256, 384, 384, 384, 512)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def _block(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = _conv(inputs, outputs, kernel, stride)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU()))


def _projection(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        same = inputs == outputs and stride == 1
        self.skip = nn.Identity() if same else _projection(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.skip(x))


class _Level(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        outer, inner, *deeper = widths
        self.up1 = nn.Sequential(_Residual(outer, outer), _Residual(outer, outer))
        self.low1 = nn.Sequential(_Residual(outer, inner, 2), _Residual(inner, inner))
        innermost = (_Residual(inner, inner) for _ in range(4))
        self.low2 = _Level(widths[1:]) if deeper else nn.Sequential(*innermost)
        self.low3 = nn.Sequential(_Residual(inner, inner), _Residual(inner, outer))

    def forward(self, x: Tensor) -> Tensor:
        return self.up1(x) + F.interpolate(self.low3(self.low2(self.low1(x))), x.shape[-2:])


class Hourglass(nn.Module):
    """Normalised images to the two stacks' maps, each with 256 channels at stride 4."""

    def __init__(self) -> None:
        super().__init__()
        self.pre = nn.Sequential(_block(3, 128, 7, 2), _Residual(128, 256, 2))
        self.kps = nn.ModuleList(_Level(WIDTHS) for _ in range(2))
        self.cnvs = nn.ModuleList(_block(256, 256, 3) for _ in range(2))
        self.inters = nn.Sequential(_Residual(256, 256))
        self.inters_ = nn.Sequential(_projection(256, 256))
        self.cnvs_ = nn.Sequential(_projection(256, 256))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.pre(images)
        first = self.cnvs[0](self.kps[0](x))
        x = self.inters(F.relu(self.inters_(x) + self.cnvs_(first)))
        return [first, self.cnvs[1](self.kps[1](x))]
