"""What the formats that name each object's class have in common."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as coco_mask

from houghnet.inference.preprocess.images import find_files
from houghnet.models.spec.card import Category
from houghnet.training.data.audit import Audit, open_sample
from houghnet.training.data.dataset import Dataset, Instance, Sample, Segmentation
from houghnet.training.data.layout import Split, partition
from houghnet.training.data.shapes import Box, enclose, rle_box


@dataclass(frozen=True)
class Shape:
    place: str
    """Where it is written, for messages."""
    label: str
    box: Box
    segmentation: Segmentation | None = None
    group: object = None
    """Shapes of one label and group are parts of one object."""
    crowd: bool = False

    @classmethod
    def polygon(cls, place: str, label: str, points: ArrayLike, group: object = None) -> Shape:
        flat = np.asarray(points, float).ravel().tolist()
        return cls(place, label, enclose(flat), [flat] if len(flat) >= 6 else None, group)

    @classmethod
    def mask(cls, place: str, label: str, rle: dict[str, Any], group: object = None) -> Shape:
        return cls(place, label, rle_box(rle), _as_json(rle), group)


@dataclass
class Record:
    """One image's labels, before the image has been opened."""

    place: str
    image: Path
    size: tuple[float, float]
    """The width and height that the labels state, or zeros."""
    split: Split | None
    shapes: list[Shape] = field(default_factory=list)
    clip: str | None = None


def to_datasets(
    records: Iterable[Record], root: Path, audit: Audit
) -> tuple[Dataset, Dataset | None]:
    """The training and validation splits. Classes are numbered from 1, by name."""
    numbered = [((number, record), record.split) for number, record in enumerate(records, 1)]
    splits = partition(numbered, "images", root, audit)
    names = {shape.label for split in splits for _, record in split for shape in record.shapes}
    ids = {name: number for number, name in enumerate(sorted(names), 1)}
    categories = tuple(Category(id=number, name=name) for name, number in ids.items())
    train, val = Dataset(categories, []), Dataset(categories, [])
    for dataset, split in zip((train, val), splits, strict=True):
        for number, record in split:
            with audit.at(record.place):
                sample = open_sample(number, record.image, record.size, record.clip)
                dataset.samples.append(sample)
                _add_shapes(sample, record.shapes, ids, audit)
    return train, val if val.samples else None


def note_unlabelled(records: list[Record], audit: Audit) -> None:
    """For the formats with a label file for each image."""
    labelled = {record.image for record in records}
    folders = {image.parent for image in labelled}
    for image in sorted({i for folder in folders for i in find_files(folder)} - labelled):
        if image.parent in folders:
            audit.notes.append(f"{image}: skipped, as it has no readable annotation file")


def parse_xml(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(file.read_bytes().lstrip())
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"it is not XML: {error}") from None


def _add_shapes(sample: Sample, shapes: list[Shape], ids: dict[str, int], audit: Audit) -> None:
    groups: dict[object, list[Shape]] = {}
    for number, shape in enumerate(shapes):
        key = number if shape.group is None else (shape.label, shape.group)
        groups.setdefault(key, []).append(shape)
    for first, *others in groups.values():
        with audit.at(first.place):
            shape = _unite([first, *others], sample) if others else first
            details: dict[str, Any] = {"segmentation": shape.segmentation, "crowd": shape.crowd}
            audit.add(shape.place, sample, ids[shape.label], shape.box, **details)


def _unite(parts: list[Shape], sample: Sample) -> Shape:
    united = replace(parts[0], box=enclose([part.box for part in parts]))
    masks = [Instance(0, p.box, 0, segmentation=p.segmentation) for p in parts if p.segmentation]
    if not masks:
        return united
    return replace(united, segmentation=_as_json(coco_mask.merge(list(map(sample.rle, masks)))))


def _as_json(rle: dict[str, Any]) -> dict[str, Any]:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}
