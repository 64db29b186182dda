"""Identity metrics on a clip with MOT labels, by py-motmetrics, and the fit of `TrackerConfig`."""

import random
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count, product
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from houghnet.inference import Detector, track
from houghnet.inference.options import Options
from houghnet.inference.preprocess.geometry import iou
from houghnet.inference.trace import Trace
from houghnet.inference.video.appearance import embed
from houghnet.inference.video.clips import Clip
from houghnet.inference.video.tracking import Observation, Tracker, TrackerConfig
from houghnet.models.spec.names import DEFAULT_MODEL

Tracks = dict[int, np.ndarray]
"""For each frame's number, rows of id, x1, y1, x2, y2."""
CHOICES = {
    "start_margin": (0.1, 0.2, 0.3, 0.4),
    "match_cost": (0.5, 0.6, 0.7),
    "match_distance": (0.15, 0.2, 0.25),
    "reid_distance": (0.23, 0.27, 0.31),
    "reid_seconds": (2, 3, 5),
    "reid_speed": (0.5, 1),
    "confirm_seconds": (0.08, 0.12, 0.18, 0.25),
}
IDS_A_PERSON = 1.25
"""A fit may give out no more."""


def tracking(
    clip: Path, truth: Path, model: str = DEFAULT_MODEL, every: int = 3, fit: bool = False
) -> None:
    """IDF1 of the people in a clip, with default settings. `--fit` searches on the first half."""
    detector, rows = Detector(model, "cpu"), np.loadtxt(truth, delimiter=",")
    rows[:, 4:6] += rows[:, 2:4]
    people = {n: rows[rows[:, 0] == n + 1, 1:6] for n in range(int(rows[:, 0].max()))}
    if fit:
        _fit(detector, clip, people, every)
        return
    tracks = {
        frame.number: _table(
            [(d.track_id, *d.box) for d in result.detections if d.label == "person"]
        )
        for frame, result in track(detector, clip, every, explain=False)
    }
    _report(tracks, people)


def _table(rows: Sequence[Sequence[float]]) -> np.ndarray:
    return np.array(rows, float).reshape(-1, 5)


def _report(tracks: Tracks, people: Tracks) -> None:
    import motmetrics  # in requirements/benchmark.txt

    numbers, half = list(tracks), len(tracks) // 2
    for name, part in (
        ("whole clip", numbers),
        ("first half", numbers[:half]),
        ("second half", numbers[half:]),
    ):
        matches = motmetrics.MOTAccumulator(auto_id=True)
        for number in part:
            overlap = iou(people[number][:, 1:], tracks[number][:, 1:])
            distances = np.where(overlap >= 0.5, 1 - overlap, np.nan)
            matches.update(people[number][:, 0], tracks[number][:, 0], distances)
        names = ["idf1", "mota", "num_switches", "num_unique_objects"]
        idf1, mota, switches, objects = (
            motmetrics.metrics.create().compute(matches, metrics=names).iloc[0]
        )
        ids = len({row[0] for number in part for row in tracks[number]})
        print(
            f"{name:<12} IDF1 {idf1:.3f}, MOTA {mota:.3f}, {switches:.0f} switches,"
            f" {ids} ids for {objects:.0f} people"
        )


def _fit(detector: Detector, path: Path, people: Tracks, every: int) -> None:
    """Detect once. Then score candidates on the first half, and report on both."""
    options, seen, history = Options(classes=("person",), explain=False), [], []
    with path.open("rb") as file:
        clip = Clip(file)
        for frame in clip.frames(detector.card.size):
            passed = detector.forward(frame.photo, options, Trace())
            auxiliaries = [
                old for old in history[::-1][every - 1 :: every] if old.continues(passed.features)
            ]
            history = [*history, passed.features][-2 * every :]
            found = detector.postprocess(passed, auxiliaries[::-1], options, Trace()).detections
            boxes = np.array([d.box for d in found], np.float32).reshape(-1, 4)
            rows = zip(boxes, found, embed(frame.photo, boxes), strict=True)
            seen.append([Observation(box, d.score, 0, embedding) for box, d, embedding in rows])

    def run(config: TrackerConfig, numbers: range) -> Tracks:
        tracker, tracks = Tracker(count(1), detector.card.threshold, config), {}
        for number in numbers:
            matched = tracker.update(seen[number], float(numbers.step / clip.rate)).values()
            tracks[number] = _table([(each.id, *each.last.box) for each in matched])
        return tracks

    def score(config: TrackerConfig) -> float:
        # Most weight is on `every`, but the defaults must serve other frame rates too.
        starts = [(0, 1), *product(range(every), [every]), (0, 3 * every), (every, 3 * every)]
        halves = (range(first, len(seen) // 2, step) for first, step in starts)
        return float(np.mean([_objective(run(config, half), people) for half in halves]))

    grid = random.Random(0).sample(list(product(*CHOICES.values())), 100)
    scores = {
        c: score(c) for c in (TrackerConfig(**dict(zip(CHOICES, v, strict=True))) for v in grid)
    }
    # The best single trial is mostly luck, so each setting is the median of the best ten.
    best = sorted(scores, key=scores.__getitem__)[-10:]
    fitted = TrackerConfig(**{k: sorted(asdict(c)[k] for c in best)[5] for k in CHOICES})
    for name, config in (("Defaults", TrackerConfig()), ("Fitted", fitted)):
        print(f"{name}: {config}, which scores {score(config):.3f}")
        _report(run(config, range(0, len(seen), every)), people)


def _objective(tracks: Tracks, people: Tracks) -> float:
    """IDF1, less 0.01 for each id too many. py-motmetrics is too slow for a search."""
    true_ids, ids = (np.concatenate([side[n][:, 0] for n in tracks]) for side in (people, tracks))
    shared = np.zeros((int(true_ids.max()) + 1, int(ids.max(initial=0)) + 1))
    for number, found in tracks.items():
        rows, columns = np.nonzero(iou(people[number][:, 1:], found[:, 1:]) >= 0.5)
        shared[people[number][rows, 0].astype(int), found[columns, 0].astype(int)] += 1
    idf1 = 2 * shared[linear_sum_assignment(-shared)].sum() / (len(true_ids) + len(ids))
    return float(idf1 - 0.01 * max(0, len(set(ids)) - IDS_A_PERSON * len(set(true_ids))))
