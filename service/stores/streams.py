"""Live cameras' streams, by name, under a lifetime and a byte budget."""

import threading

from cachetools import TTLCache

from houghnet.inference import Detector, Result, Stream
from houghnet.inference.options import Options
from houghnet.inference.preprocess.images import ImageLike
from houghnet.inference.trace import Trace

OVERHEAD = 10_000


class StreamTable:
    def __init__(self, seconds: float, budget: int) -> None:
        self._streams: TTLCache[tuple[str, str], Stream] = TTLCache(
            budget, seconds, getsizeof=lambda stream: min(stream.nbytes + OVERHEAD, budget)
        )
        self._lock = threading.Lock()

    def detect(
        self, name: str, detector: Detector, image: ImageLike, options: Options, trace: Trace
    ) -> Result:
        key = detector.name.name, name
        with self._lock:
            stream = self._streams.setdefault(key, Stream(detector))
        stream.detector = detector  # the model may have been reloaded
        result = stream.detect(image, options, trace)
        with self._lock:
            self._streams[key] = stream  # renews its lifetime and its size
        return result

    def expire(self) -> None:
        with self._lock:
            self._streams.expire()
