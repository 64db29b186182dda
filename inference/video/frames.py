"""A decoded video frame as a player shows it: upright, unmirrored and with square pixels."""

from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer

from houghnet.inference.preprocess.images import Photo, Pixels

MAX_FRAME_PIXELS = 36_000_000  # 8K
PIXEL_LIMIT = {"max_pixels": str(MAX_FRAME_PIXELS)}
"""As an option of FFmpeg's."""
MAX_PIXEL_ASPECT = 8
"""A header that claims more is damaged."""


class VideoFrame(NamedTuple):
    number: int
    """From 0, counting the source's skipped and dropped frames too."""
    time: float
    """Seconds from the first frame. It always rises."""
    photo: Photo


def to_photo(frame: av.VideoFrame, long_side: int, pixel_aspect: av.AVRational | None) -> Photo:
    """Reduced if larger than twice `long_side`. `pixel_aspect` is a pixel's width over height."""
    aspect = float(pixel_aspect or 1)
    if max(aspect, 1 / aspect) > MAX_PIXEL_ASPECT:
        aspect = 1
    # As in a browser, one side grows and neither shrinks.
    size = round(frame.width * max(aspect, 1)), round(frame.height / min(aspect, 1))
    factor = max(1, max(size) // (2 * long_side))
    width, height = (max(1, side // factor) for side in size)
    stored = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    # `frame.side_data` would make a reference cycle, and so keep the frame until a collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    a, b, _, c, d = (
        np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    )
    pixels: Pixels = np.asarray(stored, np.uint8)
    if abs(b) > abs(a):  # a player shows (x, y) at (ax + cy, bx + dy)
        pixels, size, a, d = pixels.swapaxes(0, 1), size[::-1], c, b
    return Photo(np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]), *size)
