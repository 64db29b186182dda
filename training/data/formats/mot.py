"""MOTChallenge: a folder for each sequence, with `img1/000001.jpg` and `gt/gt.txt`."""

from pathlib import Path

from houghnet.inference.preprocess.images import find_files
from houghnet.models.errors import DataError
from houghnet.models.spec.card import Category
from houghnet.training.data.audit import Audit, open_sample
from houghnet.training.data.dataset import Dataset, Sample
from houghnet.training.data.layout import read_lines, read_text

PERSON = Category(id=1, name="person")
LOOK_ALIKES = (2, 7, 8, 12)  # on a vehicle, static, distractor, reflection


def sequences(root: Path) -> list[Path]:
    patterns = ("gt/gt.txt", "*/gt/gt.txt", "train/*/gt/gt.txt")
    return sorted(file.parents[1] for pattern in patterns for file in root.glob(pattern))


def read_mot(root: Path, audit: Audit) -> Dataset:
    """Pedestrians, or the classes in CVAT's `labels.txt`. What is not scored is ignored."""
    lists = [sequence / "gt" / "labels.txt" for sequence in sequences(root)]
    names = [read_lines(file) if file.is_file() else [] for file in lists]
    if any(each != names[0] for each in names):
        raise DataError(f"{root}: its sequences have different classes in gt/labels.txt")
    named = tuple(Category(id=number, name=name) for number, name in enumerate(names[0], 1))
    samples: list[Sample] = []
    for sequence in sequences(root):
        frames: dict[int, Sample] = {}
        for image in find_files(sequence / "img1"):
            with audit.at(image):
                number = len(samples) + len(frames) + 1
                frames[int(image.stem)] = open_sample(number, image, clip=sequence.name)
        file, others = sequence / "gt" / "gt.txt", 0
        for number, line in enumerate(read_text(file, "replace").splitlines(), 1):
            if not line.strip():
                continue
            with audit.at(place := f"{file}:{number}"):
                values = [float(word) for word in line.replace(",", " ").split()]
                if len(values) < 6:
                    raise ValueError("expected frame, id, left, top, width, height")
                frame, _, x, y, width, height, scored = [*values, 1][:7]
                kind = values[7] if len(values) == 9 else 1  # MOT15 has 10 columns, and no classes
                if frame not in frames:
                    raise ValueError(f"there is no image for frame {frame:g}")
                sample = frames[int(frame)]
                in_sight = x < sample.width and y < sample.height and min(x + width, y + height) > 1
                if in_sight and named:  # CVAT counts pixels from 0
                    if kind not in range(1, len(named) + 1):
                        raise ValueError(f"class {kind:g} is not among the {len(named)} names")
                    box = x, y, x + width, y + height
                    audit.add(place, sample, int(kind), box, crowd=not scored)
                elif in_sight and kind in (1, *LOOK_ALIKES):
                    box = x - 1, y - 1, x - 1 + width, y - 1 + height
                    audit.add(place, sample, PERSON.id, box, crowd=kind != 1 or not scored)
                else:
                    others += 1
        if others:
            audit.notes.append(
                f"{file}: skipped {others} rows that are not people or are out of sight"
            )
        samples += [frames[number] for number in sorted(frames)]
    return Dataset(named or (PERSON,), samples)
