"""Bytes to upright 8-bit sRGB pixels. Serving, prediction and training all read images here."""

import contextlib
import io
import math
import os
import struct
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageOps, PngImagePlugin, UnidentifiedImageError

from houghnet.inference.budget import Budget
from houghnet.inference.preprocess.deep import (
    DeepTiff,
    from_bands,
    is_deep_png,
    open_deep_tiff,
    read_deep_png,
)
from houghnet.models.errors import InputError, TooLargeError, UnsupportedMediaError

Pixels = NDArray[np.uint8]
"""RGB, [height, width, 3]."""

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif"}
    | {".tif", ".tiff", ".bmp", ".gif"}
)
MAX_PIXELS = 256_000_000
# Bytes of memory for all the decodes in this process together: for files, then for pixels.
READING = Budget(400_000_000)
DECODING = Budget(1_600_000_000)

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error)

pillow_heif.register_heif_opener()
Image.init()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own check also covers tiles and later frames
PngImagePlugin.MAX_TEXT_CHUNK = 2**25  # also limits colour profiles, which can be megabytes


@dataclass(frozen=True)
class Photo:
    """Upright pixels, perhaps reduced, and the size of the upright original."""

    pixels: Pixels
    width: int
    height: int

    @classmethod
    def of(cls, pixels: Pixels) -> Photo:
        return cls(pixels, pixels.shape[1], pixels.shape[0])


ImageLike = bytes | IO[bytes] | str | Path | Pixels | Image.Image


def read(image: ImageLike, long_side: int | None = None) -> Photo:
    """From a file, its bytes, its path, an RGB array or a Pillow image."""
    if isinstance(image, str | Path):
        with open_file(Path(image)) as file:
            return decode(file, long_side)
    if isinstance(image, Image.Image):
        image = np.asarray(to_rgb(ImageOps.exif_transpose(image)))
    if not isinstance(image, np.ndarray):
        return decode(image, long_side)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"an array must be RGB uint8 [H, W, 3], not {image.dtype} {image.shape}")
    return Photo.of(np.ascontiguousarray(image))


def decode(data: bytes | IO[bytes], long_side: int | None = None) -> Photo:
    """Decode the first frame. A large image is reduced, but never below `long_side`."""
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    with _opened(file) as image:
        size = image.size
        if long_side and max(size) >= 2 * long_side:
            width, height = (math.ceil(side * long_side / max(size)) for side in size)
            image.draft("RGB", (width, height))  # JPEG alone can skip the detail
        with DECODING.hold(_decoding_bytes(image, file)):
            drafted = image.size
            rgb = to_rgb(_load(image, file))
            if image.size != drafted:  # TIFF turns itself upright as it loads
                size = image.size
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            factor = max(rgb.size) // long_side if long_side else 1
            if factor > 1:
                rgb = rgb.resize(
                    [math.ceil(side / factor) for side in rgb.size], Image.Resampling.BOX
                )
            if orientation in _UPRIGHT:
                rgb = rgb.transpose(_UPRIGHT[orientation])
            pixels = np.asarray(rgb)
            image.close()
    return Photo(pixels, *(size[::-1] if orientation in (5, 6, 7, 8) else size))


def open_file(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def find_files(folder: Path, suffixes: Container[str] = SUFFIXES) -> list[Path]:
    """The images in and below `folder`, in order. Links are followed, and hidden files skipped."""

    def walk(here: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
        real = here.resolve()
        if any(parent.is_relative_to(real) for parent in parents):
            return  # a link that leads back up
        _, folders, files = next(os.walk(here), ("", [], []))
        for name in folders:
            if not name.startswith("."):
                yield from walk(here / name, (*parents, real))
        paths = (here / name for name in files if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in suffixes)

    return sorted(walk(folder, ()))


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with path.open("rb") as file, _opened(file) as image:
        if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
            return image.size  # TIFF's size is upright already, and PNG would decode to look
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def to_rgb(image: Image.Image) -> Image.Image:
    """Any mode to 8-bit RGB. What is transparent shows white, as it does in a viewer."""
    if image.mode.startswith("I") or image.mode == "F":
        return from_bands(np.asarray(image)[..., None]).convert("RGB")
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page
    return image if image.mode == "RGB" else image.convert("RGB")


def _decoding_bytes(image: Image.Image, file: IO[bytes]) -> int:
    frame = 4 * image.width * image.height
    if isinstance(image, DeepTiff):
        return image.page.nbytes + 2 * frame
    if image.format in ("WEBP", "AVIF", "HEIF") or is_deep_png(image, file):
        return 4 * frame  # these codecs hold whole frames beside Pillow's
    return frame if image.mode == "RGB" else 3 * frame


def _load(image: Image.Image, file: IO[bytes]) -> Image.Image:
    try:
        image.load()
    except OSError:
        if image.format in ("JPEG", "MPO") and (whole := _unterminated_jpeg(image, file)):
            return whole
        raise
    return read_deep_png(file) if is_deep_png(image, file) else image


def _unterminated_jpeg(image: Image.Image, file: IO[bytes]) -> Image.Image | None:
    """Some cameras omit the end marker. If nothing else is missing, padding changes no pixel."""
    file.seek(0)
    data = file.read().removesuffix(b"\xff")
    end = b"\xff\xd9" if image.info.get("progressive") else b""  # only these wait for it
    first, second = (
        Image.open(io.BytesIO(data + padding * 8 + end), formats=["JPEG"])
        for padding in (b"\x00\x00", b"\xb6\xed")
    )
    if (scale := round(first.width / image.width)) > 1:  # reduce them as `image` was
        for copy in (first, second):
            copy.draft("RGB", (max(1, copy.width // scale), max(1, copy.height // scale)))
    return None if ImageChops.difference(first, second).getbbox(alpha_only=False) else first


@contextlib.contextmanager
def _opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """Read the header, and turn whatever goes wrong with the file into an error that says so."""
    too_large = f"the image has more than the limit of {MAX_PIXELS // 10**6} megapixels"
    length = file.seek(0, io.SEEK_END)
    if not length:
        raise InputError("the image is empty: it has 0 bytes")
    try:
        with READING.hold(length), open_deep_tiff(file) or Image.open(file, "r", FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise TooLargeError(f"{too_large}: it is {image.width}x{image.height}")
            yield image
    except UnidentifiedImageError:
        raise UnsupportedMediaError(
            f"the file is not an image, or not in a supported format ({', '.join(FORMATS)})"
        ) from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise TooLargeError(too_large) from None
    except _DAMAGE as error:
        raise InputError(f"the image is damaged: {error}") from None
