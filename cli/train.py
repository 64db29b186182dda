"""`houghnet train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from houghnet.cli.evaluate import measure, show
from houghnet.cli.shared import progress


def train(
    data: Annotated[
        Path, Option(help="A COCO JSON, a YOLO data.yaml, or a VOC, MOT or VID folder.")
    ],
    out: Annotated[Path, Option(help="The run's folder, which is then a model. Repeat to resume.")],
    recipe: Annotated[str | None, Option(help="A TOML file, or a built-in name.")] = None,
    init: Annotated[str | None, Option(help="The checkpoint to start from: coco-hybrid.")] = None,
) -> None:
    """Train on your own data, export the result and score it."""
    from houghnet.export.bundling import export
    from houghnet.inference import Detector
    from houghnet.inference.bundle import BESIDE_CHECKPOINT
    from houghnet.inference.runtime import choose_device, default_precision
    from houghnet.training.pictures import plot_curves
    from houghnet.training.pipeline import train
    from houghnet.training.workshop import Workshop

    leads = os.environ.get("RANK", "0") == "0"
    with progress(disable=not leads) as bars:
        shop = Workshop(data, out, recipe, init, bars)
        train(shop)
    if not leads:
        return
    precision = default_precision(out, choose_device("auto"))
    export(out, out / BESIDE_CHECKPOINT, precision, shop.say)
    show(measure(Detector(out), shop.val, None, out / "report"))
    plot_curves(out / "curves", out / "report" / "curves.png")
    shop.say(f"The report is in {out / 'report'}. Next: houghnet serve --model {out}")
