"""Batched box geometry. Boxes are x1, y1, x2, y2 on the last axis, and all else broadcasts."""

from collections.abc import Sequence

import torch
from torch import Tensor


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def around(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """Where they do not meet, its size is zero."""
    corner = torch.maximum(a[..., :2], b[..., :2])
    return torch.cat([corner, torch.minimum(a[..., 2:], b[..., 2:]).maximum(corner)], dim=-1)


def area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def shared_area(a: Tensor, b: Tensor) -> Tensor:
    """One coordinate at a time, which runtimes fuse into a single pass."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).relu()
    return width * (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).relu()


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared = shared_area(a, b)
    return shared / (area(a) + area(b) - shared + 1e-6)


def giou_loss(a: Tensor, b: Tensor) -> Tensor:
    """Unlike torchvision's, it indexes by no mask, so a GPU never waits for the host."""
    shared = shared_area(a, b)
    union = area(a) + area(b) - shared + 1e-6
    corners = torch.minimum(a[..., :2], b[..., :2]), torch.maximum(a[..., 2:], b[..., 2:])
    hull = area(torch.cat(corners, dim=-1)) + 1e-6
    return 1 - shared / union + (hull - union) / hull


def cell_centres(maps: Tensor, stride: int) -> Tensor:
    """The x, y of each cell of maps [..., H, W], in input pixels and row order: [H * W, 2]."""
    y, x = (torch.arange(n, device=maps.device).float() + 0.5 for n in maps.shape[-2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1) * stride


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Rows `indices` [B, K] of values [B, N] or [B, N, D]."""
    if values.dim() == 3:
        indices = indices[..., None].expand(-1, -1, values.shape[-1])
    return values.gather(1, indices)


def cell_of(points: Tensor, maps: Tensor, stride: int) -> Tensor:
    """The cell of maps [..., H, W], in row order, that is nearest to each point [..., 2]."""
    height, width = maps.shape[-2:]
    x, y = (points / stride).floor().long().unbind(-1)
    return y.clamp(0, height - 1) * width + x.clamp(0, width - 1)


def at_centres(maps: Tensor, boxes: Sequence[Tensor], stride: int) -> Tensor:
    """Maps [B, C, H, W] at the centre cell of each image's boxes: [N, C]."""
    cells = maps.flatten(2).transpose(1, 2)
    return torch.cat([cells[i][cell_of(centres(own), maps, stride)] for i, own in enumerate(boxes)])
