import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from houghnet.inference.options import Options
from houghnet.inference.postprocess.coco import coco_results
from houghnet.inference.replies import Detection
from houghnet.training.data.audit import Audit
from houghnet.training.data.formats.coco import read_coco
from houghnet.training.evaluation.evaluate import evaluate
from houghnet.training.evaluation.metrics import score
from houghnet.training.evaluation.pictures import labels_of
from tests.support import SHARED, needs_shared
from tests.training.sets import write_coco


def pycocotools_stats(file, found, kind, key):
    truth = COCO(file)
    truth.dataset["info"] = {}
    rows = [row for image, own in found.items() for row in coco_results(image, own) if key in row]
    rows = [{k: row[k] for k in ("image_id", "category_id", "score", key)} for row in rows]
    evaluation = COCOeval(truth, truth.loadRes(rows), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:3].tolist()


def test_ap_is_pycocotools(tmp_path):
    data, chance = read_coco(file := write_coco(tmp_path, 12), Audit()), np.random.default_rng(0)
    found = {
        sample.id: [
            Detection(
                id="", label="", class_id=i.category_id, score=chance.random(), box=box.round(2)
            )
            for i in sample.instances
            for box in i.box + chance.normal(0, 5, (2, 4))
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
    assert scores.mistakes(0.5) == {0: 1, 1: 2, 2: 1}
