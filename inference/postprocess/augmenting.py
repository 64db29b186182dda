"""Test-time augmentation: a mirrored pass, or passes at other scales, merged with the plain one."""

from dataclasses import replace

import numpy as np

from houghnet.inference.forward_pass import RawDetection
from houghnet.inference.preprocess.geometry import Floats, Resize, iou
from houghnet.models.spec.card import Card

ZOOMS = (0.6, 1.2, 1.5, 1.8)
SAME_OBJECT = 0.5
SIGMA, FLOOR = 0.5, 0.001


def other_scales(card: Card, plain: Resize) -> list[Resize]:
    """The paper's zooms, as far as the model's sizes allow."""
    width, height = plain.original
    sides = [max(plain.content) * zoom for zoom in ZOOMS]
    if card.padding:
        limit = max(card.sizes)
        resizes = [Resize.padded(width, height, min(side, limit), card.padding) for side in sides]
    else:
        nearest = [min(card.sizes, key=lambda size: abs(size - side)) for side in sides]
        resizes = [Resize.plan(width, height, size) for size in nearest]
    return [resize for resize in dict.fromkeys(resizes) if resize != plain]


def average_mirrored(
    detections: list[RawDetection], mirrored: list[RawDetection], width: int
) -> list[RawDetection]:
    """Average each raw with its twin in the mirrored photo, as the paper averages the maps."""
    others = [replace(f, box=np.abs([width, 0, width, 0] - f.box[[2, 1, 0, 3]])) for f in mirrored]
    overlap, averaged = _overlap(detections, others), []
    unseen = min((other.score for other in others), default=0) / 2
    for raw, own in zip(detections, overlap, strict=True):
        score, box = unseen, raw.box
        if own.max(initial=0) >= SAME_OBJECT:
            twin = others[own.argmax()]
            overlap[:, own.argmax()] = 0
            score, box = twin.score, twin.box
        total = raw.score + score + 1e-12
        mean = raw.box + (box - raw.box) * (score / total)
        averaged.append(replace(raw, score=total / 2, box=mean.astype(np.float32)))
    return sorted(averaged, key=lambda raw: -raw.score)


def soft_nms(plain: list[RawDetection], others: list[RawDetection]) -> list[RawDetection]:
    """Gaussian Soft-NMS (Bodla et al., 2017) of all passes, best first.

    A raw takes the voters of its twin in the plain pass, if it has one.
    """
    detections = plain + others
    overlap = _overlap(detections, detections)
    scores, kept = np.array([raw.score for raw in detections]), []
    while scores.max(initial=0) > FLOOR:
        best = scores.argmax()
        twins = overlap[best, : len(plain)]
        source = plain[twins.argmax()] if twins.max(initial=0) >= SAME_OBJECT else detections[best]
        kept.append(
            replace(source, score=float(scores[best]), box=detections[best].box, task_outputs={})
        )
        scores = scores * np.exp(-np.square(overlap[best]) / SIGMA)
        scores[best] = 0
    return kept


def _overlap(a: list[RawDetection], b: list[RawDetection]) -> Floats:
    """[A, B]: the IoU, and 0 between classes."""
    boxes = (np.reshape([raw.box for raw in own], (-1, 4)) for own in (a, b))
    return iou(*boxes) * np.equal.outer(*([raw.label for raw in own] for own in (a, b)))
