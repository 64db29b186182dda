"""The dense branch's losses. Each is a sum, which the loop divides by the batch's objects."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from houghnet.models.heads.extents import STRIDE, Extents
from houghnet.models.ops.boxes import cell_centres, centres, sizes
from houghnet.training.losses.targets import (
    Objects,
    assign_aligned,
    assign_centres,
    assign_middles,
    counted,
    side_cells,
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
            box_errors = 2 * generalized_box_iou_loss(own_boxes[target.cells], target.boxes)
        if objects.crowd.any():
            errors = errors * counted(target.presence, objects, points)
        presence.append(errors.sum())
        box.append((box_errors * target.weights).sum())
    return {"presence": torch.stack(presence).sum(), "box": torch.stack(box).sum()}


def extent_losses(extents: Extents, points: Tensor, images: Sequence[Objects]) -> Losses:
    """The coarse cells in the middle of an object attend to its sides, and regress its box."""
    regression, attention = [], []
    for own_boxes, own_attention, objects in zip(*extents, images, strict=True):
        cells, boxes, weights = assign_middles(objects.boxes[~objects.crowd], points, 2 * STRIDE)
        errors = (own_boxes[cells] - boxes).abs() / sizes(boxes).clamp(min=2 * STRIDE).repeat(1, 2)
        regression.append(errors.sum(dim=-1).log1p() @ weights)
        asked = own_attention[:, cells].log_softmax(dim=-1)
        on_side = asked - 50 * ~side_cells(boxes, points, 2 * STRIDE)
        attention.append(-on_side.logsumexp(dim=-1).mean(dim=0) @ weights)
    return {"extent": 2 * torch.stack(regression).sum(), "sides": torch.stack(attention).sum()}


def _size_and_offset(predicted: Tensor, truth: Tensor) -> Tensor:
    size = (sizes(predicted) - sizes(truth)).abs().mean(dim=-1)
    return 0.1 * size + (centres(predicted) - centres(truth)).abs().mean(dim=-1)
