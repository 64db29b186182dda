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

from houghnet.models.ops.layers import per_cell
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
        self.register_buffer("kernels", kernels, persistent=False)

    def evidence_weights(self) -> Tensor:
        """[classes, regions, hidden]: all that is needed to list one cell's voters later."""
        return self.evidence.weight.unflatten(0, (self.field.regions, -1)).transpose(0, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        (wave_y, turn_y), (wave_x, turn_x) = (
            _bases(length, self.field.reach, hidden.device) for length in hidden.shape[-2:]
        )
        # A pair of frequencies has four parts, as a wave is a cosine or a sine along each axis.
        spectrum = _along_both(wave_y, wave_x, per_cell(hidden).unflatten(1, hidden.shape[2:]))
        spectrum = spectrum.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        spectrum = spectrum.transpose(2, 3).flatten(3, 4)  # [B, Fy, Fx, 4, hidden]
        evidence = self.evidence(spectrum).unflatten(4, (self.field.regions, -1)).flatten(3, 4)

        field = _along_both(turn_y, turn_x, self.kernels)
        field = field.unflatten(1, (-1, 2, 2)).unflatten(0, (-1, 2, 2)).permute(0, 3, 1, 4, 2, 5, 6)
        field = field.flatten(4).flatten(2, 3)  # [Fy, Fx, 4, 4 * regions]

        votes = (field @ evidence).unflatten(3, (2, 2)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return _along_both(wave_y.T, wave_x.T, votes).movedim(-1, 1)


def _along_both(along_y: Tensor, along_x: Tensor, maps: Tensor) -> Tensor:
    """One matrix for each axis of maps [..., H, W, C]."""
    return along_x @ (along_y @ maps.flatten(-2)).unflatten(-1, maps.shape[-2:])


def _bases(length: int, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For one axis: the Fourier transform of its cells, [(frequency, part), cell], and the scaled
    rotation that each offset makes of a wave, [(frequency, part out, part in), offset]."""
    count = (length + reach + 1) // 2  # with a period of twice this, no vote wraps into the map
    cos, sin = _waves(torch.arange(length, device=device).float(), count)
    transform = torch.stack([cos, sin], dim=1).flatten(0, 1)
    cos, sin = _waves(torch.arange(-reach, reach + 1, device=device).float(), count)
    return transform, torch.stack([cos, -sin, sin, cos], dim=1).flatten(0, 1) / count


def _waves(positions: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines [count, positions], for a period of 2 * count.

    Frequencies are 1/2, 3/2, ...: each then has a distinct mirror image, so the half spectrum of a
    real signal needs no special case for its first and last term.
    """
    odd = torch.arange(count, device=positions.device).float() * 2 + 1
    half_turns = odd[:, None] * positions
    half_turns = half_turns - (half_turns / (4 * count)).floor() * (4 * count)  # exact in float32
    angle = half_turns * math.pi / (2 * count)
    return angle.cos(), angle.sin()
