"""Paired bootstrap intervals: both sides are scored on the same resampled images."""

from collections.abc import Mapping, Sequence

import numpy as np

from houghnet.inference.replies import Detection
from houghnet.models.spec.names import Task
from houghnet.training.data.dataset import Dataset
from houghnet.training.evaluation.metrics import match

Found = Mapping[int, Sequence[Detection]]
DRAWS = 500


def resampled_ap(data: Dataset, found: Found, task: Task = "boxes", least: int = 1) -> np.ndarray:
    """AP in percent on the images as they are, then on each of DRAWS fixed resamplings of them.

    It is the mean over the classes with at `least` so many objects.
    """
    evaluation = match(data, found, task)
    count = len(evaluation.params.imgIds)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), DRAWS)
    weights, classes = np.vstack([np.ones(count), draws]), []
    for start in range(0, len(evaluation.evalImgs), count * len(evaluation.params.areaRng)):
        own = [(i, e) for i, e in enumerate(evaluation.evalImgs[start : start + count]) if e]
        objects = weights[:, [i for i, _ in own]] @ [(e["gtIgnore"] == 0).sum() for _, e in own]
        if not own or objects[0] < least:
            continue
        order = np.argsort(-np.concatenate([e["dtScores"] for _, e in own]), kind="stable")
        images = np.concatenate([np.full(len(e["dtScores"]), i) for i, e in own])[order]
        hit, ignored = (
            np.hstack([e[k] for _, e in own])[:, order] > 0 for k in ("dtMatches", "dtIgnore")
        )
        classes.append(
            [
                _ap(hit, ~ignored * w[images], n) if n else np.nan
                for w, n in zip(weights, objects, strict=True)
            ]
        )
    return 100 * np.nanmean(classes, axis=0)


def _ap(hit: np.ndarray, weight: np.ndarray, objects: float) -> float:
    hits = (hit * weight).cumsum(axis=1)
    precision = np.pad(hits / (weight.cumsum(axis=1) + 1e-12), ((0, 0), (0, 1)))
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    recalls = np.linspace(0, 1, 101)
    return float(
        np.mean(
            [e[np.searchsorted(h / objects, recalls)] for e, h in zip(envelope, hits, strict=True)]
        )
    )


def gain(after: np.ndarray, before: np.ndarray) -> str:
    """Of two results of `resampled_ap`."""
    low, high = np.quantile((after - before)[1:], [0.025, 0.975])
    return f"{after[0] - before[0]:+.2f} (95% interval {low:+.2f} to {high:+.2f})"
