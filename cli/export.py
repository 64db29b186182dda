"""`houghnet export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from houghnet import workflows
from houghnet.models.spec.names import Precision
from houghnet.terminal import console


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
    workflows.export(model, out, precision, engine)
    console(stderr=True).print(f"Wrote {out}")
