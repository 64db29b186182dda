"""YOLO: a `data.yaml`, and a text file of boxes, polygons or poses for each image."""

from pathlib import Path
from typing import Literal

import numpy as np
import yaml
from pydantic import BaseModel, Field, ValidationError

from houghnet.inference.preprocess.images import find_files
from houghnet.models.errors import DataError
from houghnet.models.spec.card import Category, Skeleton
from houghnet.models.spec.record import describe
from houghnet.training.data.audit import Audit, open_sample, skeleton_of
from houghnet.training.data.dataset import Dataset, Sample

SLACK = 0.05


class _Settings(BaseModel, coerce_numbers_to_str=True):
    path: str | None = None
    train: str | list[str] | None = None
    val: str | list[str] | None = None
    names: list[str] | dict[int, str] = Field(min_length=1)
    kpt_shape: tuple[int, int] | None = None
    kpt_names: dict[int, list[str]] = {}
    flip_idx: list[int] | None = None


def read_yolo(path: Path, split: Literal["train", "val"], audit: Audit) -> Dataset | None:
    try:
        # The base loader keeps class names such as "no" and "007" as they are written.
        settings = _Settings.model_validate(yaml.load(path.read_bytes(), yaml.BaseLoader))
        names = (
            settings.names if isinstance(settings.names, dict) else dict(enumerate(settings.names))
        )
        skeleton = _skeleton(settings, min(names))
    except ValidationError as error:
        raise DataError(f"{path}: {describe(error)}") from None
    except yaml.YAMLError as error:
        raise DataError(f"{path} is not YAML: {error}") from None
    entries = getattr(settings, split)
    if entries in (None, "", "null", "~", []):
        return None
    if skeleton and len(names) > 1:
        audit.notes.append(
            f"{path}: only {names[min(names)]} learns joints: a model has one skeleton"
        )

    samples, labelled = [], set()
    entries = [entries] if isinstance(entries, str) else entries
    images = [image for entry in entries for image in _images(path, settings.path or "", entry)]
    for number, image in enumerate(images, 1):
        with audit.at(image):
            samples.append(sample := open_sample(number, image))
            if labels := _label_file(image):
                labelled.add(labels)
                _read_labels(labels, sample, names, settings, skeleton, audit)
            else:
                audit.notes.append(
                    f"{image}: it has no label file, so it counts as having no objects"
                )
    if not any(entry.endswith(".txt") for entry in entries):
        for folder in {labels.parent for labels in labelled}:
            for orphan in sorted(
                set(folder.glob("[!.]*.txt")) - labelled - {folder / "classes.txt"}
            ):
                audit.notes.append(f"{orphan}: skipped, as it has no readable image")
    return Dataset(tuple(Category(id=i, name=name) for i, name in names.items()), samples, skeleton)


def _skeleton(settings: _Settings, category_id: int) -> Skeleton | None:
    if settings.kpt_shape is None:
        return None
    numbers = [str(number) for number in range(settings.kpt_shape[0])]
    skeleton = skeleton_of(category_id, settings.kpt_names.get(category_id, numbers))
    return Skeleton.model_validate(
        skeleton.model_dump() | {"mirror": settings.flip_idx or skeleton.mirror}
    )


def _images(path: Path, root: str, entry: str) -> list[Path]:
    """`path:` is often of another machine, and Roboflow writes "../train" for a sibling folder."""
    entry = entry.replace("\\", "/")
    places = (
        path.parent / root / entry,
        path.parent / entry,
        path.parent / entry.removeprefix("../"),
    )
    for place in places:
        if place.is_dir():
            return find_files(place)
        if place.is_file():
            lines = place.read_text("utf-8-sig").splitlines()
            return [
                place.parent / line.strip().replace("\\", "/") for line in lines if line.strip()
            ]
    raise DataError(f"{path}: {places[0]} does not exist")


def _label_file(image: Path) -> Path | None:
    before, found, after = image.absolute().as_posix().rpartition("/images/")
    places = [Path(f"{before}/labels/{after}")] * bool(found) + [image]
    files = (place.with_suffix(suffix) for place in places for suffix in (".txt", ".TXT"))
    return next((file for file in files if file.is_file()), None)


def _read_labels(
    file: Path,
    sample: Sample,
    names: dict[int, str],
    settings: _Settings,
    skeleton: Skeleton | None,
    audit: Audit,
) -> None:
    size = np.array([sample.width, sample.height])
    joints, depth = settings.kpt_shape or (0, 3)
    for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        with audit.at(place := f"{file}:{number}"):
            label, *values = map(float, words)
            if label not in names:
                raise ValueError(f"class {words[0]} is not among the {len(names)} names")
            if len(values) in (4, 4 + joints * depth):
                centre, extent = _points(values[:4])
                box = np.concatenate([(centre - extent / 2) * size, (centre + extent / 2) * size])
                pose = None
                if len(values) > 4 and skeleton and label == skeleton.category_id:
                    rows = np.reshape(values[4:], (joints, depth))
                    visible = rows[:, 2] if depth == 3 else 2 * (rows > 0).any(axis=1)
                    pose = np.column_stack([rows[:, :2] * size, visible]).ravel().tolist()
                audit.add(place, sample, int(label), box.tolist(), keypoints=pose)
            elif len(values) >= 6 and len(values) % 2 == 0 and not joints:
                points = _points(values) * size
                box = np.concatenate([points.min(axis=0), points.max(axis=0)])
                polygon = [points.ravel().tolist()]
                audit.add(place, sample, int(label), box.tolist(), segmentation=polygon)
            else:
                other = f"{4 + joints * depth} for a pose" if joints else "x y pairs for a polygon"
                raise ValueError(f"{len(values)} numbers follow the class: a box has 4, or {other}")


def _points(values: list[float]) -> np.ndarray:
    if not all(-SLACK <= value <= 1 + SLACK for value in values):
        raise ValueError("coordinates must be shares of the image's size, from 0 to 1")
    return np.reshape(values, (-1, 2))
