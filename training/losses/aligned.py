"""The losses of a dense head on the DETR trunk, for a whole batch at once."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

from houghnet.models.heads.dense import DenseHead, DenseMaps
from houghnet.models.ops.boxes import area, centres, giou_loss, iou, sizes, take
from houghnet.training.losses.dense import Losses
from houghnet.training.losses.targets import Objects, counted

CELLS_AN_OBJECT = 10
LARGE, EXTENT_WEIGHT = 96, 0.5
NEAR_IOU = 0.4


class Aligned(NamedTuple):
    """For each cell."""

    scores: Tensor
    """[B, cells, classes]: the probability that it should give."""
    boxes: Tensor
    """[B, cells, 4]: its object."""
    weights: Tensor
    """[B, cells]: its highest score, which is 0 for the background."""


def per_process(count: Tensor) -> Tensor:
    """What to divide a sum over this process's images by, given how many things they hold."""
    total = count.detach().sum().float()
    if not distributed.is_initialized():
        return total.clamp(min=1)
    distributed.all_reduce(total)
    return total.clamp(min=1) / distributed.get_world_size()


@torch.no_grad()
def assign(logits: Tensor, predicted: Tensor, points: Tensor, objects: Objects) -> Aligned:
    """Task-aligned targets (Feng et al., 2021): an object takes the cells inside it that already
    detect it best, at any level, and the best of them is asked for its box's IoU as a score."""
    boxes, labels = objects.boxes, objects.labels
    reach = (sizes(boxes) / 2).clamp(min=4.5)  # so that a tiny object has a cell
    x, y = (
        (points[:, axis] - centres(boxes)[..., axis, None]).abs() < reach[..., axis, None]
        for axis in (0, 1)
    )
    overlap = iou(boxes[:, :, None], predicted[:, None])  # [B, objects, cells]
    score = take(logits.mT, labels).sigmoid().sqrt()
    fitness = score * (overlap + 0.02) ** 6 * (x & y & ~objects.crowd[..., None])
    least = fitness.topk(min(CELLS_AN_OBJECT, len(points))).values[..., -1:]
    chosen = (fitness >= least) & (fitness > 0)
    owner = (chosen * (overlap + 1e-3)).argmax(dim=1)  # a cell has one box, so one object
    chosen &= owner[:, None] == torch.arange(labels.shape[1], device=owner.device)[:, None]
    fitness = fitness * chosen
    quality = (overlap * chosen).amax(dim=2, keepdim=True)
    weights = (fitness * (quality / (fitness.amax(dim=2, keepdim=True) + 1e-30))).amax(dim=1)
    scores = torch.zeros_like(logits).scatter_(
        2, take(labels, owner)[..., None], weights[..., None]
    )
    return Aligned(scores, take(boxes, owner), weights)


@torch.no_grad()
def assign_inside(predicted: Tensor, points: Tensor, objects: Objects) -> tuple[Tensor, Tensor]:
    """A box [B, cells, 4] and a weight for every cell inside a large object.

    Ten cells an object teach boxes slowly, and leave the others to outline parts of it. The weight
    is the cell's centre-ness (Tian et al., 2019), over the root of its object's total.
    """
    before, after = _reach(points, objects.boxes[:, :, None]).relu().chunk(2, dim=-1)
    central = (before.minimum(after) / (before.maximum(after) + 1)).prod(dim=-1).sqrt()
    central *= ((area(objects.boxes) > LARGE**2) & ~objects.crowd)[..., None]
    owner = (central * iou(objects.boxes[:, :, None], predicted[:, None])).argmax(dim=1)
    weights = central / (central.sum(dim=2, keepdim=True) + 1).sqrt()
    return take(objects.boxes, owner), weights.gather(1, owner[:, None])[:, 0]


@torch.no_grad()
def assign_near(
    predicted: Tensor, points: Tensor, farthest: Tensor, objects: Objects
) -> tuple[Tensor, Tensor]:
    """A box [B, cells, 4] and a weight for every cell whose box roughly fits an object.

    The cell must lie inside it, with no side beyond `farthest` [cells]. An object's weights rise
    steeply with the IoU, and add up to less than 1.
    """
    reach = _reach(points, objects.boxes[:, :, None])
    able = (reach.amin(dim=-1) > 0) & (reach.amax(dim=-1) < farthest) & ~objects.crowd[..., None]
    overlap = iou(objects.boxes[:, :, None], predicted[:, None]) * able
    best, owner = overlap.max(dim=1)
    fitness = overlap**4 * ((overlap > NEAR_IOU) & (overlap == best[:, None]))
    return take(objects.boxes, owner), (fitness / (fitness.sum(dim=2, keepdim=True) + 1)).sum(dim=1)


def near_miss_loss(head: DenseHead, maps: DenseMaps, objects: Objects) -> Tensor:
    """Box voting averages many cells' boxes, and a short run must teach them all."""
    assert maps.sides is not None
    points, strides = head.grid(maps.hidden)
    farthest = (maps.sides.shape[-1] - 1) * strides[:, 0]
    boxes, weights = assign_near(maps.boxes, points, farthest, objects)
    errors = _side_errors(maps.sides, boxes, points, strides) + 5 * giou_loss(maps.boxes, boxes)
    return (errors * weights).sum() / per_process(weights)


def aligned_losses(head: DenseHead, maps: DenseMaps, objects: Objects) -> Losses:
    logits, (points, strides) = head.logits(maps), head.grid(maps.hidden)
    scores, boxes, weights = assign(logits, maps.boxes, points, objects)
    total, weighed = per_process(weights), counted(scores, objects, points).float()
    presence = F.binary_cross_entropy_with_logits(logits, scores, weighed, reduction="sum")
    losses = {"presence": presence, "box": 5 * (giou_loss(maps.boxes, boxes) * weights).sum()}
    if maps.sides is None:
        return {name: loss / total for name, loss in losses.items()}
    losses["sides"] = (_side_errors(maps.sides, boxes, points, strides) * weights).sum()

    coarsest = slice(-maps.hidden[-1].shape[2:].numel(), None)
    predicted, points, strides = maps.boxes[:, coarsest], points[coarsest], strides[coarsest]
    boxes, shares = assign_inside(predicted, points, objects)
    shares = shares * (weights[:, coarsest] == 0)
    errors = _side_errors(maps.sides[:, coarsest], boxes, points, strides)
    errors = EXTENT_WEIGHT * (errors + 3 * giou_loss(predicted, boxes))
    extents = (errors * shares).sum() / per_process(shares)
    return {name: loss / total for name, loss in losses.items()} | {"extents": extents}


def _reach(points: Tensor, boxes: Tensor) -> Tensor:
    """[..., 4]: how far inside each side of its box a point is."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)


def _side_errors(sides: Tensor, boxes: Tensor, points: Tensor, strides: Tensor) -> Tensor:
    """[B, cells]: the distribution focal loss (Li et al., 2020)."""
    bins = torch.arange(sides.shape[-1], device=points.device)
    reach = (_reach(points, boxes) / strides).clamp(0, len(bins) - 1)
    wanted = (1 - (reach[..., None] - bins).abs()).relu()
    return -(wanted * sides.log_softmax(dim=-1)).sum(dim=-1).mean(dim=-1)
