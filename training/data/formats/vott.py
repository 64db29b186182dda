"""VoTT's JSON export: one file, with the images beside it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from houghnet.models.errors import DataError
from houghnet.models.spec.record import describe
from houghnet.training.data.audit import Audit, ClassName
from houghnet.training.data.formats.records import Record, Shape
from houghnet.training.data.layout import locate_all, read_json
from houghnet.training.data.shapes import enclose


class _Point(BaseModel):
    x: float
    y: float


class _Region(BaseModel):
    type: Literal["RECTANGLE", "SQUARE", "POLYGON", "POLYLINE", "POINT"]
    tags: list[ClassName]
    points: list[_Point] = Field(min_length=1)


class _Size(BaseModel):
    width: float = 0
    height: float = 0


class _Asset(BaseModel):
    name: str
    size: _Size | None = None


class _Entry(BaseModel):
    asset: _Asset
    regions: list[_Region]


class _File(BaseModel):
    assets: dict[str, _Entry]


def read_vott(file: Path, audit: Audit) -> list[Record]:
    """A region with two tags is two objects, as in VoTT's other exports."""
    try:
        assets = _File.model_validate(read_json(file)).assets
    except ValidationError as error:
        raise DataError(f"{file} is not a VoTT export: {describe(error)}") from None
    entries, records = sorted(assets.values(), key=lambda entry: entry.asset.name), []
    for entry, path in zip(entries, locate_all([e.asset.name for e in entries], file), strict=True):
        where, size = f"{file}: {entry.asset.name}", entry.asset.size or _Size()
        records.append(record := Record(where, path, (size.width, size.height), None))
        for number, region in enumerate(entry.regions):
            place, points = f"{where}: regions[{number}]", [(p.x, p.y) for p in region.points]
            if region.type == "POLYGON" and region.tags:
                record.shapes += [Shape.polygon(place, tag, points) for tag in region.tags]
            elif region.type in ("RECTANGLE", "SQUARE") and region.tags:
                record.shapes += [Shape(place, tag, enclose(points)) for tag in region.tags]
            else:
                audit.notes.append(f"{place}: skipped a {region.type} with no tag or no area")
    return records
