"""The record that travels with the weights. Training, export and serving all read it. No torch."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator

from houghnet.models.errors import ModelError
from houghnet.models.spec.architectures import AnyArchitecture
from houghnet.models.spec.names import Task
from houghnet.models.spec.record import Record, describe

CARD = "card.json"
TRAINING_IMAGES = "training_images.tsv"
SHIPPED = Path(__file__).parents[1] / "shipped"


class Category(Record):
    id: int
    """The data set's own id, which replies carry as `class_id`."""
    name: str


class Skeleton(Record):
    category_id: int
    """The class that has these joints."""
    joints: tuple[str, ...]
    limbs: tuple[tuple[int, int], ...] = ()
    """Pairs of indices into `joints`, for drawing."""
    mirror: tuple[int, ...]
    """The joint that each joint becomes in a mirrored image."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        numbers = list(range(len(self.joints)))
        if sorted(self.mirror) != numbers or len(set(self.joints)) < len(numbers):
            raise ValueError("each joint needs a name of its own and one mirror image")
        if any(end not in numbers for limb in self.limbs for end in limb):
            raise ValueError("a limb ends at a joint that does not exist")
        return self


class Card(Record):
    format: Literal[1] = 1
    name: str
    description: str = ""
    """Where the weights came from, and on what terms."""
    architecture: AnyArchitecture
    categories: tuple[Category, ...]
    skeleton: Skeleton | None = None
    sizes: tuple[PositiveInt, ...] = (384, 512, 640, 800)
    """The long sides that a request may choose."""
    size: PositiveInt = 800
    padding: Literal[32, 128] | None = None
    """Fit photos as the paper's tests do: never enlarged, and centred on black to a multiple of
    this. By default they are resized to fill the input."""
    threshold: float = Field(default=0.5, ge=0, le=1)
    """The score with the best F1 on validation images."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.size not in self.sizes or any(size % 32 for size in self.sizes):
            raise ValueError("sizes must be multiples of 32, and size must be one of them")
        if self.tasks and not self.categories:
            raise ValueError("a detector needs at least one category")
        if "keypoints" in self.tasks and not self.skeleton:
            raise ValueError("a model with a keypoint head needs a skeleton")
        return self

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.architecture.tasks

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise ModelError(
                f"{path} is not a model card of this release: {describe(error)}"
            ) from None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"


def _shipped_cards() -> dict[str, Path]:
    """Models that share weights lie in one folder."""
    return {path.stem: path for path in SHIPPED.rglob("coco-*.json")}


def shipped_names() -> list[str]:
    return sorted(_shipped_cards())


def find_card(model: str | Path) -> Path:
    """The card of a shipped name, a checkpoint or a bundle. The weights lie beside it."""
    if isinstance(model, str) and (card := _shipped_cards().get(model)):
        return card
    if (Path(model) / CARD).is_file():
        return Path(model) / CARD
    raise ModelError(
        f"{model} is neither a shipped model ({', '.join(shipped_names())})"
        f" nor a folder that holds a {CARD}"
    )
