"""The losses of Union-over-Intersections and of its classic baseline, for any detector.

Each takes one image's rows, or a batch of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from houghnet.models.ops.boxes import giou_loss, iou, sizes
from houghnet.models.spec.architectures import UoiConfig
from houghnet.models.uoi import targets
from houghnet.training.losses.dense import Losses
from houghnet.training.losses.targets import Objects

ALPHA = 3
REFINEMENT_WEIGHT = 0.5


class MatchedTargets(NamedTuple):
    """The object that each of N boxes overlaps most."""

    boxes: Tensor
    labels: Tensor
    overlaps: Tensor
    numbers: Tensor
    """Indices into the image's objects."""

    def rows(self, rows: Tensor) -> MatchedTargets:
        others = (field.take_along_dim(rows, -1) for field in self[1:])
        return MatchedTargets(self.boxes.take_along_dim(rows[..., None], -2), *others)


def match_targets(boxes: Tensor, objects: Objects) -> MatchedTargets:
    if not objects.labels.numel():
        nobody = torch.zeros_like(boxes[..., 0], dtype=torch.long)
        return MatchedTargets(boxes.detach(), nobody, nobody.float(), nobody)
    overlaps = iou(boxes.detach()[..., None, :], objects.boxes[..., None, :, :])
    overlaps, numbers = (overlaps * ~objects.crowd[..., None, :]).max(dim=-1)
    matched = objects.boxes.take_along_dim(numbers[..., None], -2)
    return MatchedTargets(matched, objects.labels.take_along_dim(numbers, -1), overlaps, numbers)


def box_errors(config: UoiConfig, boxes: Tensor, wanted: Tensor) -> Tensor:
    """[..., N], for boxes [..., N, 4]."""
    if config.loss == "l1":
        return ((boxes - wanted).abs() / sizes(wanted).clamp(min=4).tile(2)).sum(dim=-1)
    if config.loss == "alpha-iou":
        return 1 - iou(boxes, wanted) ** ALPHA
    return 2 * giou_loss(boxes, wanted)


def regression_loss(
    config: UoiConfig,
    proposals: Tensor,
    regressed: Tensor,
    matched: MatchedTargets,
    positive: Tensor,
) -> Losses:
    """Of proposals [..., N, 4], of which only the `positive` ones regress."""
    errors = box_errors(config, regressed, targets(config, proposals.detach(), matched.boxes))
    return {"regression": _by_object(errors, matched, positive)}


def refinement_loss(
    config: UoiConfig, refined: Tensor, matched: MatchedTargets, positive: Tensor
) -> Losses:
    """Of groups, each of which refines towards its leader's object."""
    errors = box_errors(config, refined, matched.boxes)
    return {"refinement": REFINEMENT_WEIGHT * _by_object(errors, matched, positive)}


def _by_object(errors: Tensor, matched: MatchedTargets, positive: Tensor) -> Tensor:
    """Each object counts once, however many boxes it has."""
    numbers = torch.where(positive, matched.numbers, -1)
    order = numbers.sort().values.contiguous()
    peers = torch.searchsorted(order, numbers, right=True) - torch.searchsorted(order, numbers)
    return (errors * positive / peers).sum()
