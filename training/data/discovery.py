"""Which format a file or a folder is in, and which of its files hold the labels."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from houghnet.inference.preprocess import images
from houghnet.models.errors import DataError
from houghnet.training.data.formats.kitti import kitti_root
from houghnet.training.data.formats.mot import sequences
from houghnet.training.data.formats.yolo import NAME_FILES
from houghnet.training.data.layout import LABEL_FOLDERS, is_clutter, split_of

Format = Literal[
    "yolo", "coco", "kitti", "mot", "voc", "cvat", "labelme", "label_studio", "vott", "darknet"
]
WHOLE_SET: tuple[Format, ...] = ("yolo", "coco", "cvat", "label_studio", "vott")
"""The formats in which one file describes many images."""
PRECEDENCE: tuple[Format, ...] = (
    "voc",
    "cvat",
    "labelme",
    "coco",
    "label_studio",
    "vott",
    "yolo",
    "darknet",
)
"""In a folder with several formats, after a YAML at its top and a COCO file for training."""
SUFFIXES = {".json", ".xml", ".yaml", ".yml", ".txt", ".names", ".labels", ".data"}
READABLE = (
    "COCO, YOLO, VOC, KITTI, MOT or VID form, or in CVAT's XML or the JSON of labelme,"
    " Label Studio or VoTT"
)
HEAD = 4096


@dataclass(frozen=True)
class Labels:
    format: Format
    root: Path
    files: list[Path]


def find_labels(path: Path) -> Labels:
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if path.is_dir():
        labels = _in_folder(_unwrapped(path))
        return labels if labels.format in WHOLE_SET else _with_images(labels)
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        advice = "unpack it first" if suffix == ".zip" else f"labels must be in {READABLE}"
        raise DataError(f"{path} cannot be read as labels: {advice}")
    kind = "yolo" if suffix in (".yaml", ".yml") else format_of(path)
    if not kind and suffix == ".json" and path.name != "notes.json":
        kind = "coco"  # whose reader says what it lacks
    if kind in WHOLE_SET:
        return Labels(kind, path.parent, [path])
    return find_labels(path.parent)  # one of a set's many files stands for the set


def _with_images(labels: Labels) -> Labels:
    """A folder of label files alone, such as VOC's `Annotations`, stands for the one above."""
    root = labels.root.absolute()
    is_bare = root.name.casefold() in LABEL_FOLDERS and not images.find_files(root)
    return _in_folder(root.parent) if is_bare else labels


def format_of(file: Path) -> Format | None:
    """By the keys and tags that it holds. Parsing every file would take much longer."""
    if file.name.casefold() in NAME_FILES:
        return "darknet"
    if not file.is_file() or (suffix := file.suffix.lower()) == ".txt":
        return None
    head = _bytes(file, HEAD)
    if suffix == ".xml":
        return "cvat" if b"<annotations" in head else "voc" if b"<annotation" in head else None
    if suffix in (".yaml", ".yml"):
        return "yolo" if re.search(rb"(?m)^\W*(names|nc)\W*:", _bytes(file)) else None
    if suffix != ".json":
        return None
    if re.search(rb'"(shapes|imagePath|imageData)"\s*:', head):
        return "labelme"
    text = _bytes(file)
    if re.match(rb"[^{]*\[", head):
        return "label_studio" if b'"result"' in text and b'"data"' in text else None
    if all(key in text for key in (b'"images"', b'"annotations"', b'"categories"')):
        return "coco"
    return "vott" if b'"assets"' in text and b'"regions"' in text else None


def _bytes(file: Path, count: int = -1) -> bytes:
    with file.open("rb") as stream:
        return stream.read(count).replace(b"\0", b"")  # so that UTF-16 matches too


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves a folder around the export."""
    entries = [entry for entry in folder.iterdir() if not is_clutter(entry.name)]
    inner = entries[0] if len(entries) == 1 else folder
    return _unwrapped(inner) if inner != folder and inner.is_dir() else folder


def _in_folder(root: Path) -> Labels:
    usual: dict[str, Format] = {"data.yaml": "yolo", "dataset.yaml": "yolo", "train.json": "coco"}
    for name, kind in usual.items():
        if (file := root / name).is_file():
            return Labels(format_of(file) or kind, root, [file])
    if found := kitti_root(root):
        return Labels("kitti", found, [])
    if sequences(root):
        return Labels("mot", root, [])

    files: dict[Format | None, list[Path]] = defaultdict(list)
    for file in images.find_files(root, SUFFIXES):
        files[format_of(file)].append(file)

    order: list[Format] = list(PRECEDENCE)
    if any(split_of(file.relative_to(root)) == "train" for file in files["coco"]):
        order.insert(0, "coco")
    if any(file.parent == root for file in files["yolo"]):
        order.insert(0, "yolo")
    for kind in order:
        if files[kind]:
            return Labels(kind, root, sorted(files[kind] + _damaged(files[None], files[kind])))
    unknown = [file.relative_to(root) for file in files[None] if file.suffix.lower() != ".txt"]
    hint = f". {unknown[0]} is damaged or in another format" if unknown else ""
    if not unknown and any(file.parent.name.casefold() == "labels" for file in files[None]):
        hint = ". YOLO's label files need a data.yaml or a classes.txt that names the classes"
    raise DataError(f"{root} holds no labelled images in {READABLE}{hint}")


def _damaged(unknown: list[Path], labels: list[Path]) -> list[Path]:
    """The files of no format that stand where label files would. Reading them names the fault."""
    names, places = {file.name for file in labels}, {(f.parent, f.suffix) for f in labels}

    def is_label_file(file: Path) -> bool:
        has_image = (file.with_suffix(suffix).exists() for suffix in images.SUFFIXES)
        return file.suffix == ".xml" or file.name.startswith("instances_") or any(has_image)

    return [
        file
        for file in unknown
        if file.suffix != ".txt"
        and (file.name in names or ((file.parent, file.suffix) in places and is_label_file(file)))
    ]


def only(files: list[Path], root: Path) -> Path:
    """The file nearest to `root`, if there is no doubt."""
    depth = min(len(file.parts) for file in files)
    first, *others = [file for file in files if len(file.parts) == depth]
    if others:
        names = ", ".join(str(file.relative_to(root)) for file in [first, *others][:6])
        raise DataError(f"{root} holds several label files that could be meant. Name one: {names}")
    return first
