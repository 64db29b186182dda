"""Which cells stand for which object, and how strongly."""

from typing import NamedTuple

import torch
from torch import Tensor

from houghnet.models.ops.boxes import centres, iou, sizes

CELLS_AN_OBJECT = 6


class Objects(NamedTuple):
    """One image's labels, in input pixels, or with one more axis a batch's."""

    boxes: Tensor
    """[M, 4]."""
    labels: Tensor
    """[M], indices into the model's categories."""
    crowd: Tensor
    """[M], true for a region of many objects that is neither right nor wrong to detect.
    A batch is padded with crowds that have no area."""


class Assignment(NamedTuple):
    presence: Tensor
    """[cells, classes]: the probability that each cell should give."""
    cells: Tensor
    """[P]: the cells that regress a box."""
    boxes: Tensor
    """[P, 4]: their boxes."""
    weights: Tensor
    """[P]: an object's weights sum to at most 1."""


def gaussian_radius(size: Tensor) -> Tensor:
    """CornerNet's radius at an overlap of 0.7, as the paper's code has it, for sizes in cells."""
    width, height = size.ceil().unbind(-1)
    both = width + height
    return (((1.96 * both**2 + 3.36 * width * height).sqrt() - 1.4 * both) / 2).floor()


def assign_centres(
    boxes: Tensor, labels: Tensor, points: Tensor, stride: int, classes: int
) -> Assignment:
    """The paper's targets: a Gaussian on each object's centre cell, which alone regresses."""
    cells = (points - centres(boxes)[:, None]).abs().sum(dim=-1).argmin(dim=1)
    offsets = (points - points[cells, None]) / stride  # [M, cells, 2]
    radius = gaussian_radius(sizes(boxes) / stride)[:, None]
    heat = (-offsets.square().sum(dim=-1) / (2 * ((2 * radius + 1) / 6) ** 2)).exp()
    heat *= offsets.abs().amax(dim=-1) <= radius
    presence = heat.new_zeros(len(points), classes)
    presence.scatter_reduce_(1, labels.expand(len(points), -1), heat.T, "amax")
    return Assignment(presence, cells, boxes, torch.ones_like(cells, dtype=heat.dtype))


@torch.no_grad()
def assign_aligned(
    boxes: Tensor, labels: Tensor, points: Tensor, stride: int, logits: Tensor, predicted: Tensor
) -> Assignment:
    """Task-aligned targets (Feng et al., 2021), kept near the centre so that peaks stay peaks.

    An object takes the few cells that already see it best, and the best of them is asked for its
    box's IoU as a probability. `logits` is [cells, classes] and `predicted` [cells, 4].
    """
    spread = (sizes(boxes) / 5).clamp(min=0.6 * stride)
    distance = ((points - centres(boxes)[:, None]) / spread[:, None]).square().sum(dim=-1)
    overlap = iou(boxes[:, None], predicted)  # [M, cells]
    fitness = logits[:, labels].T.sigmoid().sqrt() * (overlap + 0.05) ** 4 * (-distance / 2).exp()
    best = (fitness * (distance < 6)).topk(min(CELLS_AN_OBJECT, len(points)), dim=1)
    share = torch.zeros_like(fitness).scatter_(1, best.indices, best.values)
    share /= share.amax(dim=1, keepdim=True) + 1e-20

    presence = torch.zeros_like(logits)
    if not len(boxes):
        return Assignment(presence, labels, boxes, boxes[:, 0])
    claim, owner = (share * (overlap + 0.05)).max(dim=0)  # a cell has one box, so one owner
    cells = claim.nonzero()[:, 0]
    owner = owner[cells]
    kept = torch.zeros_like(share)
    kept[owner, cells] = share[owner, cells]
    kept /= kept.amax(dim=1, keepdim=True) + 1e-20
    quality = (overlap * (kept > 0)).amax(dim=1)
    presence[cells, labels[owner]] = kept[owner, cells] * quality[owner]
    weights = kept.sqrt()
    weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    return Assignment(presence, cells, boxes[owner], weights[owner, cells])


def ignored_cells(objects: Objects, points: Tensor, classes: int) -> Tensor:
    """[..., cells, classes], true for the points [..., cells, 2] inside a crowd of that class."""
    (x, y), (x1, y1, x2, y2) = (
        points[..., None].unbind(-2),
        objects.boxes[..., None, :, :].unbind(-1),
    )
    inside = (x > x1) & (y > y1) & (x < x2) & (y < y2) & objects.crowd[..., None, :]
    members = objects.labels[..., None] == torch.arange(classes, device=points.device)
    return inside.float() @ members.float() > 0


def counted(truth: Tensor, objects: Objects, points: Tensor) -> Tensor:
    """Which of the targets [cells, classes] teach: a crowd's members are not background."""
    return (truth > 0) | ~ignored_cells(objects, points, truth.shape[-1])
