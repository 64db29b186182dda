"""Label map to photo: the generators of pix2pix and CycleGAN, ending in a layer that votes."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from houghnet.models.network import Network, Tensors
from houghnet.models.ops.layers import conv
from houghnet.models.spec.architectures import GeneratorArchitecture
from houghnet.models.spec.card import Card
from houghnet.models.voting import Voting


def _normalised(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.InstanceNorm2d(layer.out_channels), nn.LeakyReLU(0.2))


def halving(inputs: int, outputs: int) -> nn.Sequential:
    return _normalised(nn.Conv2d(inputs, outputs, 4, 2, 1))


def _doubling(inputs: int, outputs: int) -> nn.Sequential:
    return _normalised(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1))


class _UNet(nn.Module):
    """pix2pix's (Isola et al., 2017), down to stride 32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 2, 4, 8, 8)]
        self.first = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2))
        self.down = nn.ModuleList(halving(*pair) for pair in pairwise(widths))
        self.up = nn.ModuleList(
            _doubling(inputs * (2 if step else 1), outputs)
            for step, (inputs, outputs) in enumerate(pairwise(reversed(widths)))
        )
        self.last = _doubling(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.first(x)]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        x = skips.pop()
        for layer in self.up:
            x = torch.cat([layer(x), skips.pop()], dim=1)
        return self.last(x)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        first = _normalised(conv(width, width))
        self.change = nn.Sequential(first, conv(width, width), nn.InstanceNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.change(x)


def _resnet(width: int) -> nn.Sequential:
    """CycleGAN's (Zhu et al., 2017), with six blocks."""
    widths = width, 2 * width, 4 * width
    return nn.Sequential(
        _normalised(conv(3, width, 7)),
        *(halving(*pair) for pair in pairwise(widths)),
        *(_Residual(widths[-1]) for _ in range(6)),
        *(_doubling(*pair) for pair in pairwise(reversed(widths))),
    )


class Generator(nn.Module):
    """Pictures [B, 3, H, W] from -1 to 1, to others. Each pixel votes on its neighbours' colour."""

    def __init__(self, config: GeneratorArchitecture) -> None:
        super().__init__()
        self.body = _UNet(config.width) if config.method == "pix2pix" else _resnet(config.width)
        self.colour = conv(config.width, 3)
        self.voting = Voting(config.field, config.width, 3) if config.field else None

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.body(x)
        # The centre region alone averages 13 pixels, so a convolution keeps the fine detail.
        colour = self.colour(hidden)
        return (colour + self.voting(hidden) if self.voting else colour).float().tanh()


def to_signed(images: Tensor) -> Tensor:
    """RGB uint8 [B, H, W, 3] to a generator's input."""
    return (images.float() / 127.5 - 1).permute(0, 3, 1, 2)


class GeneratorNet(Network):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        assert isinstance(card.architecture, GeneratorArchitecture)
        self.config = card.architecture
        self.generator = Generator(self.config)

    def forward(self, images: Tensor) -> Tensors:
        """`picture` is RGB [B, H, W, 3], from -1 to 1."""
        return {"picture": self.generator(to_signed(images)).permute(0, 2, 3, 1)}
