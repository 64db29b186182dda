"""A small network that looks around each box and says where its sides should be."""

import torch
from torch import Tensor, nn

from houghnet.models.ops.boxes import around, cell_centres, centres, sizes
from houghnet.models.ops.layers import conv, residuals, zeroed
from houghnet.models.ops.roi_align import roi_align

MARGIN = 1.5


class BoxRefiner(nn.Module):
    """Each side is the weighted opinion of the cells of a grid, which starts as where it is now.

    Placing a side where the grid shows a border needs far less data than regressing it from a
    flattened grid.
    """

    def __init__(self, channels: int, stride: int, side: int) -> None:
        super().__init__()
        self.stride, self.side = stride, side
        self.place = nn.Parameter(torch.zeros(channels, side, side))
        self.subject = nn.Linear(channels + 2, 2 * channels)
        self.body = residuals(channels, *((1, 2, 1) if side > 8 else (1,)))
        self.sides = zeroed(conv(channels, 8, 1))

    def forward(self, maps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Maps [B, C, H, W] and boxes [B, N, 4] to better boxes, and features [B, N, 2 * C]."""
        extent = sizes(boxes).clamp(min=1) * MARGIN + self.stride
        frames = around(centres(boxes), extent)
        x = roi_align(maps, frames, self.stride, (self.side, self.side)).flatten(0, 1)
        inner = slice(self.side // 3, -(self.side // 3))
        # Every cell is told what the box's middle looks like, to tell its object from the next.
        subject = [x[..., inner, inner].mean(dim=(2, 3)), (extent / 128).log().flatten(0, 1).to(x)]
        gain, shift = self.subject(torch.cat(subject, dim=1))[..., None, None].chunk(2, dim=1)
        x = self.body(x * (1 + gain.tanh()) + shift + self.place.to(x))

        logits, moves = self.sides(x).float().flatten(2).chunk(2, dim=1)  # [B * N, side, cells]
        cell = (extent / self.side).repeat(1, 1, 2)
        now = ((boxes - frames[..., :2].repeat(1, 1, 2)) / cell).flatten(0, 1)[..., None]
        away = cell_centres(x, 1).repeat(1, 2).T - now
        weights = (4 * logits - (away * 8 / self.side).square()).softmax(dim=-1)
        step = (weights * (away + moves)).sum(dim=-1).unflatten(0, boxes.shape[:2])
        moved = boxes + step * cell
        features = torch.cat([x.mean(dim=(2, 3)), x[..., inner, inner].mean(dim=(2, 3))], dim=1)
        return (
            around(centres(moved), sizes(moved).clamp(min=0.5)),
            features.unflatten(0, boxes.shape[:2]),
        )
