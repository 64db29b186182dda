"""COCO JSON: boxes, polygons, RLE, crowds and keypoints, any of them only partly labelled."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, field_validator

from houghnet.models.errors import DataError
from houghnet.models.spec.card import Category, Skeleton
from houghnet.models.spec.record import describe
from houghnet.training.data.audit import Audit, ClassName, open_sample, skeleton_of
from houghnet.training.data.dataset import Dataset, Sample, Segmentation
from houghnet.training.data.layout import locate_all, read_json
from houghnet.training.data.shapes import Box, enclose, rle_box, turned_box

PLACEHOLDERS = ("_background_", "__background__", "__ignore__")


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: int
    name: ClassName
    supercategory: Any = None
    keypoints: list[str] | None = None
    skeleton: list[tuple[int, int]] | None = None


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Rle(BaseModel):
    size: tuple[int, int]
    counts: str | list[int]


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float] | None = None
    area: float | None = None
    iscrowd: bool | None = False
    segmentation: list[list[FiniteFloat]] | _Rle | None = None
    keypoints: list[float] | None = None
    attributes: Any = None

    @field_validator("bbox", "segmentation", mode="before")
    @classmethod
    def _empty_is_missing(cls, value: Any) -> Any:
        return None if value in ([], [[]], {}, "") else value

    @field_validator("segmentation", mode="before")
    @classmethod
    def _one_polygon_may_be_flat(cls, value: Any) -> Any:
        is_flat = isinstance(value, list) and value and isinstance(value[0], int | float)
        return [value] if is_flat else value

    def attribute(self, name: str) -> Any:
        return self.attributes.get(name) if isinstance(self.attributes, dict) else None


class _File(BaseModel):
    categories: list[_Category] = Field(min_length=1)
    images: list[Any]
    annotations: list[Any]


def is_from_cvat(path: Path) -> bool:
    """Its files start with one blank licence."""
    with path.open("rb") as file:
        return b'"licenses":[{"name":"","id":0,"url":""}]' in re.sub(
            rb"[\s\0]", b"", file.read(512)
        )


def read_coco(path: Path, audit: Audit) -> Dataset:
    try:
        file = _File.model_validate(read_json(path))
    except ValidationError as error:
        raise DataError(f"{path} is not a COCO file: {describe(error)}") from None
    known = {row.id for row in file.categories}
    if len(known) < len(file.categories):
        raise DataError(f"{path}: two categories have the same id")
    used = {str(raw.get("category_id")) for raw in file.annotations if isinstance(raw, dict)}
    classes, aliases = _classes(file.categories, used)
    skeleton = _skeleton(path, classes, audit)
    samples = _samples(path, file.images, audit)

    from_cvat, brushed = is_from_cvat(path), 0
    for number, raw in enumerate(file.annotations):
        with audit.at(place := f"{path}: annotations[{number}]"):
            row = _Annotation.model_validate(raw)
            if str(row.image_id) not in samples:
                raise ValueError(f"there is no image with the id {row.image_id}")
            if row.category_id not in known:
                raise ValueError(f"there is no category with the id {row.category_id}")
            row.category_id = aliases.get(row.category_id, row.category_id)
            if row.iscrowd and _is_brush_mask(row, from_cvat):
                row.iscrowd, brushed = False, brushed + 1
            if sample := samples[str(row.image_id)]:
                segmentation = _segmentation(row, sample, place, audit)
                keypoints = _keypoints(row, skeleton)
                audit.add(
                    place,
                    sample,
                    row.category_id,
                    _box(row, segmentation, keypoints),
                    area=row.area or None,
                    crowd=bool(row.iscrowd),
                    segmentation=segmentation,
                    keypoints=keypoints,
                )
    if brushed:
        audit.notes.append(f"{path}: CVAT marks every mask as a crowd: read {brushed} as objects")
    categories = tuple(Category(id=row.id, name=row.name) for row in classes)
    return Dataset(categories, list(filter(None, samples.values())), skeleton)


def _classes(rows: list[_Category], used: set[str]) -> tuple[list[_Category], dict[int, int]]:
    """The categories that are classes, and the class of each id that stands for another.

    Roboflow adds a parent of all classes, whose name may be one of theirs.
    """
    by_name = {row.name: row for row in rows}
    parents = {str(row.supercategory) for row in rows}
    classes, aliases = [], {}
    for row in rows:
        is_parent = row.supercategory != row.name and row.name in parents
        if is_parent and by_name[row.name] is not row:
            aliases[row.id] = by_name[row.name].id
        elif str(row.id) in used or not (is_parent or row.name in PLACEHOLDERS):
            classes.append(row)
    return classes, aliases


def _samples(path: Path, images: list[Any], audit: Audit) -> dict[str, Sample | None]:
    """By id. An image that is in error maps to None, so that its objects are not errors too."""
    rows = []
    for number, raw in enumerate(images):
        with audit.at(f"{path}: images[{number}]"):
            rows.append((number, _Image.model_validate(raw)))
    files = locate_all([row.file_name for _, row in rows], path)
    numbered = all(isinstance(row.id, int) for _, row in rows)
    samples: dict[str, Sample | None] = {}
    for (number, row), file in zip(rows, files, strict=True):
        with audit.at(f"{path}: images[{number}]"):
            if str(row.id) in samples:
                raise ValueError(f"the id {row.id} is used twice")
            samples[str(row.id)] = None
            stated = row.width or 0, row.height or 0
            samples[str(row.id)] = open_sample(int(row.id) if numbered else number, file, stated)
    return samples


def _is_brush_mask(row: _Annotation, from_cvat: bool) -> bool:
    from_cvat = from_cvat or row.attribute("occluded") is not None
    return from_cvat and isinstance(row.segmentation, _Rle) and not row.attribute("is_crowd")


def _box(row: _Annotation, shape: Segmentation | None, keypoints: list[float] | None) -> Box:
    joints = np.reshape(keypoints or [], (-1, 3))
    if row.bbox and (any(row.bbox) or not shape):
        x, y, width, height = row.bbox
        degrees = 0 if shape else float(str(row.attribute("rotation") or 0))  # CVAT's
        return turned_box((x, y, x + width, y + height), degrees)
    if shape:
        return enclose(np.concatenate(shape)) if isinstance(shape, list) else rle_box(shape)
    if joints[:, 2].any():
        return enclose(joints[joints[:, 2] > 0, :2])
    raise ValueError("it has no bbox, and no polygon, mask or keypoints to enclose")


def _skeleton(path: Path, categories: list[_Category], audit: Audit) -> Skeleton | None:
    jointed = [row for row in categories if row.keypoints]
    if not jointed:
        return None
    first, *others = jointed
    for other in others:
        audit.notes.append(
            f"{path}: the joints of {other.name} are skipped: a model has one skeleton"
        )
    limbs = first.skeleton or []
    base = 0 if any(0 in limb for limb in limbs) else 1
    with audit.at(f"{path}: category {first.name}"):
        return skeleton_of(
            first.id, first.keypoints or [], [(a - base, b - base) for a, b in limbs]
        )
    return None


def _segmentation(
    row: _Annotation, sample: Sample, place: str, audit: Audit
) -> Segmentation | None:
    if isinstance(rle := row.segmentation, _Rle):
        if rle.size != (sample.height, sample.width):
            raise ValueError(f"the mask's size is {rle.size}, not the image's height and width")
        if isinstance(rle.counts, list) and sum(rle.counts) != sample.height * sample.width:
            raise ValueError("the mask's runs do not add up to its size")
        return rle.model_dump(mode="json")
    if any(len(polygon) % 2 for polygon in rle or []):
        raise ValueError("a polygon has an odd number of coordinates")
    polygons = [polygon for polygon in rle or [] if len(polygon) >= 6]
    if len(polygons) < len(rle or []):
        audit.notes.append(f"{place}: skipped a polygon with fewer than 3 points")
    return polygons or None


def _keypoints(row: _Annotation, skeleton: Skeleton | None) -> list[float] | None:
    if not row.keypoints:
        return None
    if skeleton is None:
        if any(row.keypoints):
            raise ValueError("it has keypoints, but its category does not name them")
        return None
    if row.category_id != skeleton.category_id:
        return None
    if len(row.keypoints) != 3 * len(skeleton.joints):
        raise ValueError(
            f"expected {3 * len(skeleton.joints)} keypoint numbers, not {len(row.keypoints)}"
        )
    return row.keypoints
