"""`houghnet train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from houghnet import workflows
from houghnet.cli.evaluate import show
from houghnet.cli.shared import Data
from houghnet.models.files import exit_on_sigterm
from houghnet.terminal import console


def train(
    data: Data,
    out: Annotated[Path, Option(help="The run's folder, which is then a model. Repeat to resume.")],
    recipe: Annotated[str | None, Option(help="A TOML file, or a built-in name.")] = None,
    init: Annotated[str | None, Option(help="What to start from: coco-hybrid.")] = None,
    minutes: Annotated[
        float | None, Option(help="Train for this long, in place of epochs.")
    ] = None,
) -> None:
    """Train on your own data, export the result and score it."""
    exit_on_sigterm()
    if evaluation := workflows.train(data, out, recipe, init, minutes):
        show(evaluation)
    if workflows.is_main_process():
        command = "serve" if evaluation else "predict LABEL_MAPS --out photos"
        next_step = f"Next: houghnet {command} --model {out}"
        console(stderr=True).print(f"The report is in {out / 'report'}. {next_step}")
