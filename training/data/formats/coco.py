"""COCO JSON: boxes, polygons, RLE, crowds and keypoints, any of them only partly labelled."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from houghnet.models.errors import DataError
from houghnet.models.spec.card import Category, Skeleton
from houghnet.models.spec.record import describe
from houghnet.training.data.audit import Audit, open_sample, skeleton_of
from houghnet.training.data.dataset import Dataset, Sample, Segmentation


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: int
    name: str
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
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | None = False
    segmentation: list[list[FiniteFloat]] | _Rle | None = None
    keypoints: list[float] | None = None


class _File(BaseModel):
    categories: list[_Category] = Field(min_length=1)
    images: list[Any]
    annotations: list[Any]


def read_coco(path: Path, audit: Audit) -> Dataset:
    try:
        file = _File.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise DataError(f"{path} is not a COCO file: {describe(error)}") from None
    except ValueError as error:
        raise DataError(f"{path} is not JSON: {error}") from None
    categories = {row.id: Category(id=row.id, name=row.name) for row in file.categories}
    if len(categories) < len(file.categories):
        raise DataError(f"{path}: two categories have the same id")
    skeleton = _skeleton(path, file.categories, audit)
    samples = _samples(path, file.images, audit)

    for number, raw in enumerate(file.annotations):
        with audit.at(place := f"{path}: annotations[{number}]"):
            row = _Annotation.model_validate(raw)
            if str(row.image_id) not in samples:
                raise ValueError(f"there is no image with the id {row.image_id}")
            if row.category_id not in categories:
                raise ValueError(f"there is no category with the id {row.category_id}")
            if sample := samples[str(row.image_id)]:
                x, y, width, height = row.bbox
                audit.add(
                    place,
                    sample,
                    row.category_id,
                    (x, y, x + width, y + height),
                    area=row.area or None,
                    crowd=bool(row.iscrowd),
                    segmentation=_segmentation(row, sample, place, audit),
                    keypoints=_keypoints(row, skeleton),
                )
    return Dataset(tuple(categories.values()), list(filter(None, samples.values())), skeleton)


def _samples(path: Path, images: list[Any], audit: Audit) -> dict[str, Sample | None]:
    """By id. An image that is in error maps to None, so that its objects are not errors too."""
    rows = []
    for number, raw in enumerate(images):
        with audit.at(f"{path}: images[{number}]"):
            row = _Image.model_validate(raw)
            row.file_name = row.file_name.replace("\\", "/")
            rows.append((number, row))
    folder = _image_folder(path, [row.file_name for _, row in rows[:20]])
    numbered = all(isinstance(row.id, int) for _, row in rows)
    samples: dict[str, Sample | None] = {}
    for number, row in rows:
        with audit.at(f"{path}: images[{number}]"):
            if str(row.id) in samples:
                raise ValueError(f"the id {row.id} is used twice")
            samples[str(row.id)] = None
            stated, own_id = (row.width or 0, row.height or 0), int(row.id) if numbered else number
            samples[str(row.id)] = open_sample(own_id, folder / row.file_name, stated)
    return samples


def _image_folder(path: Path, names: list[str]) -> Path:
    """The format does not say, so try where the common tools put them."""
    words = path.stem.split("_")
    splits = dict.fromkeys([path.stem, words[-1], words[0], "", "data"])
    roots = (path.parent, path.parent / "images", path.parent / "..", path.parent / ".." / "images")
    folders = [root / split for root in roots for split in splits]
    for folder in folders:
        if not names or any((folder / name).is_file() for name in names):
            return folder
    raise DataError(
        f"{path}: cannot find its images, such as {names[0]}. Put them beside it, in {folders[0]},"
        f" or in {path.parent / 'images'}"
    )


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
