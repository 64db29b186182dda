import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from scipy.ndimage import map_coordinates

from houghnet.inference.postprocess.masks import paste, reduced
from houghnet.inference.preprocess.geometry import Resize, canvases
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.preprocess.tiling import MAX_TILES, tiles

sides = st.integers(1, 30_000)
sizes = st.sampled_from(range(384, 801, 32))


@given(sides, sides, sizes)
def test_any_photo_fits_a_known_canvas_and_its_corners_come_back(width, height, size):
    fit = Resize.plan(width, height, size)
    assert fit.canvas in canvases([size])
    assert all(0 < filled <= side for filled, side in zip(fit.content, fit.canvas, strict=True))
    whole = np.array([[0, 0, *fit.canvas]], np.float32)
    np.testing.assert_allclose(fit.boxes_to_original(whole), [[0, 0, width, height]], rtol=1e-6)


@given(st.integers(60, 1500), st.integers(60, 1500), sizes)
def test_a_patch_is_found_where_it_was_painted(width, height, size):
    pixels = np.zeros((height, width, 3), np.uint8)
    x, y = width * 2 // 3, height // 4
    pixels[y : y + 15, x : x + 15] = 255
    fit = Resize.plan(width, height, size)
    seen = fit.apply(pixels)[: fit.content[1], : fit.content[0], 0].astype(float)
    rows, columns = np.indices(seen.shape) + 0.5
    centre = np.array([np.average(columns, weights=seen), np.average(rows, weights=seen)])
    np.testing.assert_allclose(fit.points_to_original(centre), [x + 7.5, y + 7.5], atol=0.5)


@given(st.integers(1, 1500), st.integers(1, 1500), st.sampled_from([32, 128]))
def test_the_papers_padding_centres_the_photo_on_black_and_never_enlarges(width, height, multiple):
    fit = Resize.plan(width, height, 800, multiple)
    assert max(fit.content) == min(800, max(width, height))
    assert fit.canvas == tuple(max((side | multiple - 1) + 1, 128) for side in fit.content)
    rows, columns = fit.apply(np.full((height, width, 3), 255, np.uint8))[..., 0].nonzero()
    seen = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], np.float32)
    assert np.abs(seen[0, :2] + seen[0, 2:] - fit.canvas).max() <= 1
    for box in (seen, seen + np.float32([-5, -5, 5, 5])):
        np.testing.assert_allclose(fit.boxes_to_original(box), [[0, 0, width, height]], atol=1e-3)


@given(st.integers(0, 10**6), st.integers(1, 90), st.integers(1, 90))
def test_a_pasted_mask_is_the_bilinear_enlargement(seed, width, height):
    chance = np.random.default_rng(seed)
    logits = chance.normal(chance.normal(), 1, (7, 7))
    (x1, x2), (y1, y2) = (np.sort(chance.uniform(-20, side + 20, 2)) for side in (width, height))
    ys, xs = np.indices((height, width)) + 0.5
    places = [(ys - y1) / (y2 - y1) * 7 - 0.5, (xs - x1) / (x2 - x1) * 7 - 0.5]
    expected = map_coordinates(logits, places, order=1, mode="nearest") > 0
    expected &= (xs >= x1) & (xs < x2) & (ys >= y1) & (ys < y2)

    mask = paste(logits, np.array([x1, y1, x2, y2]), width, height)
    assert mask.counts == coco_mask.encode(np.asfortranarray(expected, np.uint8))["counts"].decode()
    assert (reduced(mask, width, height) == expected).all()


@given(st.integers(900, 8000), st.integers(20, 8000), sizes)
def test_tiles_cover_the_photo_and_are_few(width, height, size):
    pixels = np.broadcast_to(np.uint8(0), (height, width, 3))
    fits = [fit for fit, _ in tiles(Photo(pixels, 2 * width, 2 * height), size)]
    assert 1 < len(fits) <= MAX_TILES
    for axis, length in enumerate((2 * width, 2 * height)):
        spans = np.array(
            sorted({(f.origin[axis], f.origin[axis] + f.original[axis]) for f in fits})
        )
        assert (spans[0, 0], spans[-1, 1]) == (0, length)
        assert (spans[1:, 0] < spans[:-1, 1]).all()
