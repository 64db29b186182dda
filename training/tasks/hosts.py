"""A host learns its guesses, and the merging learns from the groups that they really form."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from houghnet.models.families.uoi_hosts.common import Predictions
from houghnet.models.families.uoi_hosts.network import HostNet
from houghnet.models.ops.boxes import centres, iou
from houghnet.models.spec.architectures import UoiConfig
from houghnet.models.uoi import Proposals
from houghnet.training.losses.dense import Losses, summed
from houghnet.training.losses.targets import Objects, counted
from houghnet.training.losses.uoi import (
    MatchedTargets,
    match_targets,
    refinement_loss,
    regression_loss,
)
from houghnet.training.tasks.views import Labels, ViewTask, mask_losses

POSITIVE = 0.5
PARTS = 4
"""The anchors that an object gets at the least, and with UoI the queries that it gets."""
PROPOSALS, GROUPS = 48, 16
FIRST_STAGE = UoiConfig(method="classic")


def by_overlap(
    guesses: Predictions, objects: Objects, least: int = 0
) -> tuple[MatchedTargets, Tensor]:
    """Each guess's owner, and whether it learns it: by overlap, or as one of its `least` best."""
    matched = match_targets(guesses.boxes, objects)
    positive = matched.overlaps >= POSITIVE
    if least:
        boxes = objects.boxes[~objects.crowd, None]
        distance = (centres(boxes) - centres(guesses.boxes)).norm(dim=-1)  # it settles ties
        best = (iou(boxes, guesses.boxes) - 1e-4 * distance).topk(least, dim=1).indices
        positive[best.flatten()] = True
    return matched, positive & (matched.overlaps > 0)


def by_matching(
    guesses: Predictions, objects: Objects, copies: int
) -> tuple[MatchedTargets, Tensor]:
    """Hungarian matching, of `copies` queries to each object."""
    numbers = (~objects.crowd).nonzero()[:, 0].repeat(copies)
    overlap = iou(guesses.boxes[:, None], objects.boxes[numbers])
    fitness = guesses.logits.detach().sigmoid()[:, objects.labels[numbers]] ** 0.25 * overlap
    rows, columns = (
        torch.as_tensor(side, device=overlap.device)
        for side in linear_sum_assignment(fitness.cpu(), maximize=True)
    )
    matched, own = match_targets(guesses.boxes, objects), numbers[columns]
    fields = objects.boxes[own], objects.labels[own], overlap[rows, columns], own
    matched = MatchedTargets(
        *(old.index_put((rows,), new) for old, new in zip(matched, fields, strict=True))
    )
    chosen = torch.isin(torch.arange(len(overlap), device=rows.device), rows)
    return matched, chosen & (matched.overlaps > 0.1)


class HostTask(ViewTask):
    network: HostNet

    def losses(self, images: Tensor, labels: Sequence[Labels]) -> Losses:
        finest, stages = self.network.guess(
            images, torch.stack([own.gt_proposals for own in labels])
        )
        every, chosen = [], []
        for image, own in enumerate(labels):
            *earlier, last = (Predictions(*(field[image] for field in stage)) for stage in stages)
            matched, positive = self._assign(last, own.objects)
            losses = _losses(self.network.config.uoi, last, matched, positive, own.objects)
            for first in earlier:  # it only asks whether there is an object
                objects = own.objects._replace(labels=0 * own.objects.labels)
                own_losses = _losses(
                    FIRST_STAGE, first, *by_overlap(first, objects, PARTS), objects
                )
                losses["proposals"] = torch.stack(list(own_losses.values())).sum()
            every.append(losses)
            chosen.append(_best(last, matched, positive))

        proposals = Proposals(*map(torch.stack, zip(*(own for own, _, _ in chosen), strict=True)))
        merged = self.network.heads.merge(finest, proposals, GROUPS)
        for image, (losses, (_, matched, positive)) in enumerate(zip(every, chosen, strict=True)):
            leaders, live = merged.leaders[image], merged.groups.shares[image] > 0
            refined, leading = merged.boxes[image], live & positive[leaders]
            losses |= refinement_loss(
                self.network.config.uoi, refined, matched.rows(leaders), leading
            )
        total, head = summed(every), self.network.heads.masks
        if head and (masks := [mask for own in labels for mask in own.masks]):
            total |= mask_losses(head.masks(finest, [own.masked for own in labels]), masks)
        return total

    def _assign(self, guesses: Predictions, objects: Objects) -> tuple[MatchedTargets, Tensor]:
        if self.network.config.detector == "deformable-detr":
            return by_matching(
                guesses, objects, PARTS if self.network.config.uoi.method == "uoi" else 1
            )
        return by_overlap(
            guesses, objects, PARTS if self.network.config.detector == "yolov3" else 0
        )


def _losses(
    config: UoiConfig,
    guesses: Predictions,
    matched: MatchedTargets,
    positive: Tensor,
    objects: Objects,
) -> Losses:
    logits = guesses.logits
    truth = torch.zeros_like(logits).scatter_(1, matched.labels[:, None], positive[:, None].float())
    errors = sigmoid_focal_loss(logits, truth, alpha=-1)
    each = (positive.sum() / max(len(objects.boxes), 1)).clamp(min=1)  # positives an object
    classes = (errors * counted(truth, objects, centres(guesses.boxes))).sum() / each
    regression = regression_loss(config, guesses.boxes, guesses.regressed, matched, positive)
    return {"class": classes} | regression


def _best(
    guesses: Predictions, matched: MatchedTargets, positive: Tensor
) -> tuple[Proposals, MatchedTargets, Tensor]:
    """The proposals to group. Positive ones come first, as the scores mean little at first."""
    scores, labels = guesses.logits.detach().sigmoid().max(dim=1)
    scores, rows = (scores + positive).topk(PROPOSALS)
    labels = torch.where(positive, matched.labels, labels)
    proposals = Proposals(guesses.boxes[rows], guesses.regressed[rows], scores, labels[rows])
    return proposals, matched.rows(rows), positive[rows]
