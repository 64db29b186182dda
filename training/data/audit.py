"""What a reader found wrong. It reads on, so that one run lists every bad row."""

import math
import string
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, ValidationError

from houghnet.inference.preprocess.images import upright_size
from houghnet.models.errors import DataError, InputError
from houghnet.models.spec.card import Skeleton
from houghnet.models.spec.record import describe
from houghnet.training.data.dataset import Cuboid, Instance, Sample, Segmentation

SHOWN = 20


@dataclass
class Audit:
    errors: list[str] = field(default_factory=list)
    """These stop training and evaluation."""
    notes: list[str] = field(default_factory=list)
    """What was skipped or assumed."""

    @contextmanager
    def at(self, place: object) -> Iterator[None]:
        """Record what goes wrong with one row or file."""
        try:
            yield
        except ValidationError as error:
            self.errors.append(f"{place}: {describe(error)}")
        except OSError as error:
            self.errors.append(f"{place}: {error.strerror}: {error.filename}")
        except DataError as error:  # it names its file
            self.errors.append(str(error))
        except (ValueError, OverflowError, InputError) as error:
            self.errors.append(f"{place}: {error}")

    def summary(self) -> list[str]:
        hidden = len(self.notes) - SHOWN // 4
        more = [f"and {hidden} more notes: `houghnet data check` lists all"] * (hidden > 0)
        return self.notes[: SHOWN // 4] + more

    def raise_errors(self) -> None:
        if self.errors:
            more = [f"and {len(self.errors) - SHOWN} more: `houghnet data check` lists all"]
            lines = self.errors[:SHOWN] + more * (len(self.errors) > SHOWN)
            raise DataError("the data has errors:\n" + "\n".join(lines))

    def add(
        self,
        place: object,
        sample: Sample,
        category_id: int,
        box: Sequence[float],
        *,
        area: float | None = None,
        crowd: bool = False,
        segmentation: Segmentation | None = None,
        keypoints: Sequence[float] | None = None,
        cuboid: Cuboid | None = None,
    ) -> None:
        """Check one object, whatever format it came from, and add it to its sample."""
        x1, y1, x2, y2 = box
        if not all(map(math.isfinite, [*box, *(keypoints or ())])):
            raise ValueError("a coordinate is not a finite number")
        if x2 < x1 or y2 < y1:
            raise ValueError("the box has a negative width or height")
        if x2 == x1 or y2 == y1:
            self.notes.append(f"{place}: skipped, as the box has no area")
            return
        if x1 >= sample.width or y1 >= sample.height or x2 <= 0 or y2 <= 0:
            raise ValueError(f"the box lies outside its image of {sample.width}x{sample.height}")
        joints = None if keypoints is None else np.array(keypoints, np.float32).reshape(-1, 3)
        area = (x2 - x1) * (y2 - y1) if area is None else area
        sample.instances.append(
            Instance(category_id, (x1, y1, x2, y2), area, crowd, segmentation, joints, cuboid)
        )


def class_name(text: str) -> str:
    """Without the padding that typing and exports leave, as classes match by name."""
    if not (name := text.strip(string.whitespace + "\xa0\u200b\ufeff\0")):
        raise ValueError("a class has an empty name")
    return unicodedata.normalize("NFC", name)


ClassName = Annotated[str, AfterValidator(class_name)]


def open_sample(
    sample_id: int, path: Path, stated: tuple[float, float] = (0, 0), clip: str | None = None
) -> Sample:
    """Labels that were drawn on an image of another size would be wrong, so that is an error."""
    size = upright_size(path)
    if all(stated) and stated != size:
        hint = ": labels must follow the EXIF orientation" if stated == size[::-1] else ""
        raise ValueError(
            f"the labels say {stated[0]:g}x{stated[1]:g}, but {path} is {size[0]}x{size[1]}{hint}"
        )
    return Sample(sample_id, path, *size, clip=clip)


def skeleton_of(
    category_id: int, joints: Sequence[str], limbs: Sequence[Sequence[int]] = ()
) -> Skeleton:
    """Joints whose names differ only by left and right are each other's mirror image."""
    names = [joint.lower() for joint in joints]
    swapped = ["left".join(p.replace("left", "right") for p in n.split("right")) for n in names]
    mirror = [names.index(other) if other in names else i for i, other in enumerate(swapped)]
    return Skeleton.model_validate(
        {"category_id": category_id, "joints": joints, "limbs": limbs, "mirror": mirror}
    )
