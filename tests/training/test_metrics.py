import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from houghnet.inference.options import Options
from houghnet.inference.postprocess.coco import coco_results
from houghnet.inference.replies import Detection
from houghnet.models.spec.card import Category
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset, Instance, Sample
from houghnet.training.data.formats.coco import read_coco
from houghnet.training.evaluation.evaluate import Evaluation, evaluate
from houghnet.training.evaluation.metrics import score
from houghnet.training.evaluation.mistakes import find_mistakes
from houghnet.training.evaluation.pictures import labels_of
from houghnet.training.evaluation.report import write_report
from tests.support import CAT, SHARED, needs_shared
from tests.training.sets import write_coco


def pycocotools_stats(file, found, kind, key):
    truth = COCO(file)
    truth.dataset["info"] = {}
    rows = [row for image, each in found.items() for row in coco_results(image, each) if key in row]
    ranking = "pose_score" if kind == "keypoints" else "score"
    rows = [
        {k: row[k] for k in ("image_id", "category_id", key)} | {"score": row[ranking]}
        for row in rows
    ]
    evaluation = COCOeval(truth, truth.loadRes(rows), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:3].tolist()


def test_ap_is_pycocotools(tmp_path):
    data, rng = read_coco(file := write_coco(tmp_path, 12), Audit()), np.random.default_rng(0)
    found = {
        sample.id: [
            Detection(id="", label="", class_id=i.category_id, score=rng.random(), box=box.round(2))
            for i in sample.instances
            for box in i.box + rng.normal(0, 5, (2, 4))
        ]
        for sample in data.samples
    }
    ours = list(score(data, found, "boxes").overall.values())[:3]
    assert ours == pytest.approx(pycocotools_stats(file, found, "bbox", "bbox"), abs=1e-9)
    assert 0.1 < ours[0] < 0.9


@needs_shared
@pytest.mark.parametrize(
    ("task", "kind", "key"),
    [("masks", "segm", "segmentation"), ("keypoints", "keypoints", "keypoints")],
)
def test_mask_and_keypoint_ap_are_pycocotools_and_val_was_not_trained_on(
    detector, tmp_path, task, kind, key
):
    coco = json.loads((SHARED / "data" / "coco" / f"val_{task}.json").read_text())
    coco["images"] = coco["images"][:10]
    ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [row for row in coco["annotations"] if row["image_id"] in ids]
    (file := tmp_path / "val.json").write_text(json.dumps(coco))
    (tmp_path / "val").symlink_to(SHARED / "data" / "coco" / "val")
    evaluation = evaluate(detector, read_coco(file, Audit()), Options(size=384))
    ours = list(evaluation.scores[task].overall.values())[:3]
    assert ours == pytest.approx(pycocotools_stats(file, evaluation.found, kind, key), abs=1e-9)
    assert ours[0] > 0.05
    assert not evaluation.warnings


@pytest.mark.parametrize("task", ["boxes", "masks", "keypoints"])
def test_the_labels_themselves_score_1_and_nothing_scores_0(tmp_path, task):
    data = read_coco(write_coco(tmp_path, 3, parts=True), Audit())
    perfect = score(data, {s.id: labels_of(s, data) for s in data.samples}, task).overall
    assert (perfect["ap"], perfect["lrp"]) == pytest.approx((1, 0))
    nothing = score(data, {s.id: [] for s in data.samples}, task).overall
    assert (nothing["ap"], nothing["lrp"]) == (0, 1)


