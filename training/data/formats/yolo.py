"""YOLO's layouts: Ultralytics' `data.yaml`, or Darknet's list of class names beside the images."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, Field, ValidationError

from houghnet.inference.preprocess.images import find_files
from houghnet.models.errors import DataError
from houghnet.models.spec.card import Skeleton
from houghnet.models.spec.record import describe
from houghnet.training.data.audit import Audit, ClassName, skeleton_of
from houghnet.training.data.dataset import Dataset
from houghnet.training.data.formats.yolo_rows import Schema, read_rows
from houghnet.training.data.layout import (
    IMAGE_FOLDERS,
    Split,
    locate,
    partition,
    read_lines,
    read_text,
    split_of,
    subfolders,
    tails,
)

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
UNSET: tuple[object, ...] = ("", "null", "~", "None", [])


class _Settings(BaseModel, coerce_numbers_to_str=True):
    path: str = ""
    train: list[str] = []
    val: list[str] = []
    names: list[ClassName] | dict[int, ClassName] = []
    nc: int = Field(0, ge=0, le=100_000)
    kpt_shape: tuple[int, Literal["2", "3"]] | None = None
    kpt_names: dict[int | str, list[str]] = {}
    flip_idx: list[int] | None = None
    roboflow: Any = None


def read_yolo(path: Path, split: Literal["train", "val"], audit: Audit) -> Dataset | None:
    try:
        settings = _Settings.model_validate(_load(path))
        schema = _schema(settings, path)
    except ValidationError as error:
        raise DataError(f"{path}: {describe(error)}") from None
    if split == "train" and schema.skeleton and len(schema.names) > 1:
        name = schema.names[schema.skeleton.category_id]
        audit.notes.append(f"{path}: only {name} learns joints: a model has one skeleton")

    sources = []
    for entry in getattr(settings, split):
        if source := _source(entry, settings, path):
            sources.append(source)
        elif split == "val" and settings.roboflow:  # it lists the splits that are empty too
            audit.notes.append(f"{path}: {entry} does not exist, so there is no validation split")
        else:
            raise DataError(f"{path}: {path.parent / settings.path / entry} does not exist")
    if not sources:
        return None
    roots = path.parent / settings.path, path.parent
    images = [image for source in sources for image in _images(source, roots)]
    listed = any(source.is_file() for source in sources)
    return read_rows(list(dict.fromkeys(images)), schema, audit, listed=listed)


def read_darknet(names_file: Path, root: Path, audit: Audit) -> tuple[Dataset, Dataset | None]:
    """Lists such as `valid.txt` give the splits, or else the folders' names do."""
    if not (names := read_lines(names_file)):
        raise DataError(f"{names_file} names no class")
    schema = Schema(dict(enumerate(names)))
    folders = subfolders(root)
    stores = [f for f in folders if f.name.casefold() in IMAGE_FOLDERS or split_of(f.name)]
    stores += [f for f in folders if f.name.startswith("obj_") and f not in stores]
    images = [image for store in stores or [root] for image in find_files(store)]
    splits: dict[Path, Split | None] = {i: split_of(i.parent.relative_to(root)) for i in images}
    for file in sorted(root.glob("*.txt")):
        if (split := split_of(file.stem)) and not any(i.stem == file.stem for i in images):
            splits |= dict.fromkeys(set(_images(file, (root, *stores))) & splits.keys(), split)
    train, val = (
        read_rows(split, schema, audit, listed=len(split) < len(images))
        for split in partition(splits.items(), "images", root, audit)
    )
    return train, val


def _load(path: Path) -> dict[str, Any]:
    """The file's settings, with every split's entries gathered under `train` and `val`."""
    try:
        # The base loader keeps class names such as "no" and "007" as they are written.
        raw = yaml.load(read_text(path).replace("\xa0", " ").expandtabs(2), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DataError(f"{path} is not YAML: {error}") from None
    if not isinstance(raw, dict):
        raise DataError(f"{path} has no `train:` entry")
    settings: dict[str, Any] = {"train": [], "val": []}
    for key, value in raw.items():
        if value in UNSET:
            continue
        is_subset = value == f"{key}.txt" and key != "names"  # CVAT's may have any name
        split = split_of(key) if is_subset or key.isalpha() else None
        if split or is_subset:
            entries = value if isinstance(value, list) else [value]
            settings.setdefault(split or "train", []).extend(entries)
        else:
            settings[key.casefold()] = value
    if isinstance(names := settings.get("names"), str) and (file := locate(names, path.parent)):
        settings["names"] = read_lines(file)
    return settings


def _schema(settings: _Settings, path: Path) -> Schema:
    if not (names := settings.names or [str(number) for number in range(settings.nc)]):
        raise DataError(f"{path} has neither `names:` nor `nc:`")
    names = names if isinstance(names, dict) else dict(enumerate(names))
    if settings.kpt_shape is None:
        return Schema(names)
    (count, depth), first = settings.kpt_shape, min(names)
    named = settings.kpt_names.get(str(first)) or settings.kpt_names.get(names[first])
    skeleton = skeleton_of(first, named or [str(number) for number in range(count)])
    mirror = {"mirror": settings.flip_idx or skeleton.mirror}
    return Schema(names, Skeleton.model_validate(skeleton.model_dump() | mirror), int(depth))


def _source(entry: str, settings: _Settings, path: Path) -> Path | None:
    """The folder or list that an entry means. Its first folders are often another machine's."""
    entry, root = (text.replace("\\", "/").rstrip("/") for text in (entry, settings.path))
    places = [path.parent / root / entry]
    # Roboflow writes "../train" for a folder beside the file, whatever lies above.
    beside = [(path.parent / each.removeprefix("../")).exists() for each in settings.train]
    if entry.startswith("../") and not root and beside:
        exported = settings.roboflow and (path.parent / "train").is_dir()
        if exported or (settings.train[0].startswith("../") and all(beside)):
            places = []
    # A shorter path must still name the same split: "valid/images" is not "images".
    split = split_of(Path(*Path(entry).parts[::-1]))
    for spelling in (entry, f"{root}/{entry}"):
        shorter = [tail for tail in tails(spelling) if not tail.startswith(("../", "/"))]
        places += [path.parent / tail for tail in shorter if not split or split_of(tail)]
    return next(filter(Path.exists, places), None)


def _images(source: Path, roots: tuple[Path, ...]) -> list[Path]:
    if source.is_dir():
        return find_files(source)
    return [
        next(
            filter(None, (locate(line, root) for root in (source.parent, *roots))),
            source.parent / line.replace("\\", "/"),
        )
        for line in read_lines(source)
    ]
