"""From a path to training and validation data, whatever its format."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from houghnet.models.errors import DataError
from houghnet.models.spec.card import Category
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset
from houghnet.training.data.formats.coco import read_coco
from houghnet.training.data.formats.kitti import kitti_root, read_kitti
from houghnet.training.data.formats.mot import read_mot, sequences
from houghnet.training.data.formats.voc import read_voc
from houghnet.training.data.formats.yolo import read_yolo

ENTRIES = (
    "data.yaml",
    "dataset.yaml",
    "train.json",
    "annotations/instances_train*.json",
    "train/_annotations.coco.json",
)
HELD_SHARE, MOST_HELD = 0.2, 500


def read_splits(
    path: Path, audit: Audit, *, find_val: bool = True
) -> tuple[Dataset, Dataset | None]:
    """The training split, and the validation split if the data comes with one."""
    path, val = _entry(path), None
    if path.suffix.lower() == ".json":
        train = read_coco(path, audit)
        if find_val and (sibling := _val_beside(path)):
            val = relabel(read_coco(sibling, audit), train.categories, sibling)
    elif path.is_file():
        if (listed := read_yolo(path, "train", audit)) is None:
            raise DataError(f"{path} has no `train:` entry")
        train, val = listed, read_yolo(path, "val", audit) if find_val else None
    elif root := kitti_root(path):
        train, val = read_kitti(root, audit)
    elif sequences(path):
        train = read_mot(path, audit)
    else:
        train, val = read_voc(path, audit)
    if not (train.samples and train.categories) and not audit.errors:
        raise DataError(
            f"{path} holds no labelled images in COCO, YOLO, VOC, KITTI, MOT or VID form"
        )
    if val and [s.path for s in val.samples] == [s.path for s in train.samples]:
        audit.notes.append(f"{path}: the validation split is the training split, and is not used")
        val = None
    return train, val if val and val.samples else None


def read_for_evaluation(path: Path, audit: Audit) -> Dataset:
    """A COCO file as it is. Otherwise the validation split, or all there is."""
    if path.suffix.lower() == ".json" and path.is_file():
        return read_coco(path, audit)
    entry = _entry(path)
    if entry.suffix.lower() in (".yaml", ".yml") and (val := read_yolo(entry, "val", audit)):
        return val
    train, val = read_splits(path, audit)
    return val or train


def hold_out(dataset: Dataset, seed: int, ids: Sequence[int] = ()) -> tuple[Dataset, Dataset]:
    """Split off the samples `ids`, or else a random fifth. Video gives up the end of each clip."""
    samples = dataset.samples
    if missing := set(ids) - {sample.id for sample in samples}:
        raise DataError(
            f"the recipe holds out {len(missing)} images that the data lacks: {min(missing)}"
        )
    if len(samples) < 2:
        raise DataError("training needs at least 2 images")
    held = set(ids)
    if not held:
        clips: dict[str | None, list[int]] = {}
        for sample in samples:
            clips.setdefault(sample.clip, []).append(sample.id)
        random.Random(seed).shuffle(clips.get(None, []))
        share = min(HELD_SHARE, MOST_HELD / len(samples))
        held = {i for own in clips.values() for i in own[-max(1, round(share * len(own))) :]}
    return (
        dataset.having([sample for sample in samples if sample.id not in held]),
        dataset.having([sample for sample in samples if sample.id in held]),
    )


def relabel(dataset: Dataset, categories: tuple[Category, ...], path: Path) -> Dataset:
    """Number the classes as `categories` do, by name: exporters often number each split anew."""
    if dataset.categories == categories:
        return dataset
    known = {category.name: category.id for category in categories}
    ids = {c.id: known[c.name] for c in dataset.categories if c.name in known}
    used = {instance.category_id for sample in dataset.samples for instance in sample.instances}
    if unknown := [c.name for c in dataset.categories if c.id in used - ids.keys()]:
        raise DataError(f"{path} has classes that the training data lacks: {', '.join(unknown)}")
    samples = [
        replace(s, instances=[replace(i, category_id=ids[i.category_id]) for i in s.instances])
        for s in dataset.samples
    ]
    skeleton = dataset.skeleton
    if skeleton and skeleton.category_id in ids:
        skeleton = skeleton.model_copy(update={"category_id": ids[skeleton.category_id]})
    return Dataset(categories, samples, skeleton)


def _entry(path: Path) -> Path:
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if path.is_file() and path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise DataError(f"{path} is neither a COCO .json, a YOLO .yaml nor a folder")
    return next((file for entry in ENTRIES for file in sorted(path.glob(entry))), path)


def _val_beside(train: Path) -> Path | None:
    for word in ("val", "valid", "validation"):
        folder = train.parent.with_name(word) if train.parent.name == "train" else train.parent
        sibling = folder / re.sub("train", word, train.name)
        if sibling != train and sibling.is_file():
            return sibling
    return None
