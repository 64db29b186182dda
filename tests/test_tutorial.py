"""The tutorial's commands, on a tiny set and with a tiny recipe."""

import json
import re
import shlex
import subprocess

import pytest

from tests.servers import Server
from tests.support import ROOT, houghnet, thorough
from tests.training.sets import scenes

TEXT = (ROOT / "docs" / "tutorial.md").read_text()
COMMANDS = "".join(re.findall(r"```sh\n(.*?)```", TEXT, re.DOTALL)).splitlines()
*UNTRAINED, TRAIN, SERVE, CURL = COMMANDS


def run(command):
    done = houghnet(*shlex.split(command.removeprefix("houghnet ")))
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory, detector):
    """After all the commands that come before training. `detector` has built the bundle."""
    folder = tmp_path_factory.mktemp("tutorial")
    (folder / "service").symlink_to(ROOT / "service")
    (folder / "photos").mkdir()
    for number, (image, _) in enumerate(scenes(12)):
        image.resize((320, 240)).save(folder / "photos" / f"{number}.jpg")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in UNTRAINED:
            run(command if " data " in command else f"{command} --size 384")
        yield folder


def test_a_photo_its_vote_maps_and_drafted_labels(folder):
    for file in ("first/*.jpg.jpg", "first/*votes0.jpg", "why-not/*votes0.jpg", "missed/*miss.jpg"):
        assert list(folder.glob(file.replace("/", "/drawn/"))), file
    assert list(folder.glob("data-check/*.jpg"))
    assert (folder / "mine" / "labels" / "train" / "0.txt").read_text()


@thorough
def test_training_on_them_and_serving_the_run(folder):
    (folder / "tiny.toml").write_text("size = 192\nboxes.epochs = 10\n")
    run(TRAIN.replace("--minutes 10", "--recipe tiny.toml"))
    report = json.loads((folder / "runs" / "mine" / "report" / "metrics.json").read_text())
    assert report["boxes"]["ap50"] > 0.5
    with Server(*shlex.split(SERVE.removeprefix("houghnet serve"))) as server:
        curl = shlex.split(CURL.replace("localhost:8000", server.url))
        assert json.loads(subprocess.check_output(curl))["model"]["name"] == "mine"
        found = server.detect(folder / "photos" / "0.jpg").json()["detections"]
        assert "person" in {detection["label"] for detection in found}
        assert server.get(found[0]["votes_url"]).is_success
