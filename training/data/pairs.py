"""Photos with their label maps, side by side in one file, as pix2pix's data sets have them."""

from pathlib import Path

from houghnet.inference.preprocess.images import find_files
from houghnet.models.errors import DataError
from houghnet.training.data.audit import Audit, open_sample
from houghnet.training.data.dataset import Dataset


def read_pairs(root: Path, audit: Audit) -> tuple[Dataset, Dataset | None]:
    """The folders `train` and `val`, or all of `root`. The photo is the left half."""
    train = _folder(root / "train" if (root / "train").is_dir() else root, audit)
    if not train.samples and not audit.errors:
        raise DataError(f"{root} holds no images of a photo beside its label map")
    val = _folder(root / "val", audit) if (root / "train").is_dir() else None
    return train, val if val and val.samples else None


def _folder(folder: Path, audit: Audit) -> Dataset:
    samples = []
    for number, file in enumerate(find_files(folder), 1):
        with audit.at(file):
            if (sample := open_sample(number, file)).width % 2:
                raise ValueError(f"it is {sample.width} wide, so it has no two equal halves")
            samples.append(sample)
    return Dataset((), samples)
