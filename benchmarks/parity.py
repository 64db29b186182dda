"""How far two detectors' results differ, in every task."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image

from houghnet import Detector, Result
from houghnet.inference.preprocess.geometry import iou

LIMITS = {
    "boxes": 0.05,
    "scores": 0.03,
    "masks": 0.05,
    "keypoints": 0.02,
    "votes": 0.02,
    "temporal": 0.03,
    "batch": 0.03,
}
"""Mean errors: of 1 - IoU, of scores, of joints as a share of the box, and of a logit's sum."""
BEST = 3


def differences(
    expected: Detector, actual: Detector, photos: Sequence[Image.Image], size: int | None = None
) -> dict[str, float]:
    """For the keys of LIMITS that the model has, over each photo's best detections."""
    errors: dict[str, list[float]] = defaultdict(list)
    tasks = [task for task in expected.card.tasks if task != "boxes3d"]
    options = {"size": size, "threshold": 0.01, "max_detections": 20}
    alone = []
    for photo in photos:
        wanted, found = (each(photo, tasks=tasks, **options) for each in (expected, actual))
        alone.append(found)
        for i, j, overlap, error in _matches(wanted, found):
            errors["boxes"].append(1 - overlap)
            errors["scores"].append(error)
            if "masks" in tasks:
                a, b = wanted[[i]].masks, found[[j]].masks
                errors["masks"].append((a ^ b).sum() / max((a | b).sum(), 1))
            if wanted[i].keypoints and found[j].keypoints:
                distances = np.hypot(*(wanted.keypoints[i] - found.keypoints[j])[:, :2].T)
                errors["keypoints"].append(np.median(distances) / np.ptp(wanted[i].box))
            votes = found.votes(j)
            total = votes.prior + sum(voter.vote for voter in votes.voters)
            errors["votes"].append(abs(total - votes.logit))
    if expected.card.architecture.temporal_inputs:
        later = photos[0].transform(photos[0].size, Image.Transform.AFFINE, (1, 0, 4, 0, 1, 0))
        wanted, found = (each(photos[0], [later], **options) for each in (expected, actual))
        errors["temporal"] = [error for *_, error in _matches(wanted, found)]
    repeats = -(-actual.runtime.capacity // len(photos))
    together = actual([*photos] * repeats, explain=False, **options)
    for wanted, found in zip(alone * repeats, together, strict=True):
        errors["batch"] += [error for *_, error in _matches(wanted, found)]
    return {name: float(np.mean(values)) for name, values in errors.items()}


def _matches(wanted: Result, found: Result) -> list[tuple[int, int, float, float]]:
    """Each of the best detections, its counterpart, their IoU, and the gap between their scores."""
    overlaps = iou(wanted.boxes, found.boxes) * (wanted.class_ids[:, None] == found.class_ids)
    gaps = np.abs(wanted.scores[:, None] - found.scores)
    pairs = enumerate((overlaps - gaps)[:BEST].argmax(axis=1).tolist())
    return [(i, j, overlaps[i, j], gaps[i, j]) for i, j in pairs]
