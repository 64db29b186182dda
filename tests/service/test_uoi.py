import numpy as np
import pytest
import torch

from houghnet.inference.preprocess.geometry import Resize, iou
from houghnet.inference.preprocess.images import read
from houghnet.models.checkpoint import load_checkpoint
from tests.servers import Server
from tests.support import ASTRONAUT, COFFEE, box_iou


@pytest.fixture(scope="module")
def uoi():
    with Server("--model", "coco-uoi", "--device", "cpu") as running:
        yield running


def test_a_united_detection_has_voters_and_parts(uoi):
    best = uoi.detect(ASTRONAUT, tasks="masks,keypoints").json()["detections"][0]
    assert (best["label"], "mask" in best, len(best["keypoints"])) == ("person", True, 17)
    votes = uoi.get(best["votes_url"], params={"format": "json"}).json()
    total = votes["prior"] + sum(voter["vote"] for voter in votes["voters"])
    assert 1 / (1 + np.exp(-total)) == pytest.approx(best["score"], abs=1e-3)
    assert "parts" not in votes

    parts = uoi.get(best["votes_url"], params={"format": "json", "view": "parts"}).json()["parts"]
    assert 2 <= len(parts) <= 5
    assert box_iou([*np.min(parts, axis=0)[:2], *np.max(parts, axis=0)[2:]], best["box"]) > 0.7
    pictures = [uoi.get(best["votes_url"], params={"view": v}).content for v in ("parts", "votes")]
    assert [picture[:4] for picture in set(pictures)] == [b"\x89PNG"] * 2


def test_another_model_says_that_it_has_no_parts(server):
    url = server.detect(ASTRONAUT, size=384).json()["detections"][0]["votes_url"]
    reply = server.get(url, params={"view": "parts"})
    assert (reply.status_code, "UoI model" in reply.json()["detail"]) == (422, True)


@torch.no_grad()
def test_the_served_graph_finds_what_pytorch_finds(uoi):
    photo = read(COFFEE)
    fit = Resize.plan(photo.width, photo.height, 384)
    outputs = load_checkpoint("coco-uoi")(torch.from_numpy(fit.apply(photo.pixels))[None])
    served = [row["box"] for row in uoi.detect(COFFEE, size=384, threshold=0).json()["detections"]]
    best = fit.boxes_to_original(outputs["boxes"][0, :2].numpy())
    assert iou(best, np.array(served[:5])).max(axis=1).min() > 0.9
