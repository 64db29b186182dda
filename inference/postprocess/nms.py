"""Suppression of duplicates, within one pass or among several."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from houghnet.inference.forward_pass import RawDetection
from houghnet.inference.preprocess.geometry import Floats, iou

SAME_CLASS_IOU = 0.6
ANY_CLASS_IOU = 0.8
"""Above this, two labels are nearly always for one object. Below it come a rider and a bicycle."""


class Overlaps(NamedTuple):
    """[N] each: how every detection relates to the one that has just been kept."""

    iou: Floats
    same_class: NDArray[np.bool_]
    same_pass: NDArray[np.bool_]


def nms(
    detections: Sequence[RawDetection],
    decay: Callable[[Overlaps], Floats | NDArray[np.bool_]],
    floor: float = 0,
) -> Iterator[tuple[RawDetection, float]]:
    """Keep the best detection, multiply the others' scores by `decay`, and repeat.

    Yields those that stay above `floor`, best first, each with the score that it has left.
    """
    boxes, scores = boxes_of(detections), np.array([raw.score for raw in detections])
    labels = np.array([raw.label for raw in detections])
    passes = np.array([id(raw.forward_pass) for raw in detections])
    while scores.max(initial=0) > floor:
        best = int(scores.argmax())
        yield detections[best], float(scores[best])
        overlap = iou(boxes[best, None], boxes)[0]
        scores *= decay(Overlaps(overlap, labels == labels[best], passes == passes[best]))
        scores[best] = 0


def demote_duplicates(detections: Sequence[RawDetection], threshold: float) -> list[RawDetection]:
    """Leave each object one detection that reaches `threshold`. Best first.

    The others' scores are multiplied by it. Dropping them would cost AP, as the second label of a
    car or a truck is often the right one.
    """

    def distinct(overlaps: Overlaps) -> NDArray[np.bool_]:
        return overlaps.iou <= np.where(overlaps.same_class, SAME_CLASS_IOU, ANY_CLASS_IOU)

    confident = [raw for raw in detections if raw.score >= threshold > 0]
    duplicates = set(confident) - {raw for raw, _ in nms(confident, distinct)}
    return best_first(raw.weakened(threshold) if raw in duplicates else raw for raw in detections)


def best_first(detections: Iterable[RawDetection]) -> list[RawDetection]:
    return sorted(detections, key=lambda raw: -raw.score)


def boxes_of(detections: Iterable[RawDetection]) -> Floats:
    return np.array([raw.box for raw in detections], np.float32).reshape(-1, 4)
