"""What Python callers pass as images: one or many, in RGB or BGR."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from houghnet.inference.preprocess.images import ImageLike
from houghnet.models.errors import InputError

_BYTES = (bytes, bytearray, memoryview)


def as_batch(value: object) -> Iterable[object] | None:
    """The images of a list, an iterator or an array [N, H, W, 3]. None for a single image."""
    if isinstance(value, np.ndarray):
        return value if value.ndim == 4 else None
    if isinstance(value, (str, *_BYTES)) or hasattr(value, "read"):
        return None
    return value if isinstance(value, Iterable) else None


def as_image(value: Any, bgr: bool) -> ImageLike:
    """`bgr` concerns only arrays: a file or a Pillow image says what its channels are."""
    if isinstance(value, np.ndarray):
        return value[..., ::-1] if bgr and value.ndim == 3 else value
    if isinstance(value, _BYTES):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, Image.Image) or hasattr(value, "read"):
        return value
    kind = (
        "None, as OpenCV gives for what it cannot read" if value is None else type(value).__name__
    )
    raise InputError(f"an image is a path, bytes, a file, an array or a Pillow image, not {kind}")
