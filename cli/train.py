"""`houghnet train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from houghnet.cli.evaluate import measure, show
from houghnet.cli.shared import Data, progress


def train(
    data: Data,
    out: Annotated[Path, Option(help="The run's folder, which is then a model. Repeat to resume.")],
    recipe: Annotated[str | None, Option(help="A TOML file, or a built-in name.")] = None,
    init: Annotated[str | None, Option(help="The checkpoint to start from: coco-hybrid.")] = None,
) -> None:
    """Train on your own data, export the result and score it."""
    from houghnet.export.bundling import export_beside
    from houghnet.inference import Detector
    from houghnet.training.evaluation.pictures import plot_curves
    from houghnet.training.pipeline import train
    from houghnet.training.trainer import Trainer

    leads = os.environ.get("RANK", "0") == "0"
    with progress(disable=not leads) as bars:
        trainer = Trainer(data, out, recipe, init, bars)
        train(trainer)
    if not leads:
        return
    detects = export_beside(out, trainer.say).card.tasks
    if detects:
        show(measure(Detector(out), trainer.val, out / "report"))
    plot_curves(out / "curves", out / "report" / "curves.png")
    command = "serve" if detects else "predict LABEL_MAPS --out photos"
    trainer.say(f"The report is in {out / 'report'}. Next: houghnet {command} --model {out}")
