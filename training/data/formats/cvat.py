"""CVAT for images: one `annotations.xml` with boxes, polygons, ellipses and brush masks."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from houghnet.models.errors import DataError
from houghnet.training.data.audit import Audit, class_name
from houghnet.training.data.formats.records import Record, Shape, parse_xml
from houghnet.training.data.layout import locate_all, split_of
from houghnet.training.data.shapes import ellipse, encode_patch, turned_box


def read_cvat(file: Path, audit: Audit) -> list[Record]:
    try:
        tree = parse_xml(file)
    except ValueError as error:
        raise DataError(f"{file}: {error}") from None
    if tree.find("track") is not None:
        raise DataError(f"{file} has video tracks: export it as CVAT for images, or as COCO")
    subsets: dict[str, list[Element]] = {}
    for image in tree.iterfind("image"):
        subsets.setdefault(image.get("subset", ""), []).append(image)

    records = []
    for subset, images in subsets.items():
        paths = locate_all([image.get("name", "") for image in images], file, subset)
        for image, path in zip(images, paths, strict=True):
            with audit.at(where := f"{file}: {image.get('name')}"):
                width, height = map(int, _numbers(image, "width", "height"))
                records.append(record := Record(where, path, (width, height), split_of(subset)))
                for number, element in enumerate(image, 1):
                    with audit.at(place := f"{where}: shape {number}"):
                        if shape := _shape(element, place, (width, height)):
                            record.shapes.append(shape)
                        elif element.tag != "tag":
                            hint = ": export poses as COCO Keypoints" * (element.tag == "skeleton")
                            audit.notes.append(f"{place}: skipped <{element.tag}>{hint}")
    return records


def _shape(element: Element, place: str, size: tuple[int, int]) -> Shape | None:
    label = class_name(element.get("label", ""))
    group, degrees = int(element.get("group_id", 0)) or None, float(element.get("rotation", 0))
    match element.tag:
        case "box":
            box = turned_box(_numbers(element, "xtl", "ytl", "xbr", "ybr"), degrees)
            return Shape(place, label, box, group=group)
        case "polygon":
            points = element.get("points", "").replace(";", ",").split(",")
            return Shape.polygon(place, label, points, group)
        case "ellipse":
            outline = ellipse(_numbers(element, "cx", "cy"), _numbers(element, "rx", "ry"), degrees)
            return Shape.polygon(place, label, outline, group)
        case "mask":  # runs of 0 and 1 in turn, row by row inside its box
            left, top, width, height = map(int, _numbers(element, "left", "top", "width", "height"))
            runs = [int(run) for run in element.get("rle", "").split(",")]
            if sum(runs) != width * height:
                raise ValueError("the mask's runs do not add up to its size")
            patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
            return Shape.mask(place, label, encode_patch(patch, left, top, size), group)
    return None


def _numbers(element: Element, *names: str) -> list[float]:
    if missing := [name for name in names if name not in element.attrib]:
        raise ValueError(f"{missing[0]} is missing")
    return [float(element.attrib[name]) for name in names]
