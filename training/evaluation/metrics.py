"""COCO AP by pycocotools, LRP (Oksuz et al., 2018) and precision, recall and F1."""

import contextlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from houghnet.inference.postprocess.coco import coco_results
from houghnet.inference.replies import Detection
from houghnet.models.spec.names import Task
from houghnet.training.data.dataset import Dataset, Sample

KINDS = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints"}
COCO_JOINTS = 17
CUSTOM_JOINT_SIGMA = 0.07
Figures = dict[str, float | None]


class Match(NamedTuple):
    """A detection, matched at an overlap of 0.5."""

    score: float
    image: int
    detection: int
    """Its index among the image's detections."""
    instance: int | None
    """The index of the object that it hit. None for a false positive."""
    overlap: float


class Matches(NamedTuple):
    """One class's detections, best first, and each of its objects' image and index."""

    category_id: int
    detections: list[Match]
    objects: list[tuple[int, int]]


def rates(classes: Iterable[Matches], thresholds: ArrayLike) -> dict[str, NDArray[np.float64]]:
    """Precision, recall and F1 of `classes` pooled, at each threshold. NaN where undefined."""
    classes = list(classes)
    detections = [each for matches in classes for each in matches.detections]
    objects = sum(len(matches.objects) for matches in classes)

    def reaching(scores: list[float]) -> NDArray[np.intp]:
        return len(scores) - np.searchsorted(np.sort(scores), np.asarray(thresholds))

    kept = reaching([each.score for each in detections])
    hits = reaching([each.score for each in detections if each.instance is not None])
    with np.errstate(invalid="ignore"):
        return {
            "precision": hits / kept,
            "recall": hits / np.float64(objects),
            "f1": 2 * hits / (kept + objects),
        }


def rates_at(classes: Iterable[Matches], threshold: float) -> Figures:
    return {name: _mean(values) for name, values in rates(classes, [threshold]).items()}


@dataclass(frozen=True)
class Scores:
    """A figure is None where there was nothing to measure it on."""

    overall: Figures
    classes: dict[str, Figures]
    curves: dict[str, NDArray[np.float64]]
    """Each class's precision at an overlap of 0.5, at recalls 0, 0.01, ... 1."""
    matches: dict[int, Matches]
    """By category id."""

    def best_threshold(self) -> float:
        """The score that gives the best F1 over all classes, midway to the next score down."""
        classes = self.matches.values()
        scores = np.unique([each.score for matches in classes for each in matches.detections])[::-1]
        f1 = rates(classes, scores)["f1"]
        if not f1.any():
            return 0.5
        best = f1.argmax()
        return round(float(np.append(scores, 0)[best : best + 2].mean()), 3)


def match(dataset: Dataset, found: Mapping[int, Sequence[Detection]], task: Task) -> COCOeval:
    """Match the detections of each sample id, on the samples that are labelled for `task`."""
    samples = dataset.labelled_for(task)
    key = {"boxes": "bbox", "masks": "segmentation", "keypoints": "keypoints"}[task]
    ranking = "pose_score" if task == "keypoints" else "score"
    results = [
        {k: row[k] for k in ("image_id", "category_id", key)}
        | {"index": index, "score": row.get(ranking) or row["score"]}
        for sample in samples
        for index, row in enumerate(coco_results(sample.id, found[sample.id]))
        if key in row
    ]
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
    classes, curves, matches = {}, {}, _matches(evaluation)
    for column, of_class in enumerate(matches.values()):
        if of_class.objects:
            name = names[of_class.category_id]
            classes[name] = _average_precision(precision[:, :, column, 0]) | _lrp(of_class)
            curves[name] = precision[0, :, column, 0]
    overall = _average_precision(precision[..., 0])
    for column, area in list(enumerate(evaluation.params.areaRngLbl))[1:]:
        overall[f"ap_{area}"] = _mean(precision[..., column])
    for part in ("lrp", "lrp_localisation", "lrp_false_positives", "lrp_misses"):
        overall[part] = _mean(np.array([figures[part] for figures in classes.values()], float))
    return Scores(overall, classes, curves, matches)


def _truth(dataset: Dataset, samples: list[Sample], task: Task) -> COCO:
    def annotation(number: int, sample: Sample, index: int) -> dict[str, Any]:
        instance = sample.instances[index]
        x1, y1, x2, y2 = instance.box
        row = {
            "id": number,
            "index": index,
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

    pairs = ((sample, index) for sample in samples for index in range(len(sample.instances)))
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": s.id, "width": s.width, "height": s.height} for s in samples],
        "categories": [category.model_dump() for category in dataset.categories],
        "annotations": [annotation(number, *pair) for number, pair in enumerate(pairs, 1)],
    }
    truth.createIndex()
    return truth


def _matches(evaluation: COCOeval) -> dict[int, Matches]:
    """From `evalImgs`, which has the matches of each image, class and range of areas."""
    classes = {int(i): Matches(int(i), [], []) for i in evaluation.params.catIds}
    truths, results = evaluation.cocoGt.anns, evaluation.cocoDt.anns
    for record in filter(None, evaluation.evalImgs):
        if record["aRng"] != evaluation.params.areaRng[0]:
            continue
        image, matches = int(record["image_id"]), classes[record["category_id"]]
        counted = np.compress(record["gtIgnore"] == 0, record["gtIds"])
        matches.objects.extend((image, truths[number]["index"]) for number in counted)
        overlaps, columns = evaluation.ious[image, matches.category_id], sorted(record["gtIds"])
        for row in np.flatnonzero(record["dtIgnore"][0] == 0):
            result, hit = results[record["dtIds"][row]], int(record["dtMatches"][0, row])
            instance = truths[hit]["index"] if hit else None
            overlap = overlaps[row, columns.index(hit)] if hit else 0
            matches.detections.append(
                Match(result["score"], image, result["index"], instance, overlap)
            )
    for matches in classes.values():
        matches.detections.sort(key=lambda each: -each.score)
    return classes


def _average_precision(precision: NDArray[np.float64]) -> Figures:
    return {"ap": _mean(precision), "ap50": _mean(precision[0]), "ap75": _mean(precision[5])}


def _mean(values: NDArray[np.float64]) -> float | None:
    measured = values[values >= 0]
    return float(measured.mean()) if measured.size else None


def _lrp(matches: Matches) -> Figures:
    """The lowest error over all thresholds, and its three parts there. 0 is perfect."""
    overlaps = np.array([each.overlap for each in matches.detections])
    right = overlaps > 0
    if not right.any():
        return {
            "lrp": 1.0,
            "lrp_localisation": None,
            "lrp_false_positives": None,
            "lrp_misses": 1.0,
        }
    hits, false, loose = right.cumsum(), (~right).cumsum(), ((1 - overlaps) * right).cumsum()
    misses = len(matches.objects) - hits
    errors = (loose / 0.5 + false + misses) / (hits + false + misses)
    best = np.where(hits > 0, errors, 2).argmin()
    return {
        "lrp": float(errors[best]),
        "lrp_localisation": float(loose[best] / hits[best]),
        "lrp_false_positives": float(false[best] / (best + 1)),
        "lrp_misses": float(misses[best] / len(matches.objects)),
    }
