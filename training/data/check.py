"""`houghnet data check`: what a data set holds, and all that is wrong with it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loky import cpu_count

from houghnet.inference.preprocess.images import read
from houghnet.inference.threads import threaded_map
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset, Sample
from houghnet.training.data.fingerprints import fingerprint, twins
from houghnet.training.data.splits import read_splits

COUNTED = ("images", "objects", "masks", "poses", "crowds")


@dataclass(frozen=True)
class Check:
    splits: dict[str, Dataset]
    """Without the images that cannot be decoded."""
    audit: Audit

    def counts(self, split: str) -> dict[str, int]:
        samples = self.splits[split].samples
        instances = [instance for sample in samples for instance in sample.instances]
        return {
            "images": len(samples),
            "images with no object": sum(not sample.instances for sample in samples),
            "objects": len(instances),
            "crowds": sum(instance.crowd for instance in instances),
            "masks": sum(instance.segmentation is not None for instance in instances),
            "poses": sum(i.keypoints is not None and bool(i.keypoints.any()) for i in instances),
        }

    def to_json(self) -> dict[str, Any]:
        train = self.splits["train"]
        counts = {split: self.counts(split) for split in self.splits}
        balances = {split: self.balance(split) for split in self.splits}
        return {
            "splits": {s: {key: each[key] for key in COUNTED} for s, each in counts.items()},
            "classes": [category.name for category in train.categories],
            "balance": {s: [each[c.id] for c in train.categories] for s, each in balances.items()},
            "tasks": train.tasks,
            "errors": self.audit.errors,
            "notes": self.audit.notes,
        }

    def balance(self, split: str) -> Counter[int]:
        """Objects by category id."""
        return Counter(
            i.category_id for sample in self.splits[split].samples for i in sample.instances
        )


def check(path: Path, track: Callable[[Iterable[Any], int], Iterable[Any]]) -> Check:
    """Unlike training, which reads only headers at first, this decodes every image."""
    audit = Audit()

    def mark(sample: Sample) -> tuple[Sample, str | None]:
        with audit.at(sample.path):
            return sample, fingerprint(read(sample.path, 128).pixels)
        return sample, None

    splits, marks = {}, {}
    for name, data in zip(("train", "val"), read_splits(path, audit), strict=True):
        if data:
            marked = track(threaded_map(mark, data.samples, cpu_count()), len(data.samples))
            whole = [(sample, digest) for sample, digest in marked if digest]
            splits[name] = data.having([sample for sample, _ in whole])
            marks[name] = [digest for _, digest in whole]
    for ours, theirs in twins(marks.get("val", []), marks["train"]).items():
        val, train = splits["val"].samples[ours], splits["train"].samples[theirs]
        audit.notes.append(f"{val.path}: it is in both splits, in training as {train.path}")
    return Check(splits, audit)
