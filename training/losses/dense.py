"""The losses of a head with one map, image by image. Each is a sum over the batch."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.ops.boxes import cell_centres, centres, giou_loss, sizes
from houghnet.training.losses.targets import (
    Objects,
    assign_aligned,
    assign_centres,
    counted,
)
from houghnet.training.recipe import Objective

Losses = dict[str, Tensor]


def summed(images: Iterable[Losses]) -> Losses:
    every = list(images)
    return {name: torch.stack([own[name] for own in every]).sum() for name in every[0]}


def penalty_reduced_focal(logits: Tensor, heat: Tensor) -> Tensor:
    """CornerNet's focal loss, for each element: cells near a centre are punished less."""
    probability = logits.sigmoid()
    hit = (1 - probability) ** 2 * F.logsigmoid(logits)
    miss = (1 - heat) ** 4 * probability**2 * F.logsigmoid(-logits)
    return -torch.where(heat == 1, hit, miss)


def quality_entropy(logits: Tensor, quality: Tensor) -> Tensor:
    """Cross-entropy with soft targets, for each element. In a short run it beats focal losses."""
    return F.binary_cross_entropy_with_logits(logits, quality, reduction="none") / 2


def dense_losses(
    logits: Tensor, boxes: Tensor, images: Sequence[Objects], stride: int, objective: Objective
) -> Losses:
    """Losses of logits [B, classes, H, W] and boxes [B, H * W, 4]."""
    points, classes = cell_centres(logits, stride), logits.shape[1]
    logits = logits.flatten(2).transpose(1, 2)
    presence, box = [], []
    for own_logits, own_boxes, objects in zip(logits, boxes, images, strict=True):
        truth = objects.boxes[~objects.crowd], objects.labels[~objects.crowd]
        if objective == "paper":
            target = assign_centres(*truth, points, stride, classes)
            errors = penalty_reduced_focal(own_logits, target.presence)
            box_errors = _size_and_offset(own_boxes[target.cells], target.boxes) / stride
        else:
            target = assign_aligned(*truth, points, stride, own_logits, own_boxes)
            errors = quality_entropy(own_logits, target.presence)
            box_errors = 2 * giou_loss(own_boxes[target.cells], target.boxes)
        if objects.crowd.any():
            errors = errors * counted(target.presence, objects, points)
        presence.append(errors.sum())
        box.append((box_errors * target.weights).sum())
    return {"presence": torch.stack(presence).sum(), "box": torch.stack(box).sum()}


def _size_and_offset(predicted: Tensor, truth: Tensor) -> Tensor:
    size = (sizes(predicted) - sizes(truth)).abs().mean(dim=-1)
    return 0.1 * size + (centres(predicted) - centres(truth)).abs().mean(dim=-1)
