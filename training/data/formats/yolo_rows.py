"""YOLO's label files: a row of shares of the image's size for each box, polygon or pose."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from houghnet.models.spec.card import Category, Skeleton
from houghnet.training.data.audit import Audit, open_sample
from houghnet.training.data.dataset import Dataset, Sample
from houghnet.training.data.layout import IMAGE_FOLDERS, LABEL_FOLDERS, read_text, subfolders
from houghnet.training.data.shapes import enclose

BOX_SLACK, POLYGON_SLACK = 0.05, 0.9
"""How far outside the image a value may lie. The corners of a turned box often do."""


@dataclass(frozen=True)
class Schema:
    """What the rows' numbers mean."""

    names: dict[int, str]
    skeleton: Skeleton | None = None
    joint_depth: int = 3
    """Numbers for each joint: x, y and perhaps its visibility."""

    @property
    def pose_length(self) -> int:
        return 4 + len(self.skeleton.joints) * self.joint_depth if self.skeleton else 4


def read_rows(images: Sequence[Path], schema: Schema, audit: Audit, *, listed: bool) -> Dataset:
    """`listed` images are a choice of their folders', so label files that are left are expected."""
    samples, rows, labelled, unlabelled = [], [], set(), []
    label_folders = cache(_label_folders)
    for number, image in enumerate(images, 1):
        with audit.at(image):
            samples.append(sample := open_sample(number, image))
            names = [image.stem + ".txt", image.stem + ".TXT", image.name + ".txt"]
            files = (folder / name for folder in label_folders(image.parent) for name in names)
            if file := next(filter(Path.is_file, files), None):
                labelled.add(file)
                rows += [(place, sample, words) for place, words in _rows(file)]
            else:
                unlabelled.append(image)
    tracked = any(_ends_in_track_id(words) for *_, words in rows)
    for place, sample, words in rows:
        with audit.at(place):
            label, *values = map(float, words)
            _add(place, sample, label, _without_extras(values, schema, tracked), schema, audit)

    if unlabelled and not labelled:
        audit.errors.append(
            f"{unlabelled[0].parent}: no image has a label file, beside it or in a `labels`"
            " folder that mirrors `images`"
        )
    else:
        note = "it has no label file, so it counts as having no objects"
        audit.notes += [f"{image}: {note}" for image in unlabelled]
    for folder in sorted({file.parent for file in labelled}) if not listed else ():
        for orphan in sorted(set(folder.glob("[!.]*.txt")) - labelled - {folder / "classes.txt"}):
            audit.notes.append(f"{orphan}: skipped, as it has no readable image")
    categories = tuple(Category(id=number, name=name) for number, name in schema.names.items())
    return Dataset(categories, samples, schema.skeleton)


def _label_folders(folder: Path) -> list[Path]:
    """Where the label files of the images in `folder` may be, likeliest first."""
    folder = folder.absolute()
    stores = [each for each in (folder, *folder.parents) if each.name.casefold() in IMAGE_FOLDERS]
    mirrors = [
        sibling / folder.relative_to(store)
        for store in stores[:2]
        for name in LABEL_FOLDERS
        for sibling in subfolders(store.parent)
        if sibling.name.casefold() == name
    ]
    return [*mirrors, folder, folder / "labels"]


def _rows(file: Path) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(read_text(file, "replace").splitlines(), 1):
        line = line.partition("#")[0].strip()
        if "." not in line and re.search(r"[^,][\s;]", line):  # its commas are decimal commas
            line = re.sub(r",(?=\d)", ".", line)
        if words := re.findall(r"[^\s,;]+", line):
            yield f"{file}:{number}", words


def _is_track_id(value: float) -> bool:
    return value.is_integer() and value >= -1


def _ends_in_track_id(words: list[str]) -> bool:
    """Whether a confidence and an id follow the shape. An id below 2 could be a coordinate."""
    return len(words) >= 7 and len(words) % 2 == 1 and words[-1].isdecimal() and int(words[-1]) > 1


def _without_extras(values: list[float], schema: Schema, tracked: bool) -> list[float]:
    """A confidence, a track id or both may follow the shape."""
    count = len(values)
    if schema.skeleton:
        extras = count - (schema.pose_length if count >= schema.pose_length else 4)
    elif count >= 10 and count % 3 == 1 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}:
        raise ValueError("it looks like a pose, which needs `kpt_shape` in a data.yaml")
    else:
        extras = 0 if count < 5 else count % 2 or 2 * tracked
    if extras == 1 and (0 <= values[-1] <= 1 or _is_track_id(values[-1])):
        return values[:-1]
    has_both = extras == 2 and 0 <= values[-2] <= 1 and _is_track_id(values[-1])
    return values[:-2] if has_both else values


def _add(
    place: str, sample: Sample, label: float, values: list[float], schema: Schema, audit: Audit
) -> None:
    if label not in schema.names:
        raise ValueError(f"class {label:g} is not among the {len(schema.names)} names")
    size, skeleton = np.array([sample.width, sample.height]), schema.skeleton
    if len(values) in (4, schema.pose_length):
        centre, extent = _points(values[:4], BOX_SLACK)
        box = np.concatenate([(centre - extent / 2) * size, (centre + extent / 2) * size])
        pose = None
        if len(values) > 4 and skeleton and label == skeleton.category_id:
            joints = np.reshape(values[4:], (-1, schema.joint_depth))
            visible = joints[:, 2] if schema.joint_depth == 3 else 2 * (joints > 0).any(axis=1)
            pose = np.column_stack([joints[:, :2] * size, visible]).ravel().tolist()
        audit.add(place, sample, int(label), box.tolist(), keypoints=pose)
    elif len(values) >= 6 and len(values) % 2 == 0 and not skeleton:
        points = _points(values, POLYGON_SLACK) * size
        polygon = [points.ravel().tolist()]
        audit.add(place, sample, int(label), enclose(points.clip(0, size)), segmentation=polygon)
    else:
        other = f"{schema.pose_length} for a pose" if skeleton else "x y pairs for a polygon"
        raise ValueError(f"{len(values)} numbers follow the class: a box has 4, or {other}")


def _points(values: list[float], slack: float) -> np.ndarray:
    if not all(-slack <= value <= 1 + slack for value in values):
        raise ValueError("coordinates must be shares of the image's size, from 0 to 1")
    return np.reshape(values, (-1, 2))
