"""Attention that finds a large object's four edges, which are too far apart for convolutions.

DETR's encoder gives the cells of one object like features. So each cell can ask which others show
its own object's left, top, right and bottom, and count how far away they are.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.ops.layers import conv_norm

KEY_WIDTH = 48
FLOOR = 1e-4


class EdgeAttention(nn.Module):
    def __init__(self, trunk_channels: int, width: int, bins: int) -> None:
        super().__init__()
        self.bins = bins
        self.project = conv_norm(trunk_channels + width, 2 * 4 * KEY_WIDTH, 1)[:2]
        self.merge = conv_norm(4 * bins, width, 1)[:2]
        # Queries start out equal to keys, so a cell first attends to those that look like it.
        queries, keys = self.project.get_parameter("0.weight").data.chunk(2)
        keys.copy_(queries)
        nn.init.constant_(self.project.get_parameter("1.weight"), 0.7)
        nn.init.constant_(self.merge.get_parameter("1.weight"), 0.05)

    def forward(self, trunk: Tensor, neck: Tensor) -> tuple[Tensor, Tensor]:
        """The neck's map with what was found, and the sides' logits [B, 4 * bins, H, W]."""
        shape = neck.shape[2:]
        projected = self.project(torch.cat([trunk, neck], dim=1)).flatten(2)
        queries, keys = projected.unflatten(1, (8, KEY_WIDTH)).chunk(2, dim=1)
        attention = (queries.mT * KEY_WIDTH**-0.5 @ keys).float().softmax(dim=-1)
        # The heads look left and right, then up and down.
        across, down = attention.unflatten(3, shape).unflatten(2, shape).chunk(2, dim=1)
        across = self._by_distance(across.sum(dim=-2))
        down = self._by_distance(down.sum(dim=-1).transpose(2, 3)).transpose(2, 3)
        shares = torch.stack([across, down], dim=2).flatten(1, 2) + FLOOR  # [B, side, H, W, bins]
        shares = (shares / shares.sum(dim=-1, keepdim=True)).movedim(-1, 2).flatten(1, 2)
        return F.relu(neck + self.merge(shares)), shares.log()

    def _by_distance(self, lines: Tensor) -> Tensor:
        """[B, 2, :, own line, other line] to [B, 2, :, own line, bins]: the lines before its own
        for the first side, and those after it for the second."""
        length, device = lines.shape[-1], lines.device
        steps = torch.arange(self.bins, device=device)
        own = torch.arange(length, device=device)[:, None]
        other = torch.stack([own - steps, own + steps])[:, None]
        # The image's border is half-way between its last line and the next, so those share.
        inside = (other >= -1) & (other <= length)
        index = other.clamp(min=0).minimum(own[-1]).expand(*lines.shape[:-1], -1)
        return lines.gather(-1, index) * inside
