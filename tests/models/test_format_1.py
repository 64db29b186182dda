"""The weights that release 0.3.0 shipped, as that release ran them. They are in git's history."""

import io
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from houghnet.export.graphs import graphs_of
from houghnet.models.checkpoint import load_checkpoint
from tests.support import ASTRONAUT, ROOT

RELEASE = "bdeefe4"
EXPECTED = {
    "coco-hybrid": "2.651 -0.874 -1.197 18.763 13.383 363.434 447.899 -0.803 240.937 303.49",
    "coco-uoi": "2.673 -0.656 -0.978 14.907 9.053 369.477 451.724 -0.977 242.335 306.197",
    "coco-votes": "1.977 -0.984 -1.593 4.785 16.601 368.413 447.443 -0.982 259.794 315.106",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    command = ["git", "archive", f"{RELEASE}:models/shipped"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder


@torch.no_grad()
def figures(folder, name):
    """The best three logits and the best box, its mask's mean logit and its pose's mean point."""
    shutil.copy(folder / f"{name}.json", folder / "card.json")
    graphs = graphs_of(load_checkpoint(folder))
    found = graphs["detect"](torch.from_numpy(np.array(Image.open(ASTRONAUT))[None, :448, :384]))
    inputs = *(found[f"stride{stride}"] for stride in (8, 16, 32)), found["boxes"][0, :1]
    parts = [
        (found["priors"] + found["votes"])[0, :3],
        found["boxes"][0, 0],
        graphs["masks"](*inputs)["logits"].mean()[None],
        graphs["keypoints"](*inputs)["points"][0].mean(dim=0),
    ]
    return torch.cat(parts).tolist()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_checkpoint_gives_what_its_release_gave(stored, name):
    expected = [float(figure) for figure in EXPECTED[name].split()]
    assert figures(stored, name) == pytest.approx(expected, abs=0.01)
