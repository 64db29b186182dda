"""`houghnet train` without its export and report, for tests that compare weights."""

import os
from pathlib import Path

import typer
from rich.progress import Progress

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
from houghnet.training.pipeline import train
from houghnet.training.trainer import Trainer


def main(data: Path = Path(), out: Path = Path(), recipe: str = "", init: str = ""):
    train(Trainer(data, out, recipe, init or None, Progress(disable=True)))


if __name__ == "__main__":
    typer.run(main)
