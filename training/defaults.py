"""What a recipe leaves out follows from the data, the device and the initial model."""

import math
import statistics
from typing import Any

from pydantic import ValidationError

from houghnet.models.backbones.detr import CATEGORIES
from houghnet.models.errors import DataError
from houghnet.models.spec.architectures import AnyArchitecture, DetrArchitecture
from houghnet.models.spec.record import describe
from houghnet.training.data.dataset import Dataset
from houghnet.training.recipe import SIZES, STAGES, Recipe

Choices = dict[str, Any]

# The budgets, in images. Together they take minutes on two cores.
SEEN = {512: 1200, 640: 750, 800: 500}
"""By the largest size that each holds for."""
SHORT_RUN = {"mosaic": 0, "scales": (0.9, 1.1), "freeze_coarse": True, "near_misses": 2}
"""With so few steps, images should look as they will when served, and a step should be quick."""
SEEN_WHOLE = 2400
NEW_HEAD = {"head": "pyramid", "edge_attention": True, "width": 96}
ADAPTER_RANK = 32
OBJECT_SIDE = 64
"""Nine objects in ten should be this large, in the network's pixels, for photos to be reduced."""
SMALLEST_HOST = 160
OFF = {"detr": ("masks", "keypoints", "uoi"), "paper": ("keypoints",), "generator": ("field",)}
"""TOML has no null, so these parts are turned off with false."""


def family_of(choices: Choices, start: AnyArchitecture | None = None) -> str:
    config = choices.get("architecture")
    chosen = config.get("family") if isinstance(config, dict) else None
    if start and chosen not in (None, start.family):
        raise DataError(f"the recipe's family is {chosen}, but the initial model's {start.family}")
    return str(chosen or (start.family if start else "detr"))


def complete(
    choices: Choices, data: Dataset, name: str, start: AnyArchitecture | None, *, on_gpu: bool
) -> Recipe:
    """Fill in what `choices` leaves out. `start` is the architecture of the initial model."""
    family = family_of(choices, start)
    if unused := choices.keys() & ({"whole"} if family == "detr" else set(STAGES)):
        tables = ", ".join(STAGES) if family == "detr" else "whole"
        raise DataError(f"bad recipe: the {family} family has no [{min(unused)}], but {tables}")
    for_speed = family == "detr" and not on_gpu and "keypoints" not in data.tasks
    size = choices.get("size", _size(data, for_speed=for_speed))
    defaults: Choices = {"name": name, "size": size, "sizes": [size]}
    if family == "detr":
        assert start is None or isinstance(start, DetrArchitecture)
        defaults |= _on_detr(choices, data, size, start, on_gpu)
    else:
        defaults |= _whole(family, data, start, on_gpu)
    merged = defaults | choices
    for table, chosen in choices.items():
        if isinstance(chosen, dict) and isinstance(defaults.get(table), dict):
            off = {part: None for part in OFF.get(family, ()) if chosen.get(part) is False}
            merged[table] = defaults[table] | chosen | off
    try:
        recipe = Recipe.model_validate(merged)
    except ValidationError as error:
        raise DataError(f"bad recipe: {describe(error)}") from None
    _check(recipe, data, start)
    return recipe


