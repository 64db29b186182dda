"""Consecutive frames of one camera or clip: each passes the network once, and objects keep ids."""

import threading
from collections import deque
from itertools import count
from typing import Unpack

import numpy as np

from houghnet.inference.detector import MAX_AUXILIARIES, Detector
from houghnet.inference.forward_pass import RawDetection
from houghnet.inference.frame import Frame, FrameFeatures
from houghnet.inference.options import OptionArguments, Options
from houghnet.inference.preprocess.arguments import as_image
from houghnet.inference.preprocess.images import ImageLike, Pixels
from houghnet.inference.result import Result
from houghnet.inference.trace import Trace
from houghnet.inference.video.appearance import embed
from houghnet.inference.video.scenes import is_blank, same_scene, share_background, thumbnail
from houghnet.inference.video.tracking import Observation, Track, Tracker, TrackerConfig

DEFAULT_RATE = 10
"""The frames a second that are assumed of frames that have no times."""


class Stream:
    """The last two frames are the next one's auxiliaries. A cut, or a new size, starts afresh.

    >>> stream = Stream(detector)
    >>> results = [stream(frame) for frame in frames]
    """

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._recent: deque[FrameFeatures] = deque(maxlen=MAX_AUXILIARIES)
        self._thumbnail: Pixels = np.empty((0, 0), np.uint8)
        self._ids = count(1)
        self._tracker = self._new_tracker()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        kept = (x for each in tuple(self._recent) for x in (*each.hidden.values(), each.outline))
        features = sum(array.nbytes for array in kept)
        tracks = sum(3 * track.appearance.nbytes for track in self._tracker.tracks)
        return features + tracks + self._thumbnail.nbytes

    def __call__(
        self, image: ImageLike, *, bgr: bool = False, **options: Unpack[OptionArguments]
    ) -> Result:
        return self.detect(as_image(image, bgr), Options.parse(options), Trace())

    def check(self, options: Options) -> None:
        options.check(self.detector.card)
        options.check_video()

    def detect(self, image: ImageLike, options: Options, trace: Trace) -> Result:
        self.check(options)
        photo = self.detector.read(image, options, trace)
        return self.advance(self.detector.forward(photo, options, trace), options, trace)

    def advance(
        self, frame: Frame, options: Options, trace: Trace, interval: float = 1 / DEFAULT_RATE
    ) -> Result:
        """The cheap half of `detect`, which takes frames in order, `interval` seconds apart."""
        tracks: dict[int, Track] = {}

        def keep_tracked(found: list[RawDetection]) -> list[RawDetection]:
            embeddings = embed(frame.photo, np.array([raw.box for raw in found]).reshape(-1, 4))
            seen = [
                Observation(raw.box, raw.score, raw.label, embedding)
                for raw, embedding in zip(found, embeddings, strict=True)
            ]
            tracks.update(self._tracker.update(seen, interval, options.threshold is not None))
            return [found[row] for row in tracks]

        with self._lock:
            auxiliaries = [each for each in self._recent if each.continues(frame.features)]
            self._follow_scene(frame)
            result = self.detector.postprocess(frame, auxiliaries, options, trace, keep_tracked)
            for detection, track in zip(result.detections, tracks.values(), strict=True):
                category = self.detector.card.categories[track.label]
                detection.track_id = track.id
                detection.label, detection.class_id = category.name, category.id
            return result

    def _follow_scene(self, frame: Frame) -> None:
        """Start new tracks at a cut. A blank frame is none: the next is compared across it."""
        new, grey = frame.features, thumbnail(frame.photo.pixels)
        alike = [old for old in self._recent if (old.version, old.size) == (new.version, new.size)]
        if not any(same_scene(old.outline, new.outline) for old in alike):
            if alike and is_blank(grey):
                return
            if not alike or not share_background(self._thumbnail, grey):
                self._recent.clear()
                self._tracker = self._new_tracker()
        self._recent.append(new)
        self._thumbnail = grey

    def _new_tracker(self) -> Tracker:
        return Tracker(self._ids, self.detector.card.threshold, TrackerConfig())
