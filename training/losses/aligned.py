"""The losses of a dense head on the DETR trunk, for a whole batch at once."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

from houghnet.models.heads.dense import DenseHead, DenseMaps
from houghnet.models.ops.boxes import centres, giou_loss, iou, sizes, take
from houghnet.training.losses.dense import Losses
from houghnet.training.losses.targets import Objects, counted

CELLS_AN_OBJECT = 10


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


def aligned_losses(head: DenseHead, maps: DenseMaps, objects: Objects) -> Losses:
    logits, (points, strides) = head.logits(maps), head.grid(maps.hidden)
    scores, boxes, weights = assign(logits, maps.boxes, points, objects)
    total, weighed = per_process(weights), counted(scores, objects, points).float()
    presence = F.binary_cross_entropy_with_logits(logits, scores, weighed, reduction="sum")
    losses = {"presence": presence, "box": 5 * (giou_loss(maps.boxes, boxes) * weights).sum()}
    if maps.sides is not None:  # the distribution focal loss (Li et al., 2020)
        bins = torch.arange(maps.sides.shape[-1], device=points.device)
        reach = torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1) / strides
        wanted = (1 - (reach.clamp(0, len(bins) - 1)[..., None] - bins).abs()).relu()
        entropy = -(wanted * maps.sides.log_softmax(dim=-1)).sum(dim=-1).mean(dim=-1)
        losses["sides"] = (entropy * weights).sum()
    return {name: loss / total for name, loss in losses.items()}
