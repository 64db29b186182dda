import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from houghnet.inference.preprocess.images import Photo
from houghnet.inference.preprocess.tiling import MAX_TILES, tiles


@given(st.integers(801, 8000), st.integers(1, 8000), st.booleans())
def test_tiles_cover_the_photo_and_overlap(long, other, turned):
    size = (other, long) if turned else (long, other)
    photo = Photo.of(np.broadcast_to(np.uint8(0), (size[1], size[0], 3)))
    resizes = [resize for resize, _ in tiles(photo, 800)]
    assert 2 <= len(resizes) <= MAX_TILES
    for axis, length in enumerate(size):
        starts, side = sorted({r.origin[axis] for r in resizes}), resizes[0].original[axis]
        assert (starts[0], starts[-1] + side) == (0, length)
        assert np.diff(starts).max(initial=-800) <= side - 150


def test_tiles_are_batched(detector, monkeypatch):
    monkeypatch.setattr(detector.batcher, "on_batch", (sizes := []).append)
    length = 320 * (detector.runtime.capacity + 2)
    detector(np.zeros((128, length, 3), np.uint8), size=384, tile=True)
    assert max(sizes) > 1
