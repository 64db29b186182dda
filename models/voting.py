"""Evidence and voting, folded into one operator that both trains and exports.

The paper computes classes x regions maps of evidence with a 1x1 convolution, then spreads them
with a frozen transposed convolution. Both steps are linear, and in the frequency domain the second
is one product a frequency. So the hidden features are transformed, mixed into classes there, and
transformed back. The transforms are written as real matrix products, which every runtime is good
at, and the cost barely depends on the size of the field.
"""

import math

import torch
from torch import Tensor, nn

from houghnet.models.vote_field import VoteField


class Voting(nn.Module):
    """Hidden features [B, hidden, H, W] to each class's sum of votes [B, classes, H, W]."""

    kernels: Tensor

    def __init__(self, field: VoteField, hidden: int, classes: int) -> None:
        super().__init__()
        self.field = field
        self.evidence = nn.Linear(hidden, field.regions * classes, bias=False)  # region-major
        nn.init.zeros_(self.evidence.weight)
        kernels = torch.from_numpy(field.kernels()).permute(1, 2, 0).contiguous()
        self.register_buffer("kernels", kernels[None], persistent=False)

    def evidence_weights(self) -> Tensor:
        """[classes, regions, hidden]: all that is needed to list one cell's voters later."""
        return self.evidence.weight.unflatten(0, (self.field.regions, -1)).transpose(0, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        height, width = hidden.shape[-2:]
        reach = self.field.reach
        # With periods this long, no vote wraps around into the map.
        period_y, period_x = height + reach, (width + reach + 1) // 2 * 2

        def cells(start: int, stop: int) -> Tensor:
            return torch.arange(start, stop, device=hidden.device).float()

        along_y = _complex_dft(cells(0, height), period_y)
        along_x = _real_dft(cells(0, width), period_x)
        offsets = cells(-reach, reach + 1)
        field = _transform(
            self.kernels, _complex_dft(offsets, period_y), _real_dft(offsets, period_x)
        )
        real, imaginary = (field * 2 / (period_y * period_x)).unbind(3)
        product = torch.stack(
            [torch.cat([real, -imaginary], dim=-1), torch.cat([imaginary, real], dim=-1)], dim=3
        )  # [1, Fy, Fx, 2, 2 * regions]

        evidence = self.evidence(_transform(hidden.permute(0, 2, 3, 1), along_y, along_x))
        evidence = evidence.unflatten(-1, (self.field.regions, -1)).flatten(3, 4)
        return _invert(product @ evidence, along_y, along_x).permute(0, 3, 1, 2)


def _waves(positions: Tensor, frequencies: int, period: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines [frequencies, positions].

    Frequencies are 1/2, 3/2, ...: each then has a distinct mirror image, so the half spectrum of a
    real signal needs no special case for its first and last term.
    """
    odd = torch.arange(frequencies, device=positions.device).float() * 2 + 1
    half_turns = odd[:, None] * positions
    half_turns = half_turns - (half_turns / (2 * period)).floor() * (2 * period)  # exact in float32
    angle = half_turns * math.pi / period
    return angle.cos(), angle.sin()


def _real_dft(positions: Tensor, period: int) -> Tensor:
    """[(part, frequency), position], where part is real or imaginary."""
    cos, sin = _waves(positions, period // 2, period)
    return torch.cat([cos, -sin])


def _complex_dft(positions: Tensor, period: int) -> Tensor:
    """[(frequency, part), (position, part)]."""
    cos, sin = _waves(positions, period, period)
    rows = torch.stack([cos, sin], dim=-1), torch.stack([-sin, cos], dim=-1)
    return torch.stack(rows, dim=1).flatten(2).flatten(0, 1)


def _transform(maps: Tensor, along_y: Tensor, along_x: Tensor) -> Tensor:
    """[B, H, W, C] to [B, Fy, Fx, 2, C]."""
    batch, height, _, channels = maps.shape
    rows = (along_x @ maps).reshape(batch, height * 2, -1)
    return (along_y @ rows).reshape(batch, along_y.shape[0] // 2, 2, -1, channels).transpose(2, 3)


def _invert(spectrum: Tensor, along_y: Tensor, along_x: Tensor) -> Tensor:
    """[B, Fy, Fx, 2, C] to [B, H, W, C], unnormalised."""
    batch, frequencies, _, _, channels = spectrum.shape
    rows = along_y.T @ spectrum.transpose(2, 3).reshape(batch, frequencies * 2, -1)
    return along_x.T @ rows.reshape(batch, along_y.shape[1] // 2, -1, channels)
