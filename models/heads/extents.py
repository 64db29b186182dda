"""Size and offset: the box that each cell would stand for."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.ops.boxes import around, cell_centres
from houghnet.models.ops.layers import Residual, conv, zeroed

STRIDE = 16
DEPTH = 96


class ExtentHead(nn.Module):
    """Places each side of a coarse cell's box by attention to the cells on its object's border.

    Convolutions neither reach across a large object nor tell it from its neighbour. Here each side
    is an attention-weighted mean of the positions that similar border cells predict.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(channels, DEPTH), nn.Linear(channels, DEPTH)
        self.key.load_state_dict(self.query.state_dict())  # so it starts as plain resemblance
        self.border = nn.Sequential(Residual(width), zeroed(nn.Conv2d(width, 8, 2, stride=2)))
        self.pull = nn.Parameter(torch.tensor([-0.5, -0.5, 0.5, 0.5]))
        self.locality = nn.Parameter(torch.tensor(0.5))

    def forward(self, stride32: Tensor, merged: Tensor) -> Tensor:
        """Boxes [B, N, 4] for the cells at stride 32, in input pixels."""
        tokens = stride32.flatten(2).transpose(1, 2)
        here = cell_centres(stride32, 1).repeat(1, 2).T  # [side, N]
        x, y = here[:2]
        distance = ((x - x[:, None]).square() + (y - y[:, None]).square()).sqrt()
        query, key = (F.layer_norm(side(tokens), (DEPTH,)) for side in (self.query, self.key))
        likeness = (query / 4 @ key.transpose(1, 2)).float() - self.locality * distance
        is_border, beyond = self.border(merged).float().flatten(2).split(4, dim=1)  # [B, side, N]
        appeal = 4 * is_border + self.pull[:, None] * here
        attention = likeness[:, None] + appeal[:, :, None]
        with torch.autocast(tokens.device.type, enabled=False):
            sides = attention.softmax(dim=-1) @ (here + 2 * beyond)[..., None]
        return sides[..., 0].transpose(1, 2) * (2 * STRIDE)


class GeometryHead(nn.Module):
    """Regresses size and offset, and blends in the extents where it trusts them more."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.extents = ExtentHead(channels, width)
        self.hint = conv(4, width, 1)
        self.regress = nn.Sequential(Residual(width), zeroed(conv(width, 8)))

    def forward(self, stride32: Tensor, merged: Tensor) -> Tensor:
        """Boxes [B, H * W, 4] for the cells of `merged`."""
        coarse = self.extents(stride32, merged).mT.unflatten(2, stride32.shape[2:])
        rough = F.interpolate(coarse, scale_factor=2.0).flatten(2).transpose(1, 2)
        here = cell_centres(merged, STRIDE)
        reach = (rough.detach() - here.repeat(1, 2)) / STRIDE
        hint = (
            (reach.sign() * (1 + reach.abs()).log()).transpose(1, 2).unflatten(2, merged.shape[2:])
        )
        raw = self.regress(merged + self.hint(hint)).float().flatten(2).transpose(1, 2)
        offset, log_size, trust = raw.split([2, 2, 4], dim=-1)
        size = 2 * STRIDE * log_size.clamp(max=5).exp()
        # A large object's centre may be several cells away, so the offset's unit grows with it.
        local = around(here + offset * (STRIDE / 2 + size.detach() / 8), size)
        return local + (2 * trust).sigmoid() * (rough - local)