def test_lrp_the_threshold_and_the_worst_image_by_hand(tmp_path):
    data = read_coco(write_coco(tmp_path, 3), Audit())
    x1, y1, x2, y2 = data.samples[0].instances[0].box

    def kitten(confidence, box):
        return Detection(id="", label="", class_id=7, score=confidence, box=box)

    found = {0: [kitten(0.8, (x1, y1, x2, y1 + 0.8 * (y2 - y1)))], 1: [], 2: []}
    found[2] = [kitten(0.9, (0, 0, 9, 9)), kitten(0.2, (20, 20, 29, 29))]
    scores = score(data, found, "boxes")
    # At 0.8 there is one hit of IoU 0.8, one false positive and one miss.
    assert list(scores.classes["kitten"].values())[3:] == pytest.approx(
        [0.8, 0.2, 0.5, 0.5], abs=1e-3
    )
    assert scores.best_threshold() == 0.5
    assert find_mistakes(data, found, scores, 0.5).by_image() == {0: 1, 1: 2, 2: 1}


def test_the_confusion_matrix_and_the_rates_by_hand(tmp_path):
    data = read_coco(write_coco(tmp_path, 4), Audit())
    (kitten, pilot), (_, faint), (crowd, _) = (sample.instances for sample in data.samples[:3])
    data.samples[2].instances[0] = replace(crowd, crowd=True)

    def detection(class_id, confidence, box):
        return Detection(id="", label="", class_id=class_id, score=confidence, box=box)

    found = {
        0: [
            detection(7, 0.6, kitten.box),
            detection(7, 0.9, kitten.box),
            detection(7, 0.7, pilot.box),
        ],
        1: [detection(90, 0.4, faint.box)],
        2: [detection(7, 0.9, crowd.box), detection(90, 0.5, data.samples[2].instances[1].box)],
        3: [detection(90, 0.8, (0, 0, 9, 9))],
    }
    scores = score(data, found, "boxes")
    mistakes = find_mistakes(data, found, scores, 0.5)
    assert mistakes.labels == ["kitten", "pilot", "(nothing)"]
    assert mistakes.confusion.tolist() == [[1, 0, 1], [1, 1, 1], [1, 1, 0]]
    assert [(sample.id, each.score) for sample, each in mistakes.false_alarms] == [
        (3, 0.8),
        (0, 0.7),
        (0, 0.6),
    ]
    summary = Evaluation(data, found, {"boxes": scores}, 0.5, []).summary()["boxes"]
    rows = (summary["classes"]["kitten"], summary["classes"]["pilot"], summary)
    assert [row[key] for row in rows for key in ("precision", "recall", "f1")] == pytest.approx(
        [1 / 3, 1 / 2, 0.4, 1 / 2, 1 / 3, 0.4, 0.4, 0.4, 0.4]
    )
    assert scores.best_threshold() == 0.2


@pytest.mark.filterwarnings("error:Glyph")
def test_the_report_explains_mistakes_and_keeps_names_as_text(detector, tmp_path):
    names = ["Cat", "=1+1", "светофор 人 é"]
    width, height = Image.open(CAT).size
    boxes = [(0, 0, 40, 40), (width - 60, 0, width, 60), (0, height - 50, 50, height)]
    sample = Sample(1, CAT, width, height, [Instance(i, box, 1600) for i, box in enumerate(boxes)])
    data = Dataset(tuple(Category(id=i, name=name) for i, name in enumerate(names)), [sample])
    write_report(evaluate(detector, data, Options(size=384)), detector, tmp_path)

    table = list(csv.DictReader((tmp_path / "classes.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["class"], row["objects"], row["recall"]) for row in table] == [
        (name, "1", "0.0") for name in ("Cat", "'=1+1", names[2])
    ]
    confusion = json.loads((tmp_path / "metrics.json").read_text())["boxes"]["confusion"]
    assert (confusion["labels"][:3], [row[-1] for row in confusion["counts"]]) == (
        names,
        [1, 1, 1, 0],
    )
    assert {"confusion.csv", "confusion.png", "f1.png"} <= {
        file.name for file in tmp_path.iterdir()
    }
    for sheet in ("misses.jpg", "false_alarms.jpg"):  # beside the photo lies a dark vote map
        assert np.asarray(Image.open(tmp_path / sheet))[40:200, 520:900].mean() < 160
