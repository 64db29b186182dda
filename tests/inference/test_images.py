import struct
import threading
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from houghnet.inference.budget import Budget
from houghnet.inference.preprocess.images import decode, read, upright_size
from houghnet.models.errors import InputError, TooLargeError, UnsupportedMediaError
from tests.support import CAT, encoded, stored_with_orientation

PHOTO = Image.open(CAT).resize((90, 60))
GREY = PHOTO.convert("L")
FILES = [
    encoded(PHOTO, name) for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
]


def difference(data, expected):
    return np.abs(decode(data).pixels.astype(int) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(orientation, file_format, tmp_path):
    data = stored_with_orientation(PHOTO, orientation, file_format)
    (tmp_path / "photo").write_bytes(data)
    assert difference(data, PHOTO) < 5
    small = decode(data, 20)
    assert (small.width, small.height) == upright_size(tmp_path / "photo") == PHOTO.size
    assert 20 <= small.pixels.shape[1] < 45
    assert small.pixels.shape[0] < small.pixels.shape[1]


@pytest.mark.parametrize(
    ("image", "file_format", "twin"),
    [
        (PHOTO.convert("RGBA"), "PNG", PHOTO),
        (PHOTO.quantize(), "GIF", PHOTO.quantize()),
        (PHOTO.convert("CMYK"), "TIFF", PHOTO),
        (PHOTO.convert("CMYK"), "JPEG", PHOTO),
        (GREY.convert("LA"), "PNG", GREY),
        (GREY.convert("1"), "PNG", GREY.convert("1")),
        (Image.fromarray(np.asarray(GREY, np.uint16) * 257), "PNG", GREY),
        (Image.fromarray(np.asarray(GREY, np.uint16) * 16), "TIFF", GREY),
        (Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF", GREY),
    ],
)
def test_a_colour_mode_matches_its_rgb_twin(image, file_format, twin):
    assert difference(encoded(image, file_format), twin) < (4 if file_format == "JPEG" else 0.5)


def test_what_is_transparent_shows_white():
    assert (decode(encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0)))).pixels == 255).all()


def test_a_huge_image_is_refused_from_its_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 17_000, 17_000, 8, 2, 0, 0, 0)
    data = FILES[1][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[1][33:]
    with pytest.raises(TooLargeError, match="256 megapixels"):
        decode(data)


@pytest.mark.parametrize(
    ("data", "kind", "cause"),
    [
        (b"", InputError, "0 bytes"),
        (b"%PDF-1.7", UnsupportedMediaError, "not an image"),
        (encoded(PHOTO, "EPS"), UnsupportedMediaError, "not an image"),
        (FILES[0][:1200], InputError, "damaged.*truncated"),
        (np.zeros((4, 4)), InputError, "RGB uint8"),
        ("missing.jpg", InputError, "cannot be read"),
    ],
    ids=["empty", "pdf", "eps", "truncated", "floats", "missing"],
)
def test_bad_input_names_its_cause(data, kind, cause):
    with pytest.raises(kind, match=cause):
        read(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", range(len(FILES)))
@given(
    changes=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3)
)
def test_a_corrupted_file_decodes_or_is_the_users_fault(number, changes):
    data = bytearray(FILES[number])
    for place, value in changes:
        data[place] = value
    try:
        pixels = decode(bytes(data), 64).pixels
    except InputError:
        return
    assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)


def test_a_budget_holds_back_what_does_not_fit_but_not_a_trifle():
    budget, entered = Budget(1000), threading.Event()

    def large():
        with budget.hold(5000):
            entered.set()

    with budget.hold(600):
        threading.Thread(target=large).start()
        assert not entered.wait(0.1)
        with budget.hold(5):
            assert not entered.is_set()
    assert entered.wait(10)
