"""A run's inputs, read and checked: its data, its recipe and its initial model."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from houghnet.inference.runtime.bundle import checkpoint_version
from houghnet.models.errors import DataError
from houghnet.models.spec.card import Card, find_card
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset
from houghnet.training.data.pairs import read_pairs
from houghnet.training.data.splits import hold_out, read_splits
from houghnet.training.defaults import complete, family_of
from houghnet.training.recipe import Recipe, read_choices


class Inputs(NamedTuple):
    recipe: Recipe
    init: str | None
    init_version: str
    train: Dataset
    val: Dataset


def read_inputs(
    data: Path,
    recipe: str | None,
    init: str | None,
    name: str,
    minutes: float | None,
    *,
    on_gpu: bool,
    say: Callable[[str], None],
) -> Inputs:
    choices = read_choices(recipe)
    if minutes is not None:
        choices["minutes"] = minutes
    if init and choices.get("pretrained") is False:
        raise DataError("the recipe says pretrained = false, so it cannot start from --init")
    if not init and choices.get("pretrained") is not False and family_of(choices) == "detr":
        init = DEFAULT_MODEL
    start = Card.read(find_card(init)).architecture if init else None
    paired, held = family_of(choices, start) == "generator", choices.get("held_out", ())

    audit = Audit()
    train, val = read_pairs(data, audit) if paired else read_splits(data, audit, find_val=not held)
    audit.raise_errors()
    for line in audit.summary():
        say(line)
    if val is None or held:
        train, val = hold_out(train, choices.get("seed", 0), held)
        say(f"Holding out {len(val.samples)} of the images as the validation split")
    if not paired and not any(sample.instances for sample in train.samples):
        raise DataError(f"{data} has no labelled object to train on")
    say(f"Training on {len(train.samples)} images, validating on {len(val.samples)}")
    version = checkpoint_version(find_card(init)) if init else ""
    return Inputs(complete(choices, train, name, start, on_gpu=on_gpu), init, version, train, val)
