"""KITTI's figures at 40 recalls: AP of 2D boxes, orientation similarity, and bird's-eye AP."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from houghnet.inference.postprocess.cuboids import corners
from houghnet.inference.preprocess.geometry import iou
from houghnet.inference.replies import Box3d, Detection
from houghnet.training.data.dataset import Cuboid, Dataset, Instance, Sample
from houghnet.training.evaluation.metrics import Figures

RECALLS = np.arange(1, 41) / 40


class Difficulty(NamedTuple):
    height: float
    occlusion: int
    truncation: float

    def counts(self, instance: Instance) -> bool:
        cuboid = instance.cuboid
        if cuboid is None or instance.box[3] - instance.box[1] < self.height:
            return False
        return cuboid.occlusion <= self.occlusion and cuboid.truncation <= self.truncation


DIFFICULTIES = {
    "_easy": Difficulty(40, 0, 0.15),
    "": Difficulty(25, 1, 0.3),
    "_hard": Difficulty(25, 2, 0.5),
}
"""By the suffix of their figures. KITTI ranks by the moderate one."""
Overlap = Callable[[Detection, Instance], float]


def score3d(data: Dataset, found: Mapping[int, Sequence[Detection]]) -> dict[str, Figures]:
    """Each class's figures, from 0 to 1. None is a difficulty with no object."""
    classes = {}
    for category in data.categories:
        needed, figures = 0.7 if category.name.casefold() == "car" else 0.5, Figures()
        for suffix, level in DIFFICULTIES.items():
            arguments = data.samples, found, category.id, level, needed
            figures[f"ap{suffix}"], figures[f"aos{suffix}"] = _curves(_in_image, *arguments)
            figures[f"bev_ap{suffix}"], _ = _curves(_from_above, *arguments)
        classes[category.name] = figures
    return classes


def mean_over(classes: dict[str, Figures]) -> Figures:
    columns = {
        key: [figures[key] for figures in classes.values()] for key in next(iter(classes.values()))
    }
    measured = {key: [v for v in column if v is not None] for key, column in columns.items()}
    return {key: float(np.mean(column)) if column else None for key, column in measured.items()}


def _in_image(detection: Detection, instance: Instance) -> float:
    return float(iou(np.array([detection.box]), np.array([instance.box]))[0, 0])


def _from_above(detection: Detection, instance: Instance) -> float:
    def footprint(cuboid: Box3d | Cuboid) -> np.ndarray:
        return corners(cuboid.location, cuboid.dimensions, cuboid.yaw)[[0, 1, 5, 4], ::2].astype(
            np.float32
        )

    if not (detection.box3d and instance.cuboid):
        return 0
    a, b = footprint(detection.box3d), footprint(instance.cuboid)
    shared, _ = cv2.intersectConvexConvex(a, b)
    return shared / (cv2.contourArea(a) + cv2.contourArea(b) - shared + 1e-9)


def _curves(
    overlap: Overlap,
    samples: Sequence[Sample],
    found: Mapping[int, Sequence[Detection]],
    category: int,
    level: Difficulty,
    needed: float,
) -> tuple[float | None, float | None]:
    """The average precision, and the same with each hit weighed by its orientation."""
    rows, objects = [], 0
    for sample in samples:
        of_class = [instance for instance in sample.instances if instance.category_id == category]
        free = [instance for instance in of_class if not instance.crowd]
        objects += sum(map(level.counts, free))
        for detection in sorted(found[sample.id], key=lambda detection: -detection.score):
            if detection.class_id != category:
                continue
            overlaps = [overlap(detection, instance) for instance in free]
            if max(overlaps, default=0) >= needed:
                hit = free.pop(int(np.argmax(overlaps)))
                if level.counts(hit) and hit.cuboid and detection.box3d:
                    turn = detection.box3d.alpha - hit.cuboid.alpha
                    rows.append((detection.score, 1, (1 + math.cos(turn)) / 2))
            elif not _excused(detection, of_class, level):
                rows.append((detection.score, 0, 0))
    if not objects:
        return None, None
    _, hits, likeness = np.reshape(sorted(rows, key=lambda row: -row[0]), (-1, 3)).T
    reached = np.searchsorted(hits.cumsum() / objects, RECALLS - 1e-9)

    def average(credit: np.ndarray) -> float:
        precision = np.append(credit.cumsum() / np.arange(1, len(credit) + 1), 0)
        return float(np.maximum.accumulate(precision[::-1])[::-1][reached].mean())

    return average(hits), average(likeness)


def _excused(detection: Detection, instances: Sequence[Instance], level: Difficulty) -> bool:
    """Too small for this difficulty, or mostly inside a region that does not count."""
    low, high = np.reshape(detection.box, (2, 2))
    regions = np.reshape([instance.box for instance in instances if instance.crowd], (-1, 2, 2))
    shared = (np.minimum(regions[:, 1], high) - np.maximum(regions[:, 0], low)).clip(min=0).prod(1)
    return bool(high[1] - low[1] < level.height or (shared > (high - low).prod() / 2).any())