def _size(data: Dataset, *, for_speed: bool) -> int:
    """A little above the photos' own, or `for_speed` the least that leaves most objects large."""
    long_sides = [max(sample.width, sample.height) for sample in data.samples]
    wanted = 1.25 * statistics.median(long_sides)
    shares = [
        math.sqrt((x2 - x1) * (y2 - y1)) / long_side
        for sample, long_side in zip(data.samples, long_sides, strict=True)
        for x1, y1, x2, y2 in (instance.box for instance in sample.instances)
    ]
    small = sorted(shares)[len(shares) // 10] if for_speed and shares else 0
    enough = (size for size in SIZES if size >= wanted or size * small >= OBJECT_SIDE)
    return next(enough, SIZES[-1])


def _on_detr(
    choices: Choices, data: Dataset, size: Any, start: DetrArchitecture | None, on_gpu: bool
) -> Choices:
    seen = next((n for most, n in SEEN.items() if size in range(most + 1)), min(SEEN.values()))
    tasks, epochs = data.tasks, max(math.ceil(seen / len(data.samples)), 24 if on_gpu else 1)
    chosen = table if isinstance(table := choices.get("architecture"), dict) else {}
    base = start or DetrArchitecture.model_validate(NEW_HEAD)
    uoi = chosen.get("uoi", base.uoi) not in (None, False)
    tuned = chosen.get("tuned_trunk", base.tuned_trunk)
    chosen_epochs = boxes.get("epochs") if isinstance(boxes := choices.get("boxes"), dict) else None
    adapts = on_gpu and bool(start) and not (tuned or chosen_epochs == 0 or chosen.get("fusion"))
    rank = chosen.get("adapter_rank", base.adapter_rank or ADAPTER_RANK * adapts)
    head = "single-level" if choices.get("objective") == "paper" else base.head
    new_head = chosen.get("head", head) != base.head
    edges = chosen.get("head") == "pyramid" if new_head else base.edge_attention
    same_head = not new_head and chosen.get("edge_attention", edges) == edges
    short = {"learning_rate": 1.5e-3, "dropout": 0}  # so few steps do not overfit
    schedule = {"epochs": epochs} | ({"batch_size": 16} if on_gpu else short)
    is_short = not on_gpu and chosen_epochs is None and "minutes" not in choices
    return {
        **(SHORT_RUN if is_short and start and same_head else {}),
        "architecture": {
            **base.model_dump(include={"trunk", "width", "field", "uoi"}),
            "head": head,
            "edge_attention": edges,
            "tuned_trunk": tuned,
            "adapter_rank": rank,
            "masks": (base.masks or "region") if "masks" in tasks else None,
            "keypoints": (base.keypoints or "region") if "keypoints" in tasks else None,
            "temporal": any(sample.clip for sample in data.samples) and not uoi,
        },
        "train_trunk": not start or tuned or adapts or rank != base.adapter_rank,
        "freeze_norms": bool(start) and same_head,
        **dict.fromkeys(("boxes", "masks", "keypoints"), schedule),
        "uoi": schedule | {"epochs": math.ceil(epochs / 2) * uoi},
        "temporal": schedule | {"epochs": 1, "learning_rate": 4e-4},
    }


def _whole(family: str, data: Dataset, start: AnyArchitecture | None, on_gpu: bool) -> Choices:
    config: Choices = start.model_dump() if start else {"family": family}
    tasks = data.tasks
    if family == "paper":
        config |= {"masks": "masks" in tasks, "boxes3d": "boxes3d" in tasks, "temporal": False}
        config["keypoints"] = (
            (config.get("keypoints") or "voting") if "keypoints" in tasks else None
        )
    epochs = max(math.ceil(SEEN_WHOLE / len(data.samples)), 24 if on_gpu else 4)
    whole = {"epochs": epochs, "batch_size": 8, "learning_rate": 2e-3}
    return {"architecture": config, "whole": whole}


def _check(recipe: Recipe, data: Dataset, start: AnyArchitecture | None) -> None:
    config = recipe.architecture
    for task in config.tasks:
        if task not in data.tasks:
            raise DataError(f"the recipe trains {task}, but the data has none")
    if recipe.freeze_coarse and not start:
        raise DataError("bad recipe: freeze_coarse needs an initial model, whose weights it keeps")
    if any(size % 32 for size in recipe.sizes):
        raise DataError(f"bad recipe: sizes must be multiples of 32, not {recipe.sizes}")
    if config.family == "host" and min(recipe.size, *recipe.sizes) < SMALLEST_HOST:
        raise DataError(f"bad recipe: a host needs sizes of at least {SMALLEST_HOST}")
    if config.family == "paper" and config.temporal:
        raise DataError("bad recipe: temporal votes train only in the detr family")
    if start and getattr(start, "backbone", None) != getattr(config, "backbone", None):
        raise DataError("bad recipe: its backbone is not the initial model's")
    # Untrained weights must never pass for a model.
    if not isinstance(config, DetrArchitecture):
        if not recipe.whole.epochs:
            raise DataError("bad recipe: whole.epochs is 0, so nothing would be trained")
        return
    strange = [category.name for category in data.categories if not 0 < category.id < CATEGORIES]
    if strange and (config.fusion or recipe.distillation):
        raise DataError(
            f"fusion and distillation need COCO's class ids, and {strange[0]!r} has none"
        )
    if recipe.objective == "paper" and config.head == "pyramid":
        raise DataError('bad recipe: the paper\'s objective needs head = "single-level"')
    tuned = isinstance(start, DetrArchitecture) and (
        start.tuned_trunk or start.adapter_rank not in (0, config.adapter_rank)
    )
    if tuned and not config.tuned_trunk:
        raise DataError("bad recipe: it cannot hold the initial model's tuned trunk")
    for stage in STAGES:
        if (stage == "boxes" or getattr(config, stage)) and not getattr(recipe, stage).epochs:
            of_boxes = "head", "edge_attention", "width", "field", "adapter_rank"
            keys = of_boxes if stage == "boxes" else (stage,)
            same = start and all(getattr(start, key) == getattr(config, key) for key in keys)
            if not same or stage == "temporal":
                raise DataError(f"bad recipe: {stage}.epochs is 0, but it has no weights to keep")
