"""`houghnet export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from houghnet.cli.shared import console
from houghnet.models.spec.names import Precision


def export(
    model: Annotated[str, Argument(help="A shipped name or a checkpoint.")],
    out: Annotated[Path, Option(help="The bundle's folder.")],
    precision: Annotated[Precision, Option(help="int8 is for CPUs, and fp16 for GPUs.")] = "fp32",
    engine: Annotated[
        Literal["onnx", "tensorrt"],
        Option(help="tensorrt also builds engines for this machine's GPU."),
    ] = "onnx",
) -> None:
    """Write a bundle: verified ONNX graphs that serve without torch."""
    from houghnet.export.bundling import export
    from houghnet.inference import Detector
    from houghnet.inference.runtime.bundle import ENGINES
    from houghnet.inference.runtime.devices import choose_device

    say = console(stderr=True).print
    if engine == "tensorrt":
        choose_device("tensorrt")
    export(model, out, precision, say)
    if engine == "tensorrt":
        say("Building TensorRT engines, which takes minutes")
        (out / ENGINES).mkdir(exist_ok=True)
        Detector(out, "tensorrt")
    say(f"Wrote {out}")
