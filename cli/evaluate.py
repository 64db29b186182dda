"""`houghnet eval`."""

import json as json_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from houghnet import workflows
from houghnet.cli.shared import Augment, Data, DeviceOption, Model, PrecisionOption, Size
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.terminal import console

if TYPE_CHECKING:
    from houghnet.training.evaluation.evaluate import Evaluation

COLUMNS = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "precision": "P",
    "recall": "R",
    "lrp": "LRP",
    "lrp_localisation": "loose",
    "lrp_false_positives": "false",
    "lrp_misses": "missed",
}
COLUMNS_3D = {"ap": "AP", "aos": "AOS", "bev_ap": "bird's-eye AP"}


def evaluate(
    data: Data,
    model: Model = DEFAULT_MODEL,
    json: Annotated[bool, Option("--json", help="Print JSON, not tables.")] = False,
    out: Annotated[Path | None, Option(help="Also save the report here.")] = None,
    size: Size = None,
    augment: Augment = "none",
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
) -> None:
    """COCO AP, precision, recall and LRP, for each task and class."""
    evaluation = workflows.evaluate(
        data, model, out, size=size, augment=augment, device=device, precision=precision
    )
    if json:
        print(json_module.dumps(evaluation.summary()))
    else:
        show(evaluation)


def show(evaluation: Evaluation) -> None:
    from rich.table import Table

    for task, (overall, classes) in evaluation.figures().items():
        columns = COLUMNS_3D if task == "boxes3d" else COLUMNS
        table = Table(task, *columns.values(), box=None)
        for name, figures in [*classes.items(), ("all", overall)]:
            cells = ("-" if figures[key] is None else f"{figures[key]:.3f}" for key in columns)
            table.add_row(name, *cells, style="bold" if figures is overall else None)
        console().print(table, "")
