"""COCO AP by pycocotools, LRP (Oksuz et al., 2018) and the best-F1 threshold."""

import contextlib
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from houghnet.inference.postprocess.coco import coco_results
from houghnet.inference.replies import Detection
from houghnet.models.spec.names import Task
from houghnet.training.data.dataset import Dataset, Instance, Sample

KINDS = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints"}
COCO_JOINTS = 17
CUSTOM_JOINT_SIGMA = 0.07
Figures = dict[str, float | None]


class Matches(NamedTuple):
    """One class's detections, best first, matched at an overlap of 0.5."""

    scores: NDArray[np.float64]
    overlaps: NDArray[np.float64]
    """With the matched object, or 0 for a false positive."""
    images: NDArray[np.int64]
    objects: list[int]
    """The image of each true object."""


@dataclass(frozen=True)
class Scores:
    """A figure is None where there was nothing to measure it on."""

    overall: Figures
    classes: dict[str, Figures]
    curves: dict[str, NDArray[np.float64]]
    """Each class's precision at an overlap of 0.5, at recalls 0, 0.01, ... 1."""
    matches: list[Matches]

    def best_threshold(self) -> float:
        """The score that gives the best F1 over all classes, midway to the next score down."""
        scores = np.concatenate([[], *(m.scores for m in self.matches)])
        right = np.concatenate([[], *(m.overlaps for m in self.matches)]) > 0
        if not right.any():
            return 0.5
        order = np.argsort(-scores, kind="stable")
        objects = sum(len(m.objects) for m in self.matches)
        best = (right[order].cumsum() / (np.arange(len(order)) + 1 + objects)).argmax()
        return round(float(np.append(scores[order], 0)[best : best + 2].mean()), 3)

    def mistakes(self, threshold: float) -> Counter[int]:
        """Each image's misses plus false positives."""
        count = Counter[int]()
        for scores, overlaps, images, objects in self.matches:
            count.update(objects)
            count.subtract(images[(scores >= threshold) & (overlaps > 0)].tolist())
            count.update(images[(scores >= threshold) & (overlaps == 0)].tolist())
        return +count


def match(dataset: Dataset, found: Mapping[int, Sequence[Detection]], task: Task) -> COCOeval:
    """Match the detections of each sample id, on the samples that are labelled for `task`."""
    samples = dataset.labelled_for(task)
    key = {"boxes": "bbox", "masks": "segmentation", "keypoints": "keypoints"}[task]
    rows = (row for s in samples for row in coco_results(s.id, found[s.id]) if key in row)
    results = [{k: row[k] for k in ("image_id", "category_id", "score", key)} for row in rows]
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools talks
        truth = _truth(dataset, samples, task)
        evaluation = COCOeval(truth, truth.loadRes(results) if results else COCO(), KINDS[task])
        evaluation.params.maxDets = evaluation.params.maxDets[-1:]
        if task == "keypoints" and dataset.skeleton:
            evaluation.params.catIds = [dataset.skeleton.category_id]
            if (joints := len(dataset.skeleton.joints)) != COCO_JOINTS:
                evaluation.params.kpt_oks_sigmas = np.full(joints, CUSTOM_JOINT_SIGMA)
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def score(dataset: Dataset, found: Mapping[int, Sequence[Detection]], task: Task) -> Scores:
    evaluation = match(dataset, found, task)
    precision = evaluation.eval["precision"][..., -1]  # [overlaps, recalls, classes, areas]
    names = {category.id: category.name for category in dataset.categories}
    classes, curves, matches = {}, {}, []
    for column, own in enumerate(_matches(evaluation)):
        matches.append(own)
        if own.objects:
            name = names[evaluation.params.catIds[column]]
            classes[name] = _average_precision(precision[:, :, column, 0]) | _lrp(own)
            curves[name] = precision[0, :, column, 0]
    overall = _average_precision(precision[..., 0])
    for column, area in list(enumerate(evaluation.params.areaRngLbl))[1:]:
        overall[f"ap_{area}"] = _mean(precision[..., column])
    for part in ("lrp", "lrp_localisation", "lrp_false_positives", "lrp_misses"):
        overall[part] = _mean(np.array([own[part] for own in classes.values()], float))
    return Scores(overall, classes, curves, matches)


def _truth(dataset: Dataset, samples: list[Sample], task: Task) -> COCO:
    def annotation(number: int, sample: Sample, instance: Instance) -> dict[str, Any]:
        x1, y1, x2, y2 = instance.box
        row = {
            "id": number,
            "image_id": sample.id,
            "category_id": instance.category_id,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": instance.area,
            "iscrowd": int(instance.crowd),
        }
        if task == "masks":
            return row | {"segmentation": sample.rle(instance)}
        if task == "keypoints" and dataset.skeleton:
            unlabelled = np.zeros((len(dataset.skeleton.joints), 3), np.float32)
            joints = unlabelled if instance.keypoints is None else instance.keypoints
            row |= {"keypoints": joints.ravel().tolist(), "num_keypoints": (joints[:, 2] > 0).sum()}
        return row

    pairs = ((sample, instance) for sample in samples for instance in sample.instances)
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": s.id, "width": s.width, "height": s.height} for s in samples],
        "categories": [category.model_dump() for category in dataset.categories],
        "annotations": [annotation(number, *pair) for number, pair in enumerate(pairs, 1)],
    }
    truth.createIndex()
    return truth


def _matches(evaluation: COCOeval) -> list[Matches]:
    images = len(evaluation.params.imgIds)
    step = images * len(evaluation.params.areaRng)
    classes = []
    for column, category in enumerate(evaluation.params.catIds):
        rows, objects = [], []
        for image in filter(None, evaluation.evalImgs[column * step : column * step + images]):
            key = image["image_id"], category
            objects += [key[0]] * int((image["gtIgnore"] == 0).sum())
            columns = {truth["id"]: i for i, truth in enumerate(evaluation._gts[key])}
            for row in np.flatnonzero(image["dtIgnore"][0] == 0):
                match = image["dtMatches"][0, row]
                overlap = evaluation.ious[key][row, columns[match]] if match else 0
                rows.append((image["dtScores"][row], overlap, key[0]))
        rows.sort(key=lambda row: -row[0])
        scores, overlaps, matched = ([row[i] for row in rows] for i in range(3))
        classes.append(Matches(np.array(scores), np.array(overlaps), np.array(matched), objects))
    return classes


def _average_precision(precision: NDArray[np.float64]) -> Figures:
    return {"ap": _mean(precision), "ap50": _mean(precision[0]), "ap75": _mean(precision[5])}


def _mean(values: NDArray[np.float64]) -> float | None:
    measured = values[values >= 0]
    return float(measured.mean()) if measured.size else None


def _lrp(matches: Matches) -> Figures:
    """The lowest error over all thresholds, and its three parts there. 0 is perfect."""
    right = matches.overlaps > 0
    if not right.any():
        return {
            "lrp": 1.0,
            "lrp_localisation": None,
            "lrp_false_positives": None,
            "lrp_misses": 1.0,
        }
    hits, false, loose = (
        right.cumsum(),
        (~right).cumsum(),
        ((1 - matches.overlaps) * right).cumsum(),
    )
    misses = len(matches.objects) - hits
    errors = (loose / 0.5 + false + misses) / (hits + false + misses)
    best = np.where(hits > 0, errors, 2).argmin()
    return {
        "lrp": float(errors[best]),
        "lrp_localisation": float(loose[best] / hits[best]),
        "lrp_false_positives": float(false[best] / (best + 1)),
        "lrp_misses": float(misses[best] / len(matches.objects)),
    }
