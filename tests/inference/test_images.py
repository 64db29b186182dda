import io
import struct
import threading
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from houghnet.inference.budget import Budget
from houghnet.inference.preprocess.images import decode, find_files, read, upright_size
from houghnet.models.errors import InputError, TooLargeError, UnsupportedMediaError
from tests.support import CAT, SHARED, encoded, needs_shared, stored_with_orientation

PHOTO = Image.open(CAT).resize((90, 60))
GREY = PHOTO.convert("L")
FILES = [
    encoded(PHOTO, name) for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
]
FULL = np.asarray(ImageOps.autocontrast(PHOTO, cutoff=2, preserve_tone=True))
FULL_GREY = np.asarray(ImageOps.autocontrast(GREY, cutoff=2))


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def png(values):
    return cv2.imencode(".png", values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()


FILES += [tiff(FULL * np.uint16(8), compression="lzw"), png(FULL * np.uint16(8))]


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


@pytest.mark.parametrize(
    ("black", "white", "dtype", "fault", "where"),
    [
        (0, 4095, "u2", 65535, np.s_[30, 40]),
        (0, 4095, "u2", 65535, np.s_[:, 40]),
        (0, 1023, "u2", 65535, np.s_[20:26, 20:26]),
        (0, 1, "f4", 1.02, np.s_[30, 40]),
        (0, 1, "f8", np.nan, np.s_[:9]),
        (0, 1, "f2", np.inf, np.s_[30, 40]),
        (29300, 30800, "u2", 0, np.s_[:9]),
        (18, 37, "f4", -9999, np.s_[:, :9]),
        (-1000, 400, "i2", 30000, np.s_[30, 40]),
    ],
)
@pytest.mark.parametrize("twin", [FULL_GREY, FULL], ids=["grey", "colour"])
def test_a_deep_image_keeps_its_contrast_whatever_its_faults(
    twin, black, white, dtype, fault, where
):
    values = (black + twin / 255 * (white - black)).astype(dtype)
    values[where] = fault
    sound = np.ones(twin.shape[:2], bool)
    sound[where] = False
    expected = np.asarray(Image.fromarray(twin).convert("RGB"), int)
    for data in [tiff(values, photometric="rgb" if twin.ndim == 3 else None, compression="lzw")] + (
        [png(values)] if dtype == "u2" else []
    ):
        assert np.abs(decode(data).pixels - expected)[sound].mean() < 3


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("gain", [np.uint8(1), np.uint16(8)])
@pytest.mark.parametrize(("photometric", "bands"), [("minisblack", 4), ("rgb", 4), ("rgb", 8)])
def test_a_tiff_of_many_bands_shows_its_first_three(photometric, bands, gain, planar, tmp_path):
    values = np.rot90(np.dstack([FULL] + [FULL_GREY] * (bands - 3)) * gain)
    data = tiff(
        values if planar == "contig" else values.transpose(2, 0, 1),
        photometric=photometric,
        planarconfig=planar,
        extrasamples=[0] * (bands - (3 if photometric == "rgb" else 1)),
        extratags=[(274, "H", 1, 6)],
    )
    (tmp_path / "aerial.tif").write_bytes(data)
    assert difference(data, Image.fromarray(FULL)) < 1
    assert upright_size(tmp_path / "aerial.tif") == PHOTO.size


def test_a_deep_fourth_band_is_alpha_only_if_it_is_opaque_somewhere():
    values = np.dstack([FULL, FULL_GREY]) * np.uint16(8)
    assert difference(tiff(values), Image.fromarray(FULL)) < 1
    values[:30, :, 3], values[30:, :, 3] = 0, 65535
    pixels = decode(tiff(values)).pixels
    assert (pixels[:30] == 255).all()
    assert np.abs(pixels[30:] - FULL[30:].astype(int)).max() <= 1


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
@pytest.mark.parametrize("long_side", [None, 20])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options, long_side):
    for quality in range(70, 90):  # whether the decoder reads ahead depends on the last bytes
        data = encoded(PHOTO, "JPEG", quality=quality, **options)
        for cut in (1, 2):
            assert (decode(data[:-cut], long_side).pixels == decode(data, long_side).pixels).all()
    for cut in (60, 200, 500):
        with pytest.raises(InputError, match="damaged"):
            decode(data[:-cut])


def test_a_large_colour_profile_is_ignored():
    assert difference(encoded(PHOTO, icc_profile=bytes(5_000_000)), PHOTO) == 0


@needs_shared
def test_real_deep_files_match_their_plain_twin():
    media = SHARED / "cases" / "media"
    for file in [*media.glob("grey_*"), *media.glob("thermal_*")]:
        assert difference(file.read_bytes(), Image.open(media / "grey_plain.png")) < 2, file


def test_linked_folders_are_searched_but_not_in_circles(tmp_path):
    for name in ("photos/a.jpg", "photos/.cache/b.jpg", "pool/c.JPG", "pool/d.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for link, target in {"photos/day": "pool", "pool/back": "photos", "pool/up": "."}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    photos = tmp_path / "photos"
    assert find_files(photos) == [photos / "a.jpg", photos / "day" / "c.JPG"]


def test_what_is_transparent_shows_white():
    assert (decode(png(np.zeros((4, 4, 4), np.uint16))).pixels == 255).all()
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
