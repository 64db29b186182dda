"""Label Studio's JSON: a list of tasks, with coordinates in percent of the image."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat

from houghnet.inference.preprocess.images import SUFFIXES
from houghnet.training.data.audit import Audit, ClassName
from houghnet.training.data.formats.records import Record, Shape
from houghnet.training.data.layout import locate_all, read_json
from houghnet.training.data.shapes import ellipse, encode_patch, turned_box

LABELS = AliasChoices("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "labels")


class _Value(BaseModel):
    labels: list[ClassName] = Field([], validation_alias=LABELS)
    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    radius_x: FiniteFloat = Field(0, alias="radiusX")
    radius_y: float = Field(math.nan, alias="radiusY")
    rotation: FiniteFloat = 0
    points: list[tuple[FiniteFloat, FiniteFloat]] = []
    rle: list[int] = []


class _Region(BaseModel):
    type: str = ""
    original_width: int = 0
    original_height: int = 0
    value: _Value = Field(default_factory=_Value.model_construct)


class _Annotation(BaseModel):
    result: list[_Region] = []
    was_cancelled: bool = False


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


def read_label_studio(file: Path, audit: Audit) -> list[Record]:
    """Of a task's annotations, the last one counts. Predictions do not."""
    tasks: list[tuple[str, str, list[_Region]]] = []
    for number, raw in enumerate(read_json(file)):
        with audit.at(place := f"{file}: [{number}]"):
            task = _Task.model_validate(raw)
            texts = (str(value).partition("?X-")[0] for value in task.data.values())  # signed URLs
            if not (names := [text for text in texts if Path(text).suffix.lower() in SUFFIXES]):
                raise ValueError("its data names no image")
            if done := [each for each in task.annotations if not each.was_cancelled]:
                tasks.append((place, names[0], done[-1].result))
            else:
                audit.notes.append(f"{place}: skipped, as {names[0]} has not been labelled")

    records = []
    paths = locate_all([name for _, name, _ in tasks], file)
    for (where, _, regions), path in zip(tasks, paths, strict=True):
        size = max(((r.original_width, r.original_height) for r in regions), default=(0, 0))
        records.append(record := Record(where, path, size, None))
        for number, region in enumerate(regions):
            with audit.at(place := f"{where}: result[{number}]"):
                if region.value.labels and (shape := _shape(region.value, place, size)):
                    record.shapes.append(shape)
                elif region.type.endswith("labels"):  # a bare "rectangle" has a labelled twin
                    audit.notes.append(f"{place}: skipped {region.type} with no class or no area")
    return records


def _shape(value: _Value, place: str, size: tuple[int, int]) -> Shape | None:
    label, scale = value.labels[0], np.divide(size, 100)
    anchor = scale * (value.x, value.y)
    if value.points:
        return Shape.polygon(place, label, scale * value.points)
    if value.rle:
        return Shape.mask(place, label, encode_patch(_brush(value.rle, size), 0, 0, size))
    if value.radius_x:
        radii = scale * (value.radius_x, value.radius_y)
        return Shape.polygon(place, label, ellipse(anchor, radii, value.rotation))
    if value.model_fields_set & {"width", "height"}:  # it turns about its first corner
        box = [*anchor.tolist(), *(anchor + scale * (value.width, value.height)).tolist()]
        return Shape(place, label, turned_box(box, value.rotation, anchor))
    return None


def _brush(data: list[int], size: tuple[int, int]) -> NDArray[np.bool_]:
    """A bit stream of RGBA values: a header, then runs that repeat one value or list several."""
    bits, position = "".join(f"{byte:08b}" for byte in bytes(data)), 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("the brush mask ends early")
        return int(bits[position - count : position], 2)

    if (total := take(32)) != 4 * size[0] * size[1]:
        raise ValueError("the brush mask's size is not the image's")
    word, length_bits = take(5) + 1, [take(4) + 1 for _ in range(4)]
    values, filled = np.zeros(total, np.uint8), 0
    while filled < total:
        repeats = take(1)
        run = values[filled : filled + 1 + take(length_bits[take(2)])]
        run[:] = take(word) if repeats else [take(word) for _ in run]
        filled += len(run)
    return values.reshape(size[1], size[0], 4)[..., 3] > 127
