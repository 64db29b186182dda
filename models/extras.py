"""Errors that say how to install an optional package."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from houghnet.models.errors import HoughNetError

MODULES = {
    "train": "accelerate matplotlib onnx onnx_ir onnxscript scipy tensorboardX timm tomli_w torch"
    " torchvision transformers",
    "gpu": "onnxruntime tensorrt",
    "redis": "redis",
}


def install_line(extra: str) -> str:
    """pip adds an extra to the installed package, wherever that came from."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"houghnet[{extra}]"])


@contextmanager
def extras_named(kind: type[HoughNetError]) -> Iterator[None]:
    """Raise `kind` if the block imports a module of an extra that is not installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        for extra, modules in MODULES.items():
            if module in modules.split():
                raise kind(f"{module} is not installed: run `{install_line(extra)}`") from None
        raise
