"""What a caller can ask for. The HTTP routes, the commands and `Detector` share these."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field, ValidationError

from houghnet.models.errors import InputError
from houghnet.models.spec.card import Card
from houghnet.models.spec.names import Augment, Task
from houghnet.models.spec.record import Record, describe


def split_names(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _camera(value: Any) -> Any:
    if value is None:
        return None
    text = (
        value.translate(str.maketrans("[],;", "    ")).split() if isinstance(value, str) else value
    )
    try:
        rows = np.array(text, float).reshape(3, -1)
    except ValueError, TypeError, OverflowError:
        rows = np.empty((3, 0))
    if rows.shape[1] not in (3, 4) or not (np.abs(rows) < 1e9).all():
        raise ValueError("give the 12 numbers of a 3x4 projection, or the 9 of 3x3 intrinsics")
    if min(rows[0, 0], rows[1, 1]) < 1 or rows[1, 0] or rows[2, :3].tolist() != [0, 0, 1]:
        raise ValueError("the rows must start fx, s, cx and 0, fy, cy and 0, 0, 1, in pixels")
    return rows.ravel().tolist()


class OptionArguments(TypedDict, total=False):
    """`Options` as keyword arguments, so that editors and type checkers know them."""

    tasks: str | Sequence[Task]
    threshold: float | None
    max_detections: int
    classes: str | Sequence[str]
    size: int | None
    tile: bool
    augment: Augment
    camera: ArrayLike | None
    explain: bool


class Options(Record):
    tasks: Annotated[tuple[Task, ...], BeforeValidator(split_names)] = ("boxes",)
    """A comma list. Boxes always come, and a task that is not asked for costs nothing."""
    threshold: float | None = Field(default=None, ge=0, le=1)
    """The lowest score returned. By default, the model's own best-F1 value."""
    max_detections: int = Field(default=100, ge=1, le=1000)
    """One pass finds at most 100. Tiles can find more."""
    classes: Annotated[tuple[str, ...], BeforeValidator(split_names)] = ()
    """A comma list of the labels to keep. By default, all."""
    size: int | None = None
    """The long side of the network's input: one of the model's sizes."""
    tile: bool = False
    """Also run on overlapping tiles, for small objects in large photos."""
    augment: Augment = "none"
    """Also run on the mirrored photo, or at other scales."""
    camera: Annotated[tuple[float, ...] | None, BeforeValidator(_camera)] = None
    """For boxes3d: a 3x4 projection such as KITTI's P2, or 3x3 intrinsics, row by row."""
    explain: bool = True
    """Keep what vote maps are made from."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            known = ", ".join(cls.model_fields)
            raise InputError(f"bad option: {describe(error)}. The options are {known}") from None

    def check(self, card: Card) -> None:
        """Refuse what this model cannot do."""
        for what, asked, offered in (
            ("task", self.tasks, card.tasks),
            ("size", () if self.size is None else (self.size,), card.sizes),
            ("class", self.classes, [category.name for category in card.categories]),
        ):
            for value in asked:
                if value not in offered:
                    choices = ", ".join(map(str, offered))
                    raise InputError(f"{card.name} has no {what} {value!r}. It has: {choices}")
        if "boxes3d" in self.tasks and self.camera is None:
            raise InputError("boxes3d needs `camera`: a 3x4 projection or 3x3 intrinsics")
        if self.tile and self.augment != "none":
            raise InputError("tile cannot be used with augment")

    def check_video(self) -> None:
        if self.tile or self.augment != "none":
            option = "tile" if self.tile else "augment"
            raise InputError(f"{option} cannot be used with auxiliary frames, a stream or a clip")
