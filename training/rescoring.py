"""Fit a rescorer on images that none of the networks before it was trained on."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.heads.rescorer import Candidates, Rescorer
from houghnet.models.ops.boxes import giou_loss, iou
from houghnet.models.ops.decoding import SUPPRESSED, Detections
from houghnet.training.losses.targets import Objects

OVERLAPS = torch.linspace(0.5, 0.95, 10)
ROUNDS, STEPS = 4, 60


def fit_rescorer(rescorer: Rescorer, images: Sequence[tuple[Candidates, Objects]]) -> None:
    """A score learns the share of COCO's ten overlaps at which its row would count as right.

    Which of two duplicates is right depends on the scores, so matching and fitting alternate.
    """
    own = [candidates for candidates, _ in images]
    detections = Detections(*map(torch.cat, zip(*(c.detections for c in own), strict=True)))
    every = Candidates(
        detections, torch.cat([c.other_boxes for c in own]), torch.cat([c.features for c in own])
    )
    live = detections.priors > SUPPRESSED / 2
    optimizer = torch.optim.AdamW(rescorer.parameters(), lr=0.02, weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, ROUNDS * STEPS)
    current = detections
    for _ in range(ROUNDS):
        matched = [
            _match(Detections(*(field[i].detach() for field in current)), objects)
            for i, (_, objects) in enumerate(images)
        ]
        quality, counted, boxes, near = (torch.stack(part) for part in zip(*matched, strict=True))
        counted, weight = counted & live, (near * live * (quality + 0.1))[near]
        for _ in range(STEPS):
            current = rescorer(every)
            scores = F.binary_cross_entropy_with_logits(
                current.logits[counted], quality[counted], reduction="sum"
            )
            places = giou_loss(current.boxes[near], boxes[near]) @ weight
            optimizer.zero_grad()
            ((scores + places) / len(images)).backward()
            optimizer.step()
            schedule.step()
    rescorer.rescale(*_platt(current.logits[counted].detach(), (quality[counted] > 0).float()))


def _platt(logits: Tensor, right: Tensor) -> tuple[float, float]:
    """The slope and shift, which leave the order alone, that make a score the chance of a hit."""
    line = torch.tensor([1.0, 0.0], requires_grad=True)
    optimizer = torch.optim.LBFGS([line], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.binary_cross_entropy_with_logits(line[0] * logits + line[1], right)
        value.backward()
        return value

    optimizer.step(loss)
    slope, shift = line.tolist()
    return slope, shift


def _match(found: Detections, objects: Objects) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's quality, whether it counts, its nearest true box, and whether that is near."""
    quality = torch.zeros(len(found.labels))
    if not len(objects.labels):
        return quality, quality == 0, found.boxes, quality > 0
    same = found.labels[:, None] == objects.labels
    overlap = iou(found.boxes[:, None], objects.boxes) * same * ~objects.crowd
    best, owner = overlap.max(dim=1)
    # A row is right at each overlap that it reaches and no better row for its object does.
    ahead = (owner[:, None] == owner) & (found.logits > found.logits[:, None])
    taken = (best * ahead).amax(dim=1)
    quality = ((best[:, None] >= OVERLAPS) & (taken[:, None] < OVERLAPS)).float().mean(dim=1)
    centre = (found.boxes[:, None, :2] + found.boxes[:, None, 2:]) / 2
    inside = ((centre >= objects.boxes[:, :2]) & (centre <= objects.boxes[:, 2:])).all(dim=-1)
    in_crowd = (inside & same & objects.crowd).any(dim=1) & (quality == 0)
    return quality, ~in_crowd, objects.boxes[owner], best > 0.4
