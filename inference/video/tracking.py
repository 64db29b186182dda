"""One id and one label for each object of a scene.

BoT-SORT joins each class's detections into tracklets, which are short and seldom wrong. A track is
one object: it takes up new tracklets that look like it, after an occlusion or under another label.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from trackforge import BOTSORT

from houghnet.inference.preprocess.geometry import Floats, iou

DUPLICATE_IOU = 0.8
"""Two boxes that overlap more are one object, whatever their labels."""
RELABEL_IOU = 0.6
"""A track takes a detection of a class that is new to it only where it was last seen."""
SURE_MARGIN = 0.75
"""A detection with this margin confirms its track at once, as a fast object is soon gone."""
LABEL_SECONDS = 3
"""How fast a track forgets its scores for each class."""
TRACKLET_FRAMES = 6
"""How long BoT-SORT keeps a lost tracklet."""
TENTATIVE_SECONDS = 0.5
"""How long a lost track is kept if it was never confirmed."""
MIN_KEPT_FRAMES = 3
"""However low the frame rate."""


@dataclass(frozen=True)
class TrackerConfig:
    """`python -m benchmarks tracking --fit` chooses these.

    A margin is a score on the scale from the model's threshold, 0, to certainty, 1. A distance is
    the cosine distance of two embeddings.
    """

    start_margin: float = 0.2
    """A detection with less starts no tracklet, and is matched after the others."""
    match_cost: float = 0.5
    """BoT-SORT's limit on 1 - IoU."""
    match_distance: float = 0.25
    """BoT-SORT also matches boxes that touch, and are nearer in appearance than this."""
    reid_distance: float = 0.31
    """A lost track takes a detection that is nearer than this."""
    reid_seconds: float = 3
    """How long a lost track is kept."""
    reid_speed: float = 1
    """How far a lost object may go in a second, in lengths of its box."""
    confirm_seconds: float = 0.18
    """A track is reported once the sum of its margins, times the frame interval, reaches this."""


class Observation(NamedTuple):
    box: Floats
    """x1, y1, x2, y2."""
    score: float
    label: int
    embedding: Floats


@dataclass(eq=False)
class Track:
    last: Observation
    label: int
    """The class with the highest recent scores."""
    appearance: Floats
    """A running sum of embeddings."""
    id: int | None = None
    """Given when the track is confirmed."""
    lost_frames: int = 0
    lost_seconds: float = 0
    evidence: float = 0
    tracklet: tuple[int, int] | None = None
    """The class and BoT-SORT's id."""
    class_scores: dict[int, float] = field(default_factory=dict)


