"""Test-time augmentation: a mirrored pass, or passes at other scales, merged with the plain one."""

from dataclasses import replace

import numpy as np

from houghnet.inference.forward_pass import RawDetection
from houghnet.inference.postprocess.nms import Overlaps, best_first, boxes_of, nms
from houghnet.inference.preprocess.geometry import Floats, Resize, iou
from houghnet.models.spec.card import Card

ZOOMS = (0.6, 1.2, 1.5, 1.8)
SAME_OBJECT = 0.5
SIGMA, FLOOR = 0.5, 0.001
EXPLAINS = 0.5
"""The share of a detection's score that its twin must have, for its votes to explain it."""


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
    plain: list[RawDetection], mirrored: list[RawDetection], width: int
) -> list[RawDetection]:
    """Average each detection with its twin in the mirrored photo, as the paper averages maps."""
    others = [replace(m, box=np.abs([width, 0, width, 0] - m.box[[2, 1, 0, 3]])) for m in mirrored]
    unseen = min((other.score for other in others), default=0) / 2
    plain, averaged = best_first(plain), []
    for raw, twin in zip(plain, _twins(plain, others), strict=True):
        score, box = (twin.score, twin.box) if twin else (unseen, raw.box)
        total = raw.score + score + 1e-12
        mean = raw.box + (box - raw.box) * (score / total)
        averaged.append(replace(raw, score=total / 2, box=mean.astype(np.float32)))
    return best_first(averaged)


def soft_nms(plain: list[RawDetection], others: list[RawDetection]) -> list[RawDetection]:
    """Gaussian Soft-NMS (Bodla et al., 2017) of all passes, best first.

    A detection takes the voters of its twin in the plain pass, if that pass found the object too.
    """

    def gaussian(overlaps: Overlaps) -> Floats:
        return np.exp(-np.square(overlaps.iou * overlaps.same_class) / SIGMA)

    kept = [replace(raw, score=score) for raw, score in nms(plain + others, gaussian, FLOOR)]
    merged = []
    for raw, twin in zip(kept, _twins(kept, plain), strict=True):
        source = twin if twin and twin.score >= EXPLAINS * raw.score else raw
        merged.append(replace(source, score=raw.score, box=raw.box, task_outputs={}))
    return merged


def _twins(detections: list[RawDetection], others: list[RawDetection]) -> list[RawDetection | None]:
    """For each in turn, the best-scoring of the `others` that is of its object and not yet taken.

    The closest box would not do: a pass has many weak rows around each confident one.
    """
    others = best_first(others)
    same = iou(boxes_of(detections), boxes_of(others)) >= SAME_OBJECT
    same &= np.equal.outer([raw.label for raw in detections], [raw.label for raw in others])
    twins: list[RawDetection | None] = []
    for row in same:
        if row.any():
            twins.append(others[best := row.argmax()])
            same[:, best] = False
        else:
            twins.append(None)
    return twins
