"""`houghnet eval`."""

import json as json_module
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from houghnet.cli.shared import DeviceOption, Model, PrecisionOption, Size, console, progress
from houghnet.models.names import DEFAULT_MODEL

if TYPE_CHECKING:
    from houghnet.inference import Detector
    from houghnet.training.data.dataset import Dataset
    from houghnet.training.evaluation import Evaluation

COLUMNS = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "lrp": "LRP",
    "lrp_localisation": "loose",
    "lrp_false_positives": "false",
    "lrp_misses": "missed",
}


def evaluate(
    data: Annotated[
        Path, Option(help="A COCO JSON, a YOLO data.yaml, or a VOC, MOT or VID folder.")
    ],
    model: Model = DEFAULT_MODEL,
    json: Annotated[bool, Option("--json", help="Print JSON, not tables.")] = False,
    out: Annotated[Path | None, Option(help="Also save plots and the worst images here.")] = None,
    size: Size = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
) -> None:
    """COCO AP and LRP, for each task and class."""
    from houghnet.inference import Detector
    from houghnet.training.data.audit import Audit
    from houghnet.training.data.splits import read_for_evaluation

    audit = Audit()
    dataset = read_for_evaluation(data, audit)
    audit.raise_errors()
    for line in audit.summary():
        console(stderr=True).print(line)
    evaluation = measure(Detector(model, device, precision), dataset, size, out)
    if json:
        print(json_module.dumps(evaluation.summary()))
    else:
        show(evaluation)


def measure(
    detector: "Detector", data: "Dataset", size: int | None, out: Path | None
) -> "Evaluation":
    from houghnet.training.evaluation import evaluate

    with progress() as bars:
        track = partial(bars.track, total=len(data.samples), description="Evaluating")
        evaluation = evaluate(detector, data, size, track)
    if out:
        from houghnet.training.report import write_report

        write_report(evaluation, out)
    for warning in evaluation.warnings:
        bars.console.print(f"warning: {warning}", style="yellow")
    return evaluation


def show(evaluation: "Evaluation") -> None:
    from rich.table import Table

    for task, scores in evaluation.scores.items():
        table = Table(task, *COLUMNS.values(), box=None)
        for name, figures in [*scores.classes.items(), ("all", scores.overall)]:
            cells = ("-" if figures[key] is None else f"{figures[key]:.3f}" for key in COLUMNS)
            table.add_row(name, *cells, style="bold" if figures is scores.overall else None)
        console().print(table, "")
