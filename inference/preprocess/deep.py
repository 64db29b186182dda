"""Images with more than 8 bits a sample, or with more bands than Pillow reads."""

import math
from typing import IO, Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from houghnet.models.errors import TooLargeError, UnsupportedMediaError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
COMPRESSIONS = ("NONE", "LZW", "DEFLATE", "ADOBE_DEFLATE", "PACKBITS", "ZSTD", "LZMA", "JPEG")
MAX_BYTES = 1_200_000_000
MEASURED_SIDE = 1024
MIN_CONTRAST = 0.4
"""A picture that spans less of its nominal range than this is stretched."""


class DeepTiff(ImageFile.ImageFile):
    """A TIFF that loads as 8-bit pixels, from its first three bands or its only one."""

    format = "DEEP_TIFF"

    def __init__(self, file: IO[bytes], page: tifffile.TiffPage) -> None:
        self.page = page
        super().__init__(file)

    def _open(self) -> None:
        page = self.page
        self._mode, self._size = "RGB", (page.imagewidth, page.imagelength)
        self.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)

    def load(self) -> Any:
        if self._im is None:
            picture = self._decode()
            self.im, self._mode = picture.im, picture.mode
        return Image.Image.load(self)

    def _decode(self) -> Image.Image:
        page = self.page
        try:
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        except Exception as error:  # tifffile has no one error for damaged data
            raise ValueError(error) from None
        bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        alpha = page.extrasamples[-1] if page.extrasamples else 0
        # Writers mark any fourth band so. One that is nowhere opaque is infrared or the like.
        if alpha == tifffile.EXTRASAMPLE.UNASSALPHA and bands[..., -1].max() < _opaque(bands):
            alpha = 0
        nodata = page.nodata if "GDAL_NODATA" in page.tags else None
        picture = from_bands(bands, has_alpha=bool(alpha), nodata=nodata)
        if picture.mode == "RGBA" and alpha == tifffile.EXTRASAMPLE.ASSOCALPHA:
            return Image.merge("RGBa", picture.split()).convert("RGBA")
        return picture


def open_deep_tiff(file: IO[bytes]) -> DeepTiff | None:
    """None for any other file, and for a TIFF that Pillow reads without loss."""
    file.seek(0)
    if file.read(4) not in TIFF_SIGNATURES:
        return None
    try:
        page = tifffile.TiffFile(file, name="image", offset=0).pages.first
        colours = {"MINISBLACK": 1, "RGB": 3}.get(getattr(page.photometric, "name", ""))
        plain = page.samplesperpixel == colours or page.extrasamples in ((1,), (2,))
        if not colours or (plain and page.bitspersample <= 8 and page.sampleformat == 1):
            return None
        size = max(page.nbytes, math.prod(page.chunks) * page.bitspersample // 8)
        image = DeepTiff(file, page)
    except Exception as error:  # nor for a damaged header
        raise ValueError(error) from None
    if size > MAX_BYTES:
        raise TooLargeError(f"the image's bands have more than the limit of {MAX_BYTES / 1e9} GB")
    if (compression := getattr(page.compression, "name", page.compression)) not in COMPRESSIONS:
        raise UnsupportedMediaError(
            f"a TIFF with {page.samplesperpixel} bands of {page.bitspersample} bits cannot be read"
            f" with the compression {compression}: use LZW or Deflate"
        )
    return image


def is_deep_png(image: Image.Image, file: IO[bytes]) -> bool:
    """16 bits in colour or with alpha, of which Pillow keeps only the high bytes."""
    if image.format != "PNG" or image.mode not in ("RGB", "RGBA"):
        return False
    file.seek(24)  # the header's bit depth
    return file.read(1) == b"\x10"


def read_deep_png(file: IO[bytes]) -> Image.Image:
    file.seek(0)
    bands = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if bands is None:
        raise ValueError("its 16-bit pixels cannot be decoded")
    bands[..., :3] = bands[..., 2::-1]
    return from_bands(bands, has_alpha=True)


def from_bands(
    bands: NDArray[Any], *, has_alpha: bool = False, nodata: float | None = None
) -> Image.Image:
    """[height, width, bands] of any type as an L, RGB, LA or RGBA image."""
    count = bands.shape[2]
    colours = to_8_bits(bands[..., : 3 if count >= 3 else 1], nodata)
    picture = Image.fromarray(colours if count >= 3 else colours[..., 0])
    if has_alpha and count in (2, 4):
        picture.putalpha(Image.fromarray(_scale(bands[..., -1], 0, _opaque(bands))))
    return picture


def to_8_bits(values: NDArray[Any], nodata: float | None = None) -> NDArray[np.uint8]:
    """Scale by the bits that the values fill, or stretch them if that would leave them flat."""
    if values.dtype == np.uint8:
        return values
    step = math.ceil(max(values.shape[:2]) / MEASURED_SIDE)
    sample = values[::step, ::step]
    low, high = _value_range(sample, nodata)
    if values.dtype == np.uint16 and high > 255 and not (sample % 257).any():
        return _scale(values, 0, 65535)  # 8 bits that were saved as 16
    is_unit = values.dtype.kind == "f" and high <= 1.05
    white = 1 if is_unit else 2 ** max(8, math.ceil(math.log2(max(high, 0) + 1))) - 1
    if low == high or (low >= -0.05 * white and high - low >= MIN_CONTRAST * white):
        return _scale(values, 0, white)
    return _scale(values, low, high)


def _opaque(bands: NDArray[Any]) -> int:
    return int(np.iinfo(bands.dtype).max) if bands.dtype.kind in "iu" else 1


def _value_range(sample: NDArray[Any], nodata: float | None) -> tuple[float, float]:
    """The darkest and brightest values, less faulty pixels and fill values."""
    with np.errstate(over="ignore"):
        floats = np.nan_to_num(sample.astype(np.float32), nan=-np.inf, neginf=-np.inf)
    values = cv2.medianBlur(np.ascontiguousarray(floats), 3)  # drops single pixels and lines
    levels = np.unique(values[np.isfinite(values) & (values != nodata)]).tolist() or [0.0]
    if len(levels) < 16:
        return levels[0], levels[-1]
    # One value far from all others marks a border, a gap or a saturated patch.
    span = levels[-2] - levels[1]
    low = levels[1] if levels[1] - levels[0] > span else levels[0]
    return low, levels[-2] if levels[-1] - levels[-2] > span else levels[-1]


def _scale(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """In strips, so that no float copy of the whole image is made."""
    pixels = np.empty(values.shape, np.uint8)
    rows = max(1, 2**20 // values.shape[1])
    for top in range(0, len(values), rows):
        with np.errstate(over="ignore", invalid="ignore"):
            strip = (values[top : top + rows].astype(np.float32) - black) * (255 / (white - black))
        pixels[top : top + rows] = np.nan_to_num(strip).clip(0, 255).round()
    return pixels
