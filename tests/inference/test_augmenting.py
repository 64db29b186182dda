import csv
import math

import numpy as np
import pytest

from houghnet.cli.analyze import analyze
from houghnet.inference.explain.analysis import votes_between
from houghnet.inference.forward_pass import ForwardPass, RawDetection
from houghnet.inference.postprocess.augmenting import average_mirrored, soft_nms
from houghnet.inference.postprocess.nms import demote_duplicates
from houghnet.inference.preprocess.geometry import iou
from houghnet.models.errors import InputError
from houghnet.models.spec.card import Category
from tests.support import ASTRONAUT, COFFEE, SHARED, box_iou, essence, needs_shared


def row(score, box, label=0, name="plain"):
    outputs = {"priors": np.zeros((1, 1)), "votes": np.log([[score / (1 - score)]])}
    return RawDetection(ForwardPass(name, outputs), 0, label, score, np.array(box, np.float32))


def test_a_mirrored_twin_is_averaged_in_and_a_lone_detection_is_weakened():
    plain = [row(0.9, [0, 50, 10, 60]), row(0.6, [10, 0, 30, 10])]
    mirrored = [row(0.6, [68, 0, 90, 10]), row(0.2, [90, 50, 100, 60], label=1)]
    twin, lone = average_mirrored(plain, mirrored, 100)
    assert (twin.score, twin.box.tolist()) == (pytest.approx(0.6), [10, 0, 31, 10])
    assert lone.score == pytest.approx((0.9 + 0.1) / 2)


def test_soft_nms_weakens_by_overlap_and_keeps_the_plain_passs_voters():
    plain = [row(0.5, [0, 0, 10, 8])]
    others = [row(0.8, [0, 0, 10, 10], name="large"), row(0.4, [0, 0, 10, 10], 1, "large")]
    kept = [
        (raw.forward_pass.resize, raw.label, raw.score, raw.box[3])
        for raw in soft_nms(plain, others)
    ]
    weakened = pytest.approx(0.5 * math.exp(-(0.8**2) / 0.5))
    assert kept == [("plain", 0, 0.8, 10), ("large", 1, 0.4, 10), ("plain", 0, weakened, 8)]


def test_a_twin_is_the_best_row_of_the_object_and_not_the_closest():
    plain = [row(0.96, [40, 0, 60, 50]), row(0.01, [40, 0, 60, 46], name="weak")]
    other = [row(0.97, [40, 0, 60, 46], name="other"), row(0.01, [40, 0, 60, 50], name="other")]
    scores = [raw.score for raw in average_mirrored(plain, other, 100)]
    assert scores == pytest.approx([0.965, 0.01])
    assert soft_nms(plain, other)[0].forward_pass.resize == "plain"


def test_an_object_that_the_plain_pass_missed_keeps_the_voters_that_found_it():
    plain, large = row(0.01, [0, 0, 9, 9]), row(0.9, [0, 0, 9, 9], name="large")
    assert soft_nms([plain], [large])[0].forward_pass.resize == "large"


@needs_shared
def test_augmenting_leaves_a_confident_person_whole(detector):
    photo = SHARED / "cases" / "media" / "augment_twins.jpg"
    plain, flipped, scaled = (
        detector(photo, size=384, classes="person", augment=augment)
        for augment in ("none", "flip", "multiscale")
    )
    assert flipped.scores == pytest.approx(plain.scores, abs=0.1)
    assert scaled.votes(0).voters == plain.votes(0).voters


def test_an_object_has_one_box_above_the_threshold_whatever_its_labels():
    car, truck = row(0.9, [0, 0, 100, 50]), row(0.8, [0, 0, 100, 48], label=1)
    again, driver = row(0.7, [0, 0, 70, 50]), row(0.6, [0, 0, 70, 50], label=2)
    beside, faint = row(0.55, [30, 0, 130, 50]), row(0.45, [0, 0, 100, 50], label=3)
    found = demote_duplicates([faint, beside, driver, again, truck, car], 0.5)
    assert found[:4] == [car, driver, beside, faint]
    assert [raw.score for raw in found[4:]] == [0.4, 0.35]
    assert math.log(0.8 / 0.2) + found[4].penalty == pytest.approx(math.log(0.4 / 0.6))


def test_a_demoted_duplicates_votes_still_add_up_to_its_score(detector, monkeypatch):
    monkeypatch.setattr(detector, "card", detector.card.model_copy(update={"threshold": 0.01}))
    result = detector(COFFEE, size=384, threshold=0)
    kept = result.filter(threshold=0.01)
    assert essence(kept) == essence(detector(COFFEE, size=384))
    assert np.triu(iou(kept.boxes, kept.boxes), 1).max() < 0.801
    targets = list(result.explanation.index.targets)[::3]
    scores = [1 / (1 + math.exp(-votes.logit)) for votes in targets]
    assert scores == pytest.approx(result.scores[::3], rel=1e-3)


@pytest.mark.parametrize("augment", ["flip", "multiscale"])
def test_an_augmented_detection_has_its_mask_and_the_plain_passs_votes(detector, augment):
    plain = detector(ASTRONAUT, size=512, threshold=0)
    result = detector(ASTRONAUT, size=512, augment=augment, tasks="masks", threshold=0)
    best = result.detections[0]
    assert {raw.box for raw in result.detections[:10]} - {raw.box for raw in plain.detections}
    assert box_iou(best.box, plain.detections[0].box) > 0.85
    assert best.mask
    assert result.votes(0).voters == plain.votes(0).voters


def test_augment_is_for_whole_stills(detector):
    with pytest.raises(InputError, match="augment cannot be used with auxiliary"):
        detector(COFFEE, [COFFEE], augment="flip")
    with pytest.raises(InputError, match="tile cannot be used with augment"):
        detector(COFFEE, tile=True, augment="flip")


def test_the_vote_matrix_holds_each_vote_for_a_detection_once(detector, tmp_path):
    result = detector(COFFEE, size=384)
    votes = (v.vote for n in range(len(result)) for v in result.votes(n).voters)
    matrix = votes_between(result, detector.card)
    assert matrix.sum() == pytest.approx(sum(vote for vote in votes if vote > 0))


@pytest.mark.filterwarnings("error:Glyph")
def test_analyze_writes_any_class_name_as_text(detector, tmp_path, monkeypatch):
    names = {"cat": "=1+1", "cup": "杯子"}
    categories = tuple(
        Category(id=c.id, name=names.get(c.name, c.name)) for c in detector.card.categories
    )
    monkeypatch.setattr(
        detector, "card", detector.card.model_copy(update={"categories": categories})
    )
    monkeypatch.setattr("houghnet.inference.Detector", lambda *_: detector)
    analyze(COFFEE.parent, tmp_path, size=384)
    rows = {
        cells[0]: cells for cells in csv.reader((tmp_path / "votes.csv").open(encoding="utf-8"))
    }
    assert rows["class"][1] == "itself"
    assert "'=1+1" in rows["class"]
    assert float(rows["'=1+1"][1]) > 0 < float(rows["杯子"][1])
    assert (tmp_path / "votes.png").read_bytes().startswith(b"\x89PNG")
