"""`train`, `evaluate` and `export`, which the commands of those names call.

Each imports what it needs when it is called, since `import houghnet` must not load torch.
"""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from houghnet.models.errors import HoughNetError
from houghnet.models.extras import extras_named
from houghnet.models.spec.names import DEFAULT_MODEL, Augment, Device, Precision
from houghnet.terminal import console, progress

if TYPE_CHECKING:
    from houghnet.inference import Detector
    from houghnet.training.data.dataset import Dataset
    from houghnet.training.evaluation.evaluate import Evaluation


@extras_named(HoughNetError)
def train(
    data: str | Path,
    out: str | Path,
    recipe: str | Path | None = None,
    init: str | Path | None = None,
    minutes: float | None = None,
) -> Evaluation | None:
    """Train on `data`, export the model beside its checkpoint in `out`, and score it.

    `out` is then a model, and the same call resumes. Returns the scores on the validation images,
    or None for a generator and in all but the first process of a distributed run.
    """
    # Read as torch is imported. Spinning threads nearly stall a step when another job holds a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from houghnet.export.bundling import export_beside
    from houghnet.inference import Detector
    from houghnet.training import pipeline
    from houghnet.training.evaluation.pictures import plot_curves
    from houghnet.training.trainer import Trainer

    out = Path(out)
    recipe, init = (str(name) if name else None for name in (recipe, init))
    with progress(disable=not is_main_process()) as bars:
        trainer = Trainer(Path(data), out, recipe, init, bars, minutes)
        pipeline.train(trainer)
    if not is_main_process():
        return None
    detects = export_beside(out, trainer.say).card.tasks
    evaluation = _score(Detector(out), trainer.val, out / "report") if detects else None
    plot_curves(out / "curves", out / "report" / "curves.png")
    return evaluation


@extras_named(HoughNetError)
def evaluate(
    data: str | Path,
    model: str | Path | Detector = DEFAULT_MODEL,
    out: str | Path | None = None,
    *,
    size: int | None = None,
    augment: Augment = "none",
    device: Device = "auto",
    precision: Precision | None = None,
) -> Evaluation:
    """COCO AP and LRP for each task and class: see `summary()`. `out` also gets the report."""
    from houghnet.inference import Detector
    from houghnet.training.data.audit import Audit
    from houghnet.training.data.splits import read_for_evaluation

    audit = Audit()
    dataset = read_for_evaluation(Path(data), audit)
    audit.raise_errors()
    for line in audit.summary():
        console(stderr=True).print(line)
    detector = model if isinstance(model, Detector) else Detector(model, device, precision)
    return _score(detector, dataset, Path(out) if out else None, size=size, augment=augment)


@extras_named(HoughNetError)
def export(
    model: str | Path,
    out: str | Path,
    precision: Precision = "fp32",
    engine: Literal["onnx", "tensorrt"] = "onnx",
    shape: tuple[int, int] | None = None,
) -> Path:
    """Write a bundle of verified ONNX graphs to `out`, and return that path.

    With `shape`, a width and a height, `out` is instead one boxes-only graph of that input.
    """
    from houghnet.export import bundling
    from houghnet.inference import Detector
    from houghnet.inference.runtime.bundle import ENGINES
    from houghnet.inference.runtime.devices import choose_device

    out, say = Path(out), console(stderr=True).print
    if shape:
        from houghnet.export.standalone import export_standalone

        if engine == "tensorrt":
            raise HoughNetError("TensorRT engines are built for a bundle: leave out the shape")
        export_standalone(model, out, precision, *shape)
        return out
    if engine == "tensorrt":
        choose_device("tensorrt")
    bundling.export(model, out, precision, say)
    if engine == "tensorrt":
        say("Building TensorRT engines, which takes minutes")
        (out / ENGINES).mkdir(exist_ok=True)
        Detector(out, "tensorrt")
    return out


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _score(detector: Detector, data: Dataset, out: Path | None, **options: Any) -> Evaluation:
    from houghnet.inference.options import Options
    from houghnet.training.evaluation.evaluate import evaluate

    with progress() as bars:
        track = partial(bars.track, total=len(data.samples), description="Evaluating")
        evaluation = evaluate(detector, data, Options.parse(options), track)
    if out:
        from houghnet.training.evaluation.report import write_report

        write_report(evaluation, detector, out)
    for warning in evaluation.warnings:
        bars.console.print(f"warning: {warning}", style="yellow")
    return evaluation
