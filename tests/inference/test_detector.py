import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from houghnet.inference import Detector
from houghnet.inference.runtime.batching import Batcher
from houghnet.models.errors import InputError
from tests.servers import wait_for
from tests.support import ASTRONAUT, CAT, COFFEE, box_iou, essence, stored_with_orientation

EVERYTHING = "boxes,masks,keypoints"


def total(votes):
    return votes.prior + sum(voter.vote for voter in votes.voters)


@pytest.mark.parametrize(
    ("photo", "label", "box"),
    [
        (ASTRONAUT, "person", (20, 15, 365, 512)),
        (COFFEE, "cup", (172, 18, 410, 305)),
        (CAT, "cat", (0, 0, 400, 300)),
    ],
)
def test_the_default_model_finds_the_subject(detector, photo, label, box):
    best = next(found for found in detector(photo).detections if found.label == label)
    assert best.score > 0.7
    assert box_iou(best.box, box) > 0.8


def test_the_model_of_votes_alone_finds_it_too():
    result = Detector("coco-votes", "cpu")(ASTRONAUT)
    best, votes = result.detections[0], result.votes(0)
    assert (best.label, best.class_id) == ("person", 1)
    assert box_iou(best.box, (20, 15, 365, 512)) > 0.6
    assert total(votes) == pytest.approx(votes.logit, abs=1e-3)
    assert votes.prior < -5


def test_the_mask_and_the_pose_are_on_the_person(detector):
    person = detector(ASTRONAUT, tasks=EVERYTHING).detections[0]
    mask = coco_mask.decode(person.mask.model_dump())
    assert mask.shape == (512, 448)
    assert mask[110, 225] == mask[400, 150] == 1  # her face and her suit
    assert mask[40, 60] == mask[60, 345] == 0  # inside her box: the flag and the wall
    joints = {joint.name: joint for joint in person.keypoints}
    assert np.hypot(joints["nose"].x - 224, joints["nose"].y - 125) < 15
    assert joints["left_eye"].x > joints["right_eye"].x
    assert joints["nose"].score > 0.5 > joints["left_ankle"].score


def test_prior_plus_votes_is_every_detections_and_joints_logit(detector):
    result = detector(ASTRONAUT, threshold=0, tasks="keypoints")
    assert len(result.detections) > 50
    cases = [(found.score, result.votes(n)) for n, found in enumerate(result) if n % 9 == 0]
    cases += [
        (joint.score, result.votes(0, joint.name)) for joint in result.detections[0].keypoints
    ]
    for score, votes in cases:
        assert total(votes) == pytest.approx(votes.logit, abs=1e-3)
        assert 1 / (1 + np.exp(-votes.logit)) == pytest.approx(score, abs=1e-3)
    assert cases[0][1].logit - cases[0][1].prior > 0.3


def test_all_orientations_give_the_same_upright_result(detector):
    photo = Image.open(ASTRONAUT)
    files = (stored_with_orientation(photo, orientation) for orientation in range(1, 9))
    first, *others = (essence(detector(f, tasks=EVERYTHING, size=384).detections) for f in files)
    assert first
    assert all(other == first for other in others)


def test_a_path_its_bytes_an_array_and_a_pillow_image_are_alike(detector):
    forms = [COFFEE, COFFEE.read_bytes(), np.asarray(Image.open(COFFEE)), Image.open(COFFEE)]
    first, *others = (essence(detector(form, size=384).detections) for form in forms)
    assert first
    assert all(other == first for other in others)


def test_an_image_gives_the_same_alone_and_among_others(detector):
    batches = []

    def session(inputs):
        batches.append(len(inputs["images"]))
        if batches == [1]:  # the first image holds the only slot until the others have queued
            wait_for(lambda: batcher.waiting == 6)
        return detector.runtime.sessions["detect"](inputs)

    def run(model, photo):
        return essence(model(photo, size=384, threshold=0.05).detections)

    batcher = Batcher(session, workers=1, max_batch=3)
    batched = Detector.from_runtime(detector.bundle, detector.runtime, batcher)
    shapes = (384, 256), (256, 384)
    photos = [Image.open(f).resize(shape) for f in (COFFEE, CAT, ASTRONAUT) for shape in shapes]
    with ThreadPoolExecutor(7) as pool:
        pool.submit(run, batched, Image.new("RGB", (384, 128)))
        wait_for(lambda: batches)
        together = list(pool.map(run, [batched] * 6, photos))
    assert batches == [1, 3, 3]
    assert together == [run(detector, photo) for photo in photos]


def test_tiles_find_a_small_object_with_its_mask_and_votes(detector):
    page = Image.new("RGB", (1400, 900), (190, 185, 175))
    page.paste(Image.open(ASTRONAUT).resize((84, 96)), (1200, 700))
    result = detector(page, tile=True, size=384, tasks="masks", classes="person")
    (person,) = result.detections
    assert box_iou(person.box, (1204, 703, 1268, 796)) > 0.6
    x, y, width, height = coco_mask.toBbox(person.mask.model_dump())
    assert box_iou(person.box, (x, y, x + width, y + height)) > 0.7
    votes = result.votes(0)
    assert total(votes) == pytest.approx(votes.logit, abs=1e-3)
    assert 1200 < votes.voters[0].x < 1284
    assert 700 < votes.voters[0].y < 796


def test_options_filter_and_limit(detector):
    found = detector(
        COFFEE, size=384, threshold=0, classes="cup,spoon", max_detections=3
    ).detections
    assert len(found) == 3
    assert {each.label for each in found} <= {"cup", "spoon"}
    assert [each.score for each in found] == sorted((each.score for each in found), reverse=True)
    assert all(each.mask is None and each.keypoints is None for each in found)
    with pytest.raises(InputError, match="explain=True"):
        detector(COFFEE, size=384, explain=False).votes(0)


def test_a_later_start_is_offline_and_imports_neither_torch_nor_telemetry(detector, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = (
        "import sys, houghnet.service.server; from houghnet.inference import Detector;"
        f"print(Detector(device='cpu')({str(CAT)!r}, size=384).detections[0].label,"
        "{'torch', 'huggingface_hub', 'openvino_telemetry'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "cat set()\n"
