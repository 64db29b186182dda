"""`houghnet export`."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from houghnet import workflows
from houghnet.models.files import exit_on_sigterm
from houghnet.models.spec.names import Precision
from houghnet.terminal import console


def export(
    model: Annotated[str, Argument(help="A shipped name or a checkpoint.")],
    out: Annotated[Path, Option(help="The bundle's folder, or with --shape a file.")],
    precision: Annotated[Precision, Option(help="int8 is for CPUs, and fp16 for GPUs.")] = "fp32",
    engine: Annotated[
        Literal["onnx", "tensorrt"],
        Option(help="tensorrt also builds engines for this machine's GPU."),
    ] = "onnx",
    shape: Annotated[
        str | None,
        Option(help="Such as 640x480: write one boxes-only .onnx file for this width and height."),
    ] = None,
) -> None:
    """Write a bundle: verified ONNX graphs that serve without torch."""
    exit_on_sigterm()
    if shape and not re.fullmatch(r"\d+x\d+", shape):
        raise BadParameter(f"--shape is a width and a height, such as 640x480, not {shape}")
    width, _, height = (shape or "").partition("x")
    workflows.export(model, out, precision, engine, (int(width), int(height)) if shape else None)
    console(stderr=True).print(f"Wrote {out}")
