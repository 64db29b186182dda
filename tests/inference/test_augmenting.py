import math

import numpy as np
import pytest

from houghnet.inference.explain.analysis import votes_between
from houghnet.inference.forward_pass import RawDetection
from houghnet.inference.postprocess.augmenting import average_mirrored, soft_nms
from houghnet.models.errors import InputError
from tests.support import ASTRONAUT, COFFEE, box_iou, houghnet


def finding(score, box, label=0, look="plain"):
    return RawDetection(look, 0, label, score, np.array(box, np.float32))


def test_a_mirrored_twin_is_averaged_in_and_a_lone_finding_is_weakened():
    plain = [finding(0.9, [0, 50, 10, 60]), finding(0.6, [10, 0, 30, 10])]
    mirrored = [finding(0.6, [68, 0, 90, 10]), finding(0.2, [90, 50, 100, 60], label=1)]
    twin, lone = average_mirrored(plain, mirrored, 100)
    assert (twin.score, twin.box.tolist()) == (pytest.approx(0.6), [10, 0, 31, 10])
    assert lone.score == pytest.approx((0.9 + 0.1) / 2)


def test_soft_nms_weakens_by_overlap_and_keeps_the_plain_passs_voters():
    plain = [finding(0.5, [0, 0, 10, 8])]
    others = [finding(0.8, [0, 0, 10, 10], look="large"), finding(0.4, [0, 0, 10, 10], 1, "large")]
    kept = [(own.forward_pass, own.label, own.score, own.box[3]) for own in soft_nms(plain, others)]
    weakened = pytest.approx(0.5 * math.exp(-(0.8**2) / 0.5))
    assert kept == [("plain", 0, 0.8, 10), ("large", 1, 0.4, 10), ("plain", 0, weakened, 8)]


@pytest.mark.parametrize("augment", ["flip", "multiscale"])
def test_an_augmented_detection_has_its_mask_and_the_plain_passs_votes(detector, augment):
    plain = detector(ASTRONAUT, size=512, threshold=0)
    result = detector(ASTRONAUT, size=512, augment=augment, tasks="masks", threshold=0)
    best = result.detections[0]
    assert {own.box for own in result.detections[:10]} - {own.box for own in plain.detections}
    assert box_iou(best.box, plain.detections[0].box) > 0.85
    assert best.mask
    assert result.votes(0) == plain.votes(0)


def test_augment_is_for_whole_stills(detector):
    with pytest.raises(InputError, match="augment cannot be used with auxiliary"):
        detector(COFFEE, [COFFEE], augment="flip")
    with pytest.raises(InputError, match="tile cannot be used with augment"):
        detector(COFFEE, tile=True, augment="flip")


def test_the_vote_matrix_holds_each_vote_for_a_detection_once(detector, tmp_path):
    result = detector(COFFEE)
    votes = (v.vote for n in range(len(result.detections)) for v in result.votes(n).voters)
    matrix = votes_between(result, detector.card)
    assert matrix.sum() == pytest.approx(sum(vote for vote in votes if vote > 0))
    assert houghnet("analyze", COFFEE.parent, "--out", tmp_path).returncode == 0
    rows = {row.split(",")[0]: row.split(",") for row in (tmp_path / "votes.csv").open()}
    assert (rows["class"][1], float(rows["cat"][1]) > 0) == ("itself", True)
    assert (tmp_path / "votes.png").read_bytes().startswith(b"\x89PNG")
