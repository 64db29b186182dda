"""A recipe says how to train. What it leaves out, `defaults` takes from the data."""

import tomllib
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from houghnet.models.errors import DataError
from houghnet.models.spec.architectures import AnyArchitecture
from houghnet.models.spec.record import Record

BUILT_IN = Path(__file__).with_name("recipes")
SIZES = (384, 512, 640, 800)

STAGES = ("boxes", "uoi", "masks", "keypoints", "temporal")
TIME_SHARES = {"whole": 1, "boxes": 20, "uoi": 5, "temporal": 1}
Objective = Literal["aligned", "paper"]


class Schedule(Record):
    epochs: NonNegativeInt = 0
    """0 keeps the part as the initial model has it."""
    batch_size: PositiveInt = 4
    """Images a step, over all processes together."""
    learning_rate: PositiveFloat = 6e-4
    weight_decay: NonNegativeFloat = 0.05
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The share of the trunk's channels that is hidden from each image."""
    optimiser: Literal["muon", "adam"] = "muon"
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """Adam's first beta."""
    drops: tuple[PositiveInt, ...] = ()
    """Divide the rate by 10 after each of these epochs. By default it falls steadily to zero."""


class Recipe(Record):
    name: str
    description: str = ""
    seed: int = 0
    pretrained: bool = True
    """Start from `--init`, or else from the default model, or a backbone's ImageNet weights."""
    architecture: AnyArchitecture
    size: int = Field(multiple_of=32, ge=64)
    """The long side that the model serves at by default."""
    sizes: tuple[PositiveInt, ...] = Field(min_length=1)
    """The long sides to train at. One above `size` shows objects that fill a photo, so the detr
    family makes no mosaics at it."""
    minutes: PositiveFloat | None = None
    """Train for this long in all, in place of each stage's epochs."""
    mosaic: float = Field(default=0.5, ge=0, le=1)
    """The share of the canvases that have four images."""
    scales: tuple[PositiveFloat, PositiveFloat] = (0.6, 1.2)
    """The range of the long side of an image that is alone on its canvas, as shares of the size."""
    copy_paste: float = Field(default=0.3, ge=0, le=1)
    """The share that have objects with masks pasted on top."""
    mask_labeller: str | None = None
    """A SAM 2 on Hugging Face, or its folder, that gives a mask to each object that has none."""
    train_trunk: bool = False
    """The trunk's reductions and adapters learn, and with `tuned_trunk` its own weights."""
    trunk_rate: PositiveFloat = 1
    """The share of the boxes' learning rate at which they do."""
    keep_background: bool = False
    """Store examples of the data, against which models that start from this one learn."""
    freeze_norms: bool = False
    """Batch norms keep the initial model's statistics, as a small batch's are noisy."""
    freeze_coarse: bool = False
    """The pyramid's box layers at stride 32, which hold most of its weights, stay as they are."""
    views: PositiveInt = 1000
    """Augmented views of each image, which epochs take in turn. Not for the detr family."""
    first_view: NonNegativeInt = 0
    """Skip the views that the initial model has already learnt by heart."""
    objective: Objective = "aligned"
    near_misses: NonNegativeFloat = 0
    """The weight of a box loss for every cell of the pyramid whose box roughly fits an object."""
    voter_dropout: float = Field(default=0, ge=0, lt=1)
    """The share of the dense head's voters that is silenced in each image."""
    distillation: NonNegativeFloat = 0
    """The weight of DETR's decoder as a teacher. The classes must be COCO's, with its ids."""
    boxes: Schedule = Schedule()
    uoi: Schedule = Schedule()
    masks: Schedule = Schedule()
    keypoints: Schedule = Schedule()
    temporal: Schedule = Schedule()
    whole: Schedule = Schedule()
    """The one stage of every family but detr, whose stages are those above."""
    temporal_pairs: PositiveInt = 1000
    held_out: tuple[int, ...] = ()
    """Ids of training images to validate on, in place of the data's own validation split."""

    def stages(self) -> dict[str, Schedule]:
        """Those that have anything to train. Masks and poses learn in the stage of the boxes."""
        if self.architecture.family != "detr":
            return {"whole": self.whole}
        parts = self.architecture.parts
        joint = [self.boxes, *(getattr(self, k) for k in ("masks", "keypoints") if k in parts)]
        stages = {"boxes": self.boxes.model_copy(update={"epochs": max(s.epochs for s in joint)})}
        stages |= {name: getattr(self, name) for name in ("uoi", "temporal") if name in parts}
        return {name: schedule for name, schedule in stages.items() if schedule.epochs}

    def seconds(self, stage: str) -> float | None:
        """A stage's share of `minutes`."""
        total = sum(TIME_SHARES[name] for name in self.stages())
        return self.minutes and 60 * self.minutes * TIME_SHARES[stage] / total

    def to_bytes(self) -> bytes:
        unused = {"whole"} if self.architecture.family == "detr" else {*STAGES, "temporal_pairs"}
        values = self.model_dump(exclude=unused)
        values["architecture"] = {k: False if v is None else v for k, v in self.architecture}
        return tomli_w.dumps(_plain(values)).encode()


def _plain(value: Any) -> Any:
    """TOML has no null: a part that is off is false, and any other None is left out."""
    value = value.model_dump() if isinstance(value, Record) else value
    if isinstance(value, dict):
        return {key: _plain(own) for key, own in value.items() if own is not None}
    return value


def read_choices(recipe: str | None) -> dict[str, Any]:
    """What a TOML file, or a built-in recipe, spells out."""
    if recipe is None:
        return {}
    names = sorted(file.stem for file in BUILT_IN.glob("*.toml"))
    path = BUILT_IN / f"{recipe}.toml" if recipe in names else Path(recipe)
    try:
        choices = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError:
        raise DataError(
            f"{recipe} is neither a file nor a built-in recipe ({', '.join(names)})"
        ) from None
    except ValueError as error:
        raise DataError(f"{path} is not TOML: {error}") from None
    if choices.get("held_out") == "coco":  # the shipped models' runs share one list
        choices["held_out"] = read_choices("coco")["held_out"]
    return choices
