"""Consecutive frames of one camera or clip: each passes the network once, and objects keep ids."""

import threading
from collections import defaultdict, deque
from itertools import count
from typing import Any

from trackforge import BYTETRACK

from houghnet.inference.detector import MAX_AUXILIARIES, Detector, Frame, FrameFeatures
from houghnet.inference.options import Options
from houghnet.inference.preprocess.images import ImageLike
from houghnet.inference.replies import Detection
from houghnet.inference.result import Result
from houghnet.inference.trace import Trace

LOST_FRAMES = 30


class Tracks:
    """ByteTrack for each class, under ids that are never used twice."""

    def __init__(self) -> None:
        self._next_id = count(1)
        self._frame = 0
        self._trackers: dict[int, BYTETRACK] = {}
        self._ids: dict[tuple[int, int], tuple[int, int]] = {}
        """(class, the tracker's id) to (our id, the frame that last saw it)."""

    def restart(self) -> None:
        self._trackers.clear()
        self._ids.clear()

    def label(self, detections: list[Detection]) -> None:
        """Set each detection's `track_id`."""
        self._frame += 1
        by_class = defaultdict(list)
        for detection in detections:
            by_class[detection.class_id].append(detection)
        for class_id in sorted(by_class.keys() | self._trackers.keys()):
            if class_id not in self._trackers:  # the caller's threshold has been applied already
                self._trackers[class_id] = BYTETRACK(0, LOST_FRAMES, det_thresh=0)
            own = by_class[class_id]
            rows = [(_corner_and_size(detection), detection.score, 0) for detection in own]
            for track, *_, row in self._trackers[class_id].update(rows):
                if row is not None:
                    known = self._ids.get((class_id, track))
                    own[row].track_id = track_id = known[0] if known else next(self._next_id)
                    self._ids[class_id, track] = track_id, self._frame
        self._ids = {k: v for k, v in self._ids.items() if self._frame - v[1] <= LOST_FRAMES + 1}


def _corner_and_size(detection: Detection) -> list[float]:
    x1, y1, x2, y2 = detection.box
    return [x1, y1, x2 - x1, y2 - y1]


class Stream:
    """The last two frames are the next one's auxiliaries. A cut, or a new size, starts afresh.

    >>> stream = Stream(detector)
    >>> results = [stream(frame) for frame in frames]
    """

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._memories: deque[FrameFeatures] = deque(maxlen=MAX_AUXILIARIES)
        self._tracks = Tracks()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(memory.hidden.nbytes + memory.outline.nbytes for memory in tuple(self._memories))

    def __call__(self, image: ImageLike, **options: Any) -> Result:
        return self.detect(image, Options.parse(options), Trace())

    def check(self, options: Options) -> None:
        options.check(self.detector.card)
        options.check_video()

    def detect(self, image: ImageLike, options: Options, trace: Trace) -> Result:
        self.check(options)
        photo = self.detector.read(image, options, trace)
        return self.advance(self.detector.forward(photo, options, trace), options, trace)

    def advance(self, frame: Frame, options: Options, trace: Trace) -> Result:
        with self._lock:
            memories = [memory for memory in self._memories if memory.continues(frame.features)]
            result = self.detector.postprocess(frame, memories, options, trace)
            if not memories:
                self._tracks.restart()
            self._tracks.label(result.detections)
            self._memories.append(frame.features)
            return result
