import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from houghnet.inference.runtime.windows import STRIDES, windowed
from houghnet.models.heads.keypoints import RegionKeypoints
from houghnet.models.heads.masks import RegionMasks

HEIGHT, WIDTH = 608, 800


@pytest.fixture(scope="module", params=["masks", "keypoints"])
def head(request):
    torch.manual_seed(0)
    masks = request.param == "masks"
    return RegionMasks((2, 2, 2)) if masks else RegionKeypoints((2, 2, 2), 3)


def session_of(head, shapes):
    """It gives what the head's last layers see, as those start out as zeros."""

    @torch.no_grad()
    def run(inputs):
        shapes.append(inputs["stride32"].shape[2:])
        seen = []
        with head.regions.register_forward_hook(lambda *call: seen.append(call[2])):
            frames = head(
                *(torch.tensor(inputs[k]) for k in STRIDES), torch.tensor(inputs["kept"])[None]
            ).frames
        return {"features": seen[0].numpy(), "frames": frames.numpy()}

    return run


def maps(rng):
    return {
        name: rng.normal(size=(1, 2, HEIGHT // stride, WIDTH // stride)).astype(np.float32)
        for name, stride in STRIDES.items()
    }


@given(seed=st.integers(0, 1000), longest=st.sampled_from([3, 60, 250, 700]))
def test_a_window_gives_the_results_of_the_whole_map(head, seed, longest):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, (WIDTH, HEIGHT), (1 + seed % 2, 2))
    ends = (corners + rng.uniform(0, longest, corners.shape)).clip(0, (WIDTH, HEIGHT))
    inputs = maps(rng) | {"kept": np.hstack([corners, ends]).astype(np.float32)}
    session = session_of(head, [])
    whole, window = session(inputs), windowed(session)(inputs)
    for name, values in whole.items():
        np.testing.assert_allclose(window[name], values, atol=1e-3)


def test_a_small_box_gets_a_small_window(head):
    inputs = maps(np.random.default_rng(0)) | {"kept": np.float32([[400, 300, 440, 380]])}
    windowed(session_of(head, shapes := []))(inputs)
    assert shapes == [(6, 4)]