class Tracker:
    """The tracks of one scene. `ids` outlives it, so that no id is used twice in a stream."""

    def __init__(self, ids: Iterator[int], threshold: float, config: TrackerConfig) -> None:
        """`threshold` is the model's."""
        self._ids, self._threshold, self._config = ids, threshold, config
        self._by_class: dict[int, BOTSORT] = {}
        self._is_first = True
        self.tracks: list[Track] = []

    def update(
        self, seen: Sequence[Observation], interval: float, confirm: bool = False
    ) -> dict[int, Track]:
        """The confirmed tracks of the next frame, by their rows in `seen`, which is best first.

        `interval` is the seconds since the last frame. Every track is confirmed at once with
        `confirm`, and in a scene's first frame.
        """
        confirm, self._is_first = confirm or self._is_first, False
        for track in self.tracks:
            track.lost_frames += 1
            track.lost_seconds += interval
        self.tracks = [
            track
            for track in self.tracks
            if track.lost_frames <= MIN_KEPT_FRAMES
            or track.lost_seconds <= (self._config.reid_seconds if track.id else TENTATIVE_SECONDS)
        ]
        rows = _without_duplicates(seen)
        tracklets = self._tracklets(seen, rows)
        known = {track.tracklet: track for track in self.tracks if track.tracklet}
        matched = {row: known[key] for row, key in tracklets.items() if key in known}
        self._reidentify(seen, rows, matched)
        for row in sorted(rows, key=lambda row: seen[row].label):
            if row not in matched:
                matched[row] = Track(seen[row], seen[row].label, 0 * seen[row].embedding)
                self.tracks.append(matched[row])
            track = matched[row]
            self._observe(track, seen[row], interval)
            track.tracklet = tracklets.get(row, track.tracklet)
            if not track.id and (confirm or track.evidence >= self._config.confirm_seconds):
                track.id = next(self._ids)
        return {row: matched[row] for row in rows if matched[row].id}

    def _margin(self, score: float) -> float:
        return max(score - self._threshold, 0) / max(1 - self._threshold, 1e-6)

    def _tracklets(
        self, seen: Sequence[Observation], rows: list[int]
    ) -> dict[int, tuple[int, int]]:
        config, by_class, tracklets = self._config, defaultdict(list), {}
        for row in rows:
            by_class[seen[row].label].append(row)
        for label in by_class.keys() - self._by_class.keys():
            self._by_class[label] = BOTSORT(
                track_thresh=config.start_margin,
                det_thresh=config.start_margin,
                track_buffer=TRACKLET_FRAMES,
                match_thresh=config.match_cost,
                proximity_thresh=0.99,
                appearance_thresh=config.match_distance,
            )
        for label, tracker in self._by_class.items():
            group = [seen[row] for row in by_class[label]]
            boxes = [
                ([*o.box[:2], *o.box[2:] - o.box[:2]], self._margin(o.score), 0) for o in group
            ]
            for tracklet, *_, index in tracker.update(boxes, [o.embedding.tolist() for o in group]):
                if index is not None:
                    tracklets[by_class[label][index]] = label, tracklet
        return tracklets

    def _reidentify(
        self, seen: Sequence[Observation], rows: list[int], matched: dict[int, Track]
    ) -> None:
        """Give lost tracks the rows that have no confirmed one: confirmed and nearest first."""
        taken = set(matched.values())
        lost = [track for track in self.tracks if track not in taken]
        free = [row for row in rows if row not in matched or not matched[row].id]
        if not lost or not free:
            return
        costs = self._costs(lost, [seen[row] for row in free])
        pairs = np.argwhere(costs < self._config.reid_distance).tolist()
        for i, j in sorted(pairs, key=lambda pair: (not lost[pair[0]].id, costs[*pair])):
            track, current = lost[i], matched.get(free[j])
            if track in taken or (current and (current.id or not track.id)):
                continue
            if current:
                self.tracks.remove(current)
            matched[free[j]] = track
            taken.add(track)

    def _costs(self, tracks: list[Track], seen: list[Observation]) -> Floats:
        """[tracks, seen]: the distance in appearance and size, or infinity if out of reach."""
        old, new = (np.array([o.box for o in side]) for side in ([t.last for t in tracks], seen))
        old_size, new_size = ((b[:, 2:] - b[:, :2]).max(axis=1) for b in (old, new))
        old_centre, new_centre = ((b[:, 2:] + b[:, :2]) / 2 for b in (old, new))
        moved = np.linalg.norm(old_centre[:, None] - new_centre, axis=2)
        seconds = np.array([[track.lost_seconds] for track in tracks])
        reach = (0.3 + self._config.reid_speed * seconds) * (old_size[:, None] + new_size) / 2
        same_class = np.array([[o.label in track.class_scores for o in seen] for track in tracks])
        allowed = np.where(same_class, moved < reach, iou(old, new) > RELABEL_IOU)
        appearance = np.array([t.appearance / np.linalg.norm(t.appearance) for t in tracks])
        distance = 1 - appearance @ np.array([o.embedding for o in seen]).T
        resized = np.abs(np.log(old_size[:, None] / new_size))
        return np.where(allowed, distance + 0.2 * resized, np.inf)

    def _observe(self, track: Track, observation: Observation, interval: float) -> None:
        margin = self._margin(observation.score)
        track.last, track.lost_frames, track.lost_seconds = observation, 0, 0
        track.evidence += math.inf if margin >= SURE_MARGIN else margin * interval
        track.appearance = 0.9 * track.appearance + (margin + 0.01) * observation.embedding
        kept = math.exp(-min(interval / LABEL_SECONDS, 1 / 3))
        scores = {label: kept * score for label, score in track.class_scores.items()}
        scores[observation.label] = scores.get(observation.label, 0) + observation.score
        if scores[observation.label] > 2 * scores[track.label]:  # a near tie must not flicker
            track.label = observation.label
        track.class_scores = scores


def _without_duplicates(seen: Sequence[Observation]) -> list[int]:
    boxes = np.array([observation.box for observation in seen]).reshape(-1, 4)
    covered = np.tril(iou(boxes, boxes), -1) > DUPLICATE_IOU
    return [row for row in range(len(seen)) if not covered[row].any()]
