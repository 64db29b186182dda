"""KITTI's object labels: `image_2`, `label_2` and `calib`, with boxes in 2D and in 3D."""

import math
from dataclasses import replace
from pathlib import Path

from houghnet.inference.preprocess.images import find_files
from houghnet.models.spec.card import Category
from houghnet.training.data.audit import Audit, open_sample
from houghnet.training.data.dataset import Cuboid, Dataset, Sample
from houghnet.training.data.layout import read_text

SCORED = ("Pedestrian", "Car", "Cyclist")
"""The benchmark's classes, in the order of the paper's model."""
NEITHER = {"Van": ("Car",), "Person_sitting": ("Pedestrian",), "Truck": (), "Tram": (), "Misc": ()}
"""Its other labels, and the classes for which each is neither a hit nor a mistake."""
DONT_CARE = "DontCare"


def kitti_root(path: Path) -> Path | None:
    return next((root for root in (path, path / "training") if (root / "label_2").is_dir()), None)


def read_kitti(root: Path, audit: Audit) -> tuple[Dataset, Dataset | None]:
    """`ImageSets/val.txt`, in or beside `root`, lists the validation split."""
    samples: list[Sample] = []
    rows: list[tuple[str, Sample, str, list[float]]] = []
    for image in find_files(root / "image_2"):
        labels, calibration = (root / kind / f"{image.stem}.txt" for kind in ("label_2", "calib"))
        with audit.at(image):
            lines = read_text(labels).splitlines()
            sample = replace(open_sample(len(samples) + 1, image), camera=_camera(calibration))
            samples.append(sample)
            for number, words in enumerate(map(str.split, lines), 1):
                with audit.at(place := f"{labels}:{number}"):
                    if words and len(words) not in (15, 16):
                        raise ValueError(f"a row has 15 values, not {len(words)}")
                    rows += [(place, sample, words[0], _numbers(words[1:15]))] if words else []

    names = {name for _, _, name, _ in rows} - {DONT_CARE}
    official = names <= {*SCORED, *NEITHER}
    ids = {name: i for i, name in enumerate(SCORED if official else sorted(names), 1)}
    if unscored := sorted(names - ids.keys()):
        audit.notes.append(f"{root}: as in KITTI's benchmark, {', '.join(unscored)} are no classes")
    for place, sample, name, (truncation, occlusion, alpha, *values) in rows:
        box, (height, width, length, x, y, z, yaw) = values[:4], values[4:]
        with audit.at(place):
            if name not in ids:
                for ignored in NEITHER.get(name, ids):
                    audit.add(place, sample, ids[ignored], box, crowd=True)
                continue
            cuboid = Cuboid((x, y, z), (height, width, length), yaw, alpha, truncation, occlusion)
            measured = min(height, width, length, z) > 0  # a 2D label has -1 or 0 there
            audit.add(place, sample, ids[name], box, cuboid=cuboid if measured else None)

    every = Dataset(tuple(Category(id=i, name=name) for name, i in ids.items()), samples)
    lists = [folder / "ImageSets" / "val.txt" for folder in (root, root.parent)]
    held = next((set(read_text(file).split()) for file in lists if file.exists()), ())
    train, val = (
        [s for s in samples if (s.path.stem in held) == is_val] for is_val in (False, True)
    )
    return every.having(train), every.having(val) if val else None


def _camera(file: Path) -> tuple[float, ...]:
    for line in read_text(file).splitlines():
        name, _, values = line.partition(":")
        if name.strip() == "P2" and len(values.split()) == 12:
            return tuple(_numbers(values.split()))
    raise ValueError(f"{file} has no line `P2:` with 12 numbers")


def _numbers(words: list[str]) -> list[float]:
    if not all(map(math.isfinite, numbers := [float(word) for word in words])):
        raise ValueError("a value is not a finite number")
    return numbers
