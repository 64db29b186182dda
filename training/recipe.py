"""A recipe says how to train. What it leaves out follows from the data."""

import math
import statistics
import tomllib
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from houghnet.models.card import Architecture
from houghnet.models.errors import DataError
from houghnet.models.record import Record, describe
from houghnet.training.data.dataset import Dataset

BUILT_IN = Path(__file__).with_name("recipes")
SIZES = (384, 512, 640, 800)
# The defaults' budgets, in images. Together they take minutes on two cores.
VIEWS, SEEN = 450, 1400

Objective = Literal["aligned", "paper"]


class Schedule(Record):
    epochs: PositiveInt
    batch_size: PositiveInt = 4
    """Images a step, over all processes together."""
    learning_rate: PositiveFloat = 6e-4
    weight_decay: NonNegativeFloat = 0.05
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The share of the trunk's channels that is hidden from each image."""


class Recipe(Record):
    name: str
    description: str = ""
    seed: int = 0
    pretrained: bool = True
    """Start from `--init`, or the default model. False starts from the trunk alone."""
    architecture: Architecture
    size: int = Field(multiple_of=32, ge=64)
    """The long side that the model serves at by default."""
    sizes: tuple[PositiveInt, ...] = Field(min_length=1)
    """The long sides to train at."""
    views: PositiveInt
    """Augmented views of each image. Epochs take them in turn."""
    objective: Objective = "aligned"
    boxes: Schedule
    masks: Schedule
    keypoints: Schedule
    temporal: Schedule
    temporal_pairs: PositiveInt = 1000
    held_out: tuple[int, ...] = ()
    """Ids of training images to validate on, in place of the data's own validation split."""

    def to_bytes(self) -> bytes:
        return tomli_w.dumps(self.model_dump(exclude_none=True)).encode()


def read_choices(recipe: str | None) -> dict[str, Any]:
    """What a TOML file, or a built-in recipe, spells out."""
    if recipe is None:
        return {}
    names = sorted(file.stem for file in BUILT_IN.glob("*.toml"))
    path = BUILT_IN / f"{recipe}.toml" if recipe in names else Path(recipe)
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError:
        raise DataError(
            f"{recipe} is neither a file nor a built-in recipe ({', '.join(names)})"
        ) from None
    except ValueError as error:
        raise DataError(f"{path} is not TOML: {error}") from None


def complete(
    choices: dict[str, Any], data: Dataset, name: str, start: Architecture, *, on_gpu: bool
) -> Recipe:
    """Fill in what `choices` leaves out. `start` is the architecture of the initial model."""
    count, tasks = len(data.samples), data.tasks
    typical = statistics.median(max(sample.width, sample.height) for sample in data.samples)
    size = choices.get("size", next((s for s in SIZES if s >= 1.25 * typical), SIZES[-1]))
    epochs = max(math.ceil(SEEN / count), 12 if on_gpu else 4)
    fused = isinstance(plan := choices.get("architecture"), dict) and plan.get("fusion")
    defaults: dict[str, Any] = {
        "name": name,
        "architecture": {
            **start.model_dump(include={"trunk", "width", "field"}),
            "tuned_trunk": (on_gpu and not fused) or start.tuned_trunk,
            "masks": (start.masks or "region") if "masks" in tasks else None,
            "keypoints": (start.keypoints or "region") if "keypoints" in tasks else None,
            "temporal": any(sample.clip for sample in data.samples),
        },
        "size": size,
        "sizes": [size],
        "views": 1000 if on_gpu else min(math.ceil(VIEWS / count), 16),
        "boxes": {"epochs": epochs},
        "masks": {"epochs": math.ceil(epochs / 3)},
        "keypoints": {"epochs": epochs},
        "temporal": {"epochs": 2},
    }
    merged = defaults | choices
    for table, chosen in choices.items():
        if isinstance(chosen, dict) and isinstance(defaults.get(table), dict):
            # TOML has no null, so a head is turned off with false.
            off = {head: None for head in ("masks", "keypoints") if chosen.get(head) is False}
            merged[table] = defaults[table] | chosen | off
    try:
        recipe = Recipe.model_validate(merged)
    except ValidationError as error:
        raise DataError(f"bad recipe: {describe(error)}") from None
    for task in ("masks", "keypoints"):
        if getattr(recipe.architecture, task) and task not in tasks:
            raise DataError(f"the recipe trains {task}, but the data has none")
    if any(size % 32 for size in recipe.sizes):
        raise DataError(f"bad recipe: sizes must be multiples of 32, not {recipe.sizes}")
    return recipe
