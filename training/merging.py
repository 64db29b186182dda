"""The losses of Union-over-Intersections and of its classic baseline, for any detector."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from houghnet.models.architectures import Merging
from houghnet.models.boxes import iou, sizes
from houghnet.models.uoi import targets
from houghnet.training.losses import Losses
from houghnet.training.targets import Objects

ALPHA = 3
REFINEMENT_WEIGHT = 0.5


class Owners(NamedTuple):
    """The object that each of N boxes overlaps most."""

    boxes: Tensor
    labels: Tensor
    overlaps: Tensor
    numbers: Tensor
    """Indices into the image's objects."""

    def rows(self, rows: Tensor) -> "Owners":
        return Owners(*(field[rows] for field in self))


def owners_of(boxes: Tensor, objects: Objects) -> Owners:
    if not len(objects.boxes):
        nobody = torch.zeros(len(boxes), dtype=torch.long, device=boxes.device)
        return Owners(boxes.detach(), nobody, nobody.float(), nobody)
    overlaps, numbers = (iou(boxes.detach()[:, None], objects.boxes) * ~objects.crowd).max(dim=1)
    return Owners(objects.boxes[numbers], objects.labels[numbers], overlaps, numbers)


def box_errors(plan: Merging, boxes: Tensor, wanted: Tensor) -> Tensor:
    """[N], for boxes [N, 4]."""
    if plan.loss == "l1":
        return ((boxes - wanted).abs() / sizes(wanted).clamp(min=4).repeat(1, 2)).sum(dim=-1)
    if plan.loss == "alpha-iou":
        return 1 - iou(boxes, wanted) ** ALPHA
    return 2 * generalized_box_iou_loss(boxes, wanted)


def regression_loss(
    plan: Merging, proposals: Tensor, regressed: Tensor, owners: Owners, positive: Tensor
) -> Losses:
    """Of one image's proposals [N, 4], of which only the `positive` ones regress."""
    own = owners.rows(positive)
    wanted = targets(plan, proposals[positive].detach(), own.boxes)
    return {"regression": _by_object(box_errors(plan, regressed[positive], wanted), own)}


def refinement_loss(plan: Merging, refined: Tensor, owners: Owners, positive: Tensor) -> Losses:
    """Of one image's groups, each of which refines towards its leader's owner."""
    own = owners.rows(positive)
    errors = box_errors(plan, refined[positive], own.boxes)
    return {"refinement": REFINEMENT_WEIGHT * _by_object(errors, own)}


def _by_object(errors: Tensor, owners: Owners) -> Tensor:
    """Each object counts once, however many boxes it has."""
    return (errors / torch.bincount(owners.numbers)[owners.numbers]).sum()
