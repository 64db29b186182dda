"""The losses of Union-over-Intersections and of its classic baseline, for any detector."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from houghnet.models.ops.boxes import iou, sizes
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

    def rows(self, rows: Tensor) -> "MatchedTargets":
        return MatchedTargets(*(field[rows] for field in self))


def match_targets(boxes: Tensor, objects: Objects) -> MatchedTargets:
    if not len(objects.boxes):
        nobody = torch.zeros(len(boxes), dtype=torch.long, device=boxes.device)
        return MatchedTargets(boxes.detach(), nobody, nobody.float(), nobody)
    overlaps, numbers = (iou(boxes.detach()[:, None], objects.boxes) * ~objects.crowd).max(dim=1)
    return MatchedTargets(objects.boxes[numbers], objects.labels[numbers], overlaps, numbers)


def box_errors(config: UoiConfig, boxes: Tensor, wanted: Tensor) -> Tensor:
    """[N], for boxes [N, 4]."""
    if config.loss == "l1":
        return ((boxes - wanted).abs() / sizes(wanted).clamp(min=4).repeat(1, 2)).sum(dim=-1)
    if config.loss == "alpha-iou":
        return 1 - iou(boxes, wanted) ** ALPHA
    return 2 * generalized_box_iou_loss(boxes, wanted)


def regression_loss(
    config: UoiConfig,
    proposals: Tensor,
    regressed: Tensor,
    matched: MatchedTargets,
    positive: Tensor,
) -> Losses:
    """Of one image's proposals [N, 4], of which only the `positive` ones regress."""
    own = matched.rows(positive)
    wanted = targets(config, proposals[positive].detach(), own.boxes)
    return {"regression": _by_object(box_errors(config, regressed[positive], wanted), own)}


def refinement_loss(
    config: UoiConfig, refined: Tensor, matched: MatchedTargets, positive: Tensor
) -> Losses:
    """Of one image's groups, each of which refines towards its leader's owner."""
    own = matched.rows(positive)
    errors = box_errors(config, refined[positive], own.boxes)
    return {"refinement": REFINEMENT_WEIGHT * _by_object(errors, own)}


def _by_object(errors: Tensor, matched: MatchedTargets) -> Tensor:
    """Each object counts once, however many boxes it has."""
    return (errors / torch.bincount(matched.numbers)[matched.numbers]).sum()
