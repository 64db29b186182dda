"""A subset that keeps each class's share of small, medium and large objects, like minitrain."""

import json
import os
from pathlib import Path

import numpy as np

from houghnet.models.errors import DataError
from houghnet.models.files import write_atomically
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset
from houghnet.training.data.formats.coco import read_coco

AREAS = (32**2, 96**2)
SWAPS = 200_000


def choose(data: Dataset, count: int, seed: int) -> tuple[list[int], float]:
    """Indices of `count` samples, and the share of their objects that is out of proportion.

    minitrain keeps the best of millions of random draws. Swapping single images for as long as
    that helps gets closer in seconds.
    """
    rows = {category.id: row for row, category in enumerate(data.categories)}
    cells = np.zeros((len(data.samples), len(rows), len(AREAS) + 1), np.int32)
    for counts, sample in zip(cells, data.samples, strict=True):
        for instance in sample.instances:
            counts[rows[instance.category_id], sum(instance.area >= area for area in AREAS)] += 1
    counts = cells.reshape(len(cells), -1)
    wanted = counts.sum(axis=0) * count / len(counts)
    weights = 1 / np.maximum(wanted, 1)

    rng = np.random.default_rng(seed)
    order = rng.permutation(len(counts))
    excess = counts[order[:count]].sum(axis=0) - wanted
    swaps = rng.integers([0, count], [count, len(counts)], (min(SWAPS, 50 * len(counts)), 2))
    for leaves, joins in swaps:
        change = counts[order[joins]] - counts[order[leaves]]
        if (change * (2 * excess + change)) @ weights < 0:
            excess += change
            order[[leaves, joins]] = order[[joins, leaves]]
    return sorted(order[:count].tolist()), float(np.abs(excess).sum() / max(wanted.sum(), 1))


def write_subset(source: Path, out: Path, count: int, seed: int) -> float:
    """Rows are copied whole. Only file names change, to stay valid from `out`'s folder."""
    if source.suffix.lower() != ".json" or not source.is_file():
        raise DataError(f"{source} is not a COCO .json file")
    if out.exists():
        raise DataError(f"{out} exists: choose a new file")
    data = read_coco(source, audit := Audit())
    audit.raise_errors()
    if count >= len(data.samples):
        raise DataError(f"{source} has {len(data.samples)} images: ask for fewer")
    chosen, error = choose(data, count, seed)
    file = json.loads(source.read_bytes())
    out.parent.mkdir(parents=True, exist_ok=True)
    paths = (os.path.relpath(data.samples[i].path.resolve(), out.parent.resolve()) for i in chosen)
    images = [file["images"][i] | {"file_name": p} for i, p in zip(chosen, paths, strict=True)]
    ids = {str(image["id"]) for image in images}
    annotations = [row for row in file.get("annotations", []) if str(row["image_id"]) in ids]
    write_atomically(
        out, json.dumps(file | {"images": images, "annotations": annotations}).encode()
    )
    return error
