"""Pascal VOC, and ImageNet VID, which has the same XML with a folder for each clip."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from houghnet.inference.preprocess.images import find_files
from houghnet.training.data.audit import Audit, class_name
from houghnet.training.data.formats.records import Record, Shape, note_unlabelled, parse_xml
from houghnet.training.data.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    Split,
    read_lines,
    split_of,
    tails,
)
from houghnet.training.data.shapes import turned_box

SIDES = ("xmin", "ymin", "xmax", "ymax")
ONE_BASED = (1, 1, 0, 0)
"""What VOC adds to a box: it counts pixels from 1, and includes the last."""


def read_voc(files: list[Path], root: Path, audit: Audit) -> list[Record]:
    images: dict[Path, Path] = {}
    for image in find_files(root):
        key = _key(image.relative_to(root))
        images[key] = images[key.with_suffix("")] = image
    listed = _listed_splits(root)

    records, unknown_origin = [], []
    for file in files:
        key = _key(file.relative_to(root)).with_suffix("")
        with audit.at(file):
            if (tree := parse_xml(file)).tag != "annotation":
                continue
            *_, name = "?", *tails((tree.findtext("filename") or "").strip())
            named = key.with_name(name)
            # A renamed pair keeps its old <filename>, so the file's name counts for more.
            keys = [named] * (named.stem == key.name) + [key, named]
            if not (found := [images[each] for each in keys if each in images]):
                raise ValueError(f"cannot find its image, {key.name if name == '?' else name}")
            split = listed.get(key) or listed.get(named) or split_of(key.parent)
            width, height = (_number(tree, f"size/{side}", "0") for side in ("width", "height"))
            clip = str(key.parent) if key.parts[0] == "VID" else None
            records.append(record := Record(str(file), found[0], (width, height), split, [], clip))
            for number, element in enumerate(tree.iterfind("object"), 1):
                with audit.at(place := f"{file}: object {number}"):
                    record.shapes.append(_shape(element, place))
            if (offset := _tool_offset(tree)) is None:
                unknown_origin.append(record)
            else:
                _subtract(record, offset)

    if any(min(shape.box[:2]) < 1 for record in unknown_origin for shape in record.shapes):
        audit.notes.append(f"{root}: a box starts below 1, so pixels are counted from 0")
    else:
        for record in unknown_origin:
            _subtract(record, ONE_BASED)
    note_unlabelled(records, audit)
    return records


def _key(path: Path) -> Path:
    """What an image's path and its label file's have in common."""
    stores = (*IMAGE_FOLDERS, *LABEL_FOLDERS)
    return Path(*(part for part in path.parts[:-1] if part.casefold() not in stores), path.name)


def _listed_splits(root: Path) -> dict[Path, Split]:
    """By key, from `val.txt` and the like, or else from each class's `bolt_val.txt`."""
    listed: dict[Path, Split] = {}
    for depth in ("", "*/", "*/*/"):
        for folder in root.glob(f"{depth}ImageSets/Main"):
            prefix = folder.parents[1].relative_to(root)
            files = find_files(folder, {".txt"})
            splits = {f: split_of(f.stem.rpartition("_")[2]) or split_of(f.stem) for f in files}
            for split in ("test", "val"):
                named = [file for file in files if splits[file] == split]
                for file in [file for file in named if "_" not in file.stem] or named:
                    for line in read_lines(file):
                        name = re.sub(r"\s+(-1|0|1)$", "", line).strip('"').replace("\\", "/")
                        listed |= {_key(prefix / each): split for each in (line, name)}
    return listed


def _shape(element: Element, place: str) -> Shape:
    label = class_name(element.findtext("name") or "")
    box = [_number(element, f"bndbox/{side}") for side in SIDES]
    degrees = _number(element, "attributes/attribute[name='rotation']/value", "0")  # CVAT's
    outline = [float(each.text or "") for each in element.iterfind("polygon/*") if not len(each)]
    polygons = [outline] if len(outline) >= 6 and len(outline) % 2 == 0 else None  # Roboflow's
    difficult = (element.findtext("difficult") or "").strip().casefold() in ("1", "true")
    return Shape(place, label, turned_box(box, degrees), polygons, crowd=difficult)


def _tool_offset(tree: Element) -> tuple[int, int, int, int] | None:
    """What the tool that wrote a file adds to its boxes, if it is one that we know."""
    if tree.findtext("source/database") == "roboflow.com":
        return 1, 1, 1, 1
    is_vott = "PascalVOC-export" in (tree.findtext("path") or "")
    is_cvat = tree.find("object/attributes/attribute") is not None
    is_label_studio = tree.findtext("owner/name") == "Label Studio"
    return (0, 0, 0, 0) if is_vott or is_cvat or is_label_studio else None


def _subtract(record: Record, offset: tuple[int, int, int, int]) -> None:
    record.shapes = [
        replace(shape, box=tuple(np.subtract(shape.box, offset).tolist()))
        for shape in record.shapes
    ]


def _number(element: Element, path: str, default: str = "") -> float:
    if not (text := (element.findtext(path) or "").strip() or default):
        raise ValueError(f"<{path}> is missing")
    return float(text.replace(",", "."))
