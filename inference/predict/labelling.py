"""`houghnet label`: a model-labelled data set, to correct in a labelling tool and then train on."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import yaml
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from houghnet.inference.detector import Detector
from houghnet.inference.options import Options
from houghnet.inference.postprocess import yolo
from houghnet.inference.postprocess.coco import coco_box
from houghnet.inference.postprocess.drawing import encode
from houghnet.inference.predict.sources import Source
from houghnet.inference.preprocess.images import read
from houghnet.inference.replies import Detection, ImageSize
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.models.errors import InputError, OutputError
from houghnet.models.files import write_atomically
from houghnet.models.spec.card import Category, Skeleton

Layout = Literal["coco", "yolo"]
IMAGES = {"coco": "images/default", "yolo": "images/train"}
"""Where CVAT expects them."""
LOSSLESS = (".png", ".tif", ".tiff", ".bmp", ".gif")


@dataclass(frozen=True)
class LabelledImage:
    file: Path
    size: ImageSize
    detections: list[Detection]


@dataclass(frozen=True)
class LabelledSet:
    images: list[LabelledImage]
    categories: list[Category]
    skeleton: Skeleton | None
    description: str


def check_labelling(out: Path, layout: Layout, options: Options) -> None:
    if out.is_file() or any(out.glob("[!.]*")):  # it may hold the user's corrections
        raise OutputError(f"{out} is not empty: choose a new folder")
    if "boxes3d" in options.tasks:
        raise InputError("neither COCO nor YOLO holds boxes3d")
    if layout == "yolo":
        yolo.check_tasks(options.tasks)


def label_photos(
    detector: Detector,
    options: Options,
    sources: Sequence[Source],
    out: Path,
    layout: Layout,
    advance: Callable[[], None] = lambda: None,
) -> tuple[LabelledSet, dict[Source, str]]:
    """Write the set to `out`. Returns it, and why each photo that it lacks could not be read."""
    check_labelling(out, layout, options)
    options.check(detector.card)
    stems = _flat_stems(sources)

    def label(source: Source) -> LabelledImage | InputError:
        try:
            result = detector.detect(source.path, (), options, Trace())
            file = _copy_upright(source.path, out / IMAGES[layout], stems[source])
        except InputError as error:
            return error
        return LabelledImage(file, result.image, result.detections)

    images, failures = [], {}
    outcomes = threaded_map(label, sources, 2 * detector.runtime.capacity)
    for source, outcome in zip(sources, outcomes, strict=True):
        if isinstance(outcome, InputError):
            failures[source] = str(outcome)
        else:
            images.append(outcome)
        advance()

    card = detector.card
    categories = [c for c in card.categories if not options.classes or c.name in options.classes]
    skeleton = card.skeleton if "keypoints" in options.tasks else None
    if skeleton and skeleton.category_id not in {category.id for category in categories}:
        skeleton = None
    description = f"Model-labelled by {card.name}, version {detector.name.version}"
    labelled = LabelledSet(images, categories, skeleton, description)
    if images:
        (_write_coco if layout == "coco" else _write_yolo)(labelled, out)
    return labelled, failures


def _flat_stems(sources: Sequence[Source]) -> dict[Source, str]:
    """Labelling tools keep a set's images in one folder, and match their labels by stem."""
    stems, taken = {}, set()
    for source in sources:
        flat = "_".join(PurePosixPath(source.name).with_suffix("").parts)
        stem = os.fsencode(flat)[-200:].decode(errors="ignore").lstrip(".") or "image"
        free, number = stem, 1
        while free.casefold() in taken:
            free = f"{stem}-{(number := number + 1)}"
        stems[source] = free
        taken.add(free.casefold())
    return stems


def _copy_upright(path: Path, folder: Path, stem: str) -> Path:
    """Tools disagree on EXIF rotation, and read few formats. A plain JPEG or PNG is copied."""
    kind, data = "PNG" if path.suffix.lower() in LOSSLESS else "JPEG", None
    with suppress(OSError, ValueError), Image.open(path, formats=[kind]) as image:
        if image.mode in ("RGB", "L") and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            data = path.read_bytes()
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / (stem + (".png" if kind == "PNG" else ".jpg"))
    file.write_bytes(data or encode(Image.fromarray(read(path).pixels), kind))
    return file


def _write_coco(labelled: LabelledSet, out: Path) -> None:
    images, annotations, skeleton = [], list[dict[str, Any]](), labelled.skeleton
    for number, image in enumerate(labelled.images, 1):
        images.append({"id": number, "file_name": image.file.name, **image.size.model_dump()})
        for detection in image.detections:
            ids = {"id": len(annotations) + 1, "image_id": number}
            annotations.append(ids | _annotation(detection))
    categories = [category.model_dump() for category in labelled.categories]
    for category in categories:
        if skeleton and category["id"] == skeleton.category_id:
            limbs = [[start + 1, end + 1] for start, end in skeleton.limbs]
            category |= {"keypoints": skeleton.joints, "skeleton": limbs}
    content = {
        "info": {"description": labelled.description},
        "licenses": [],
        "categories": categories,
        "images": images,
        "annotations": annotations,
    }
    (out / "annotations").mkdir()
    write_atomically(out / "annotations" / "instances_default.json", json.dumps(content).encode())


def _annotation(detection: Detection) -> dict[str, Any]:
    """A mask is written as polygons, which every tool can edit."""
    box = coco_box(detection)
    row = {"category_id": detection.class_id, "bbox": box, "area": round(box[2] * box[3], 2)}
    row |= {"iscrowd": 0, "segmentation": []}
    if detection.mask:
        outlines = yolo.outlines(detection)
        row["segmentation"] = [
            outline.astype(float).round(2).ravel().tolist() for outline in outlines
        ]
        row["area"] = int(coco_mask.area(detection.mask.model_dump())) or row["area"]
    if detection.keypoints:
        joints = yolo.labelled_joints(detection, len(detection.keypoints)).tolist()
        row["keypoints"] = [value for x, y, seen in joints for value in (x, y, int(seen))]
        row["num_keypoints"] = sum(seen > 0 for *_, seen in joints)
    return row


def _write_yolo(labelled: LabelledSet, out: Path) -> None:
    categories, skeleton = labelled.categories, labelled.skeleton
    settings: dict[str, Any] = {"train": IMAGES["yolo"]}
    if skeleton:  # the class that has joints is read as the first
        categories = sorted(categories, key=lambda category: category.id != skeleton.category_id)
        settings |= {"kpt_shape": [len(skeleton.joints), 3], "flip_idx": list(skeleton.mirror)}
        settings["kpt_names"] = {0: list(skeleton.joints)}
    settings["names"] = {number: category.name for number, category in enumerate(categories)}
    (folder := out / "labels" / "train").mkdir(parents=True)
    for image in labelled.images:
        joints = len(skeleton.joints) if skeleton else 0
        lines = yolo.yolo_lines(image.detections, image.size, categories, joints)
        (folder / f"{image.file.stem}.txt").write_text(lines)
    (out / "classes.txt").write_bytes(yolo.class_list(categories))
    text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
    write_atomically(
        out / "data.yaml", f"# {' '.join(labelled.description.split())}\n{text}".encode()
    )
