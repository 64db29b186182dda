"""Detections as the lines of a YOLO label file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import PurePosixPath

import numpy as np

from houghnet.inference.postprocess.drawing import SHOWN_JOINT
from houghnet.inference.postprocess.masks import polygons
from houghnet.inference.preprocess.geometry import Floats
from houghnet.inference.replies import Detection, ImageSize
from houghnet.models.errors import InputError
from houghnet.models.spec.card import Category
from houghnet.models.spec.names import Task


def check_tasks(tasks: Sequence[Task]) -> None:
    if "masks" in tasks and "keypoints" in tasks:
        raise InputError("a YOLO file holds masks or keypoints, not both: use the format coco")


def label_stems(names: Sequence[str]) -> dict[str, str]:
    """Each name without its suffix, unless two would then be the same, as a.jpg and a.png."""
    stems = {name: name.removesuffix(PurePosixPath(name).suffix) for name in names}
    uses = Counter(stem.casefold() for stem in [*stems.values(), *names])
    return {name: stem if uses[stem.casefold()] == 1 else name for name, stem in stems.items()}


def class_list(categories: Sequence[Category]) -> bytes:
    """`classes.txt`: line N names class N."""
    return "".join(" ".join(c.name.splitlines()) + "\n" for c in categories).encode()


def yolo_lines(
    detections: Iterable[Detection], image: ImageSize, categories: Sequence[Category], joints: int
) -> str:
    """A class's number is its place in `categories`. Then come a polygon, or a box and `joints`."""
    numbers = {category.id: number for number, category in enumerate(categories)}
    size, lines = np.array([image.width, image.height]), []
    for detection in detections:
        if detection.mask:
            values = (reduce(_joined, outlines(detection)) / size).ravel()
        else:
            start, end = np.reshape(detection.box, (2, 2)) / size
            pose = labelled_joints(detection, joints) / [*size, 1]
            values = np.concatenate([(start + end) / 2, end - start, pose.ravel()])
        words = (np.format_float_positional(value, 6, trim="-") for value in values)
        lines.append(f"{numbers[detection.class_id]} {' '.join(words)}\n")
    return "".join(lines)


def outlines(detection: Detection) -> list[Floats]:
    """The polygons of its mask. If that is empty, its box stands in."""
    box = np.array(detection.box, np.float32)[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    return (polygons(detection.mask) if detection.mask else []) or [box]


def labelled_joints(detection: Detection, joints: int) -> np.ndarray:
    """[joints, 3]: x, y and 2 for a joint that is seen, as COCO and YOLO label them, or zeros."""
    rows = np.zeros((joints, 3))
    for row, joint in zip(rows, detection.keypoints or (), strict=False):
        if joint.score >= SHOWN_JOINT:
            row[:] = joint.x, joint.y, 2
    return rows


def _joined(a: Floats, b: Floats) -> Floats:
    """YOLO has one polygon an object, so pieces are joined by a bridge of no width."""
    distances = np.square(a[:, None] - b).sum(axis=2)
    i, j = divmod(int(distances.argmin()), len(b))
    return np.concatenate([a[: i + 1], b[j:], b[: j + 1], a[i:]])
