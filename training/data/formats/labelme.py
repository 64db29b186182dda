"""labelme: a JSON file for each image."""

import os
from pathlib import Path

import numpy as np
from pydantic import Base64Bytes, BaseModel, Field, FiniteFloat

from houghnet.inference.preprocess.images import decode, find_files
from houghnet.training.data.audit import Audit, ClassName
from houghnet.training.data.formats.records import Record, Shape, note_unlabelled
from houghnet.training.data.layout import locate, read_json, split_of
from houghnet.training.data.shapes import ellipse, enclose, encode_patch

NOT_CLASSES = ("__ignore__", "_background_")


class _Shape(BaseModel, coerce_numbers_to_str=True):
    label: ClassName
    points: list[tuple[FiniteFloat, FiniteFloat]] = Field(min_length=1)
    shape_type: str | None = None
    group_id: int | None = None
    mask: Base64Bytes | None = None


class _File(BaseModel):
    shapes: list[_Shape]
    image: str = Field(alias="imagePath")
    width: int | None = Field(None, alias="imageWidth")
    height: int | None = Field(None, alias="imageHeight")


def read_labelme(files: list[Path], root: Path, audit: Audit) -> list[Record]:
    images = {image.with_suffix(""): image for image in find_files(root)}
    records = []
    for file in files:
        with audit.at(file):
            labels = _File.model_validate(read_json(file))
            named = locate(labels.image, file.parent)
            # A renamed pair keeps its old imagePath, so the file's name counts for more.
            paired = None if named and named.stem == file.stem else images.get(file.with_suffix(""))
            if not (image := paired or named or locate(labels.image, file.parent / "../images")):
                raise ValueError(f"cannot find its image, {labels.image}")
            size = labels.width or 0, labels.height or 0
            split = split_of(file.parent.relative_to(root))
            records.append(record := Record(str(file), Path(os.path.normpath(image)), size, split))
            for number, row in enumerate(labels.shapes):
                with audit.at(place := f"{file}: shapes[{number}]"):
                    if row.label not in NOT_CLASSES and (shape := _shape(row, place, size)):
                        record.shapes.append(shape)
                    else:
                        audit.notes.append(f"{place}: skipped the {row.shape_type} {row.label}")
    note_unlabelled(records, audit)
    return records


def _shape(row: _Shape, place: str, size: tuple[int, int]) -> Shape | None:
    first = row.points[0]
    match (row.shape_type or "polygon").strip().casefold():
        case "rectangle" | "oriented_rectangle" | "rotation":
            return Shape(place, row.label, enclose(row.points), group=row.group_id)
        case "polygon":
            return Shape.polygon(place, row.label, row.points, row.group_id)
        case "circle":  # its centre, and a point on it
            radius = np.hypot(*np.subtract(row.points[-1], first))
            return Shape.polygon(place, row.label, ellipse(first, radius), row.group_id)
        case "mask":  # a PNG that starts at the first point
            patch = decode(row.mask or b"").pixels[..., 0]
            rle = encode_patch(patch, int(first[0]), int(first[1]), size)
            return Shape.mask(place, row.label, rle, row.group_id)
        case "point" | "points" | "line" | "linestrip":
            return None
    raise ValueError(f"the shape_type {row.shape_type!r} is unknown")
