"""From a path to training and validation data, whatever its format."""

import glob
import os
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from houghnet.models.errors import DataError
from houghnet.models.spec.card import Category
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset
from houghnet.training.data.discovery import READABLE, Labels, find_labels, only
from houghnet.training.data.formats.coco import is_from_cvat, read_coco
from houghnet.training.data.formats.cvat import read_cvat
from houghnet.training.data.formats.kitti import read_kitti
from houghnet.training.data.formats.label_studio import read_label_studio
from houghnet.training.data.formats.labelme import read_labelme
from houghnet.training.data.formats.mot import read_mot
from houghnet.training.data.formats.records import to_datasets
from houghnet.training.data.formats.voc import read_voc
from houghnet.training.data.formats.vott import read_vott
from houghnet.training.data.formats.yolo import read_darknet, read_yolo
from houghnet.training.data.layout import SPLIT_WORDS, partition, read_lines, split_of

HELD_SHARE, MOST_HELD = 0.2, 500
Splits = tuple[Dataset, Dataset | None]


def read_splits(path: Path, audit: Audit, *, find_val: bool = True) -> Splits:
    """The training split, and the validation split if the data comes with one."""
    train, val = _read(find_labels(path), audit, find_val)
    if not (train.samples and train.categories) and not audit.errors:
        raise DataError(f"{path} holds no labelled images in {READABLE}")
    names = Counter(category.name.casefold() for category in train.categories)
    if repeated := [name for name, count in names.items() if count > 1]:
        audit.notes.append(f"{path}: several classes are called {', '.join(repeated)}")
    if not val or not val.samples:
        return train, None
    held = {os.path.abspath(sample.path) for sample in val.samples}
    rest = [sample for sample in train.samples if os.path.abspath(sample.path) not in held]
    if train.samples and not rest:
        audit.notes.append(f"{path}: the validation split is the training split, and is not used")
        return train, None
    if shared := len(train.samples) - len(rest):
        audit.notes.append(f"{path}: {shared} files are in both splits, and are not trained on")
    return train.having(rest), val


def read_for_evaluation(path: Path, audit: Audit) -> Dataset:
    """A COCO file as it is. Otherwise the validation split, or all there is."""
    labels = find_labels(path)
    if labels.format == "coco" and path.is_file():
        return read_coco(path, audit)
    if labels.format == "yolo" and (
        val := read_yolo(only(labels.files, labels.root), "val", audit)
    ):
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
        held = {i for clip in clips.values() for i in clip[-max(1, round(share * len(clip))) :]}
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


def _read(labels: Labels, audit: Audit, find_val: bool) -> Splits:
    root, files = labels.root, labels.files
    match labels.format:
        case "coco":
            train_files, val_files = _coco_files(files, root, audit)
            train = _read_coco(train_files, audit)
            if not (find_val and val_files):
                return train, None
            return train, relabel(_read_coco(val_files, audit), train.categories, val_files[0])
        case "yolo":
            if (listed := read_yolo(file := only(files, root), "train", audit)) is None:
                raise DataError(f"{file} has no `train:` entry")
            return listed, read_yolo(file, "val", audit) if find_val else None
        case "darknet":
            agree = len({tuple(read_lines(file)) for file in files}) == 1
            return read_darknet(files[0] if agree else only(files, root), root, audit)
        case "kitti":
            return read_kitti(root, audit)
        case "mot":
            return read_mot(root, audit), None
        case "voc":
            records = read_voc(files, root, audit)
        case "labelme":
            records = read_labelme(files, root, audit)
        case "cvat" | "label_studio" | "vott":
            read = {"cvat": read_cvat, "label_studio": read_label_studio, "vott": read_vott}
            records = [
                replace(record, split=record.split or split_of(file.relative_to(root)))
                for file in files
                for record in read[labels.format](file, audit)
            ]
    return to_datasets(records, root, audit)


def _coco_files(files: list[Path], root: Path, audit: Audit) -> tuple[list[Path], list[Path]]:
    """Those for training and those for validation. Only CVAT spreads a split over several."""
    files = [file for file in files if file.name.startswith("instances_")] or files
    splits = {file: split_of(file.relative_to(root)) for file in files}
    train, val = partition(splits.items(), "files", root, audit)
    if not (all(map(is_from_cvat, train)) and len({file.parent for file in train}) == 1):
        train = [only([file for file in train if splits[file]] or train, root)]
    if is_from_cvat(first := train[0]):
        siblings = sorted(first.parent.glob(f"{glob.escape(first.name.split('_')[0])}_*.json"))
        if subsets := [f for f in siblings if split_of(f.name) == "val" and f not in train]:
            return train, subsets
    if sibling := _val_beside(first):
        return train, [sibling]
    return train, [only(val, root)] if val else []


def _val_beside(train: Path) -> Path | None:
    """The file whose path has "val" or the like where the end of this one's has "train"."""
    train = Path(os.path.abspath(train)) if len(train.parts) < 4 else train
    for base in train.parents[:3]:
        pieces = re.split("(?i)train(?:ing)?", train.relative_to(base).as_posix())
        wanted = f"(?i:{SPLIT_WORDS['val']})".join(map(re.escape, pieces))
        for file in sorted(base.glob("?*".join(map(glob.escape, pieces)))) if pieces[1:] else ():
            if re.fullmatch(wanted, file.relative_to(base).as_posix()):
                return file
    return None


def _read_coco(files: list[Path], audit: Audit) -> Dataset:
    first, *others = (read_coco(file, audit) for file in files)
    if not others:
        return first
    audit.notes.append(f"{files[0]}: joined with {', '.join(file.name for file in files[1:])}")
    samples = list(first.samples)
    for file, other in zip(files[1:], others, strict=True):
        samples += relabel(other, first.categories, file).samples
    return first.having([replace(sample, id=number) for number, sample in enumerate(samples, 1)])
