"""A clip or a live source in, a tracked result for each frame out."""

import logging
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from houghnet.inference.detector import Detector
from houghnet.inference.frame import Frame
from houghnet.inference.options import Options
from houghnet.inference.preprocess.images import open_file
from houghnet.inference.result import Result
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.inference.video.clips import Clip
from houghnet.inference.video.frames import VideoFrame
from houghnet.inference.video.live import LiveSource, is_live
from houghnet.inference.video.streams import Stream
from houghnet.models.errors import InputError

Results = Generator[tuple[VideoFrame, Result]]
log = logging.getLogger("houghnet")


def track(detector: Detector, source: str | Path | int, every: int = 1, **options: Any) -> Results:
    """Detect and track in a video file, an RTSP or MJPEG address, or a camera's number.

    A live source gives its newest frame each time, reconnects, and ends only when the loop is left.
    `every` keeps each Nth frame, and the other options are `Detector`'s.

    >>> for frame, result in track(detector, "rtsp://camera.local/stream"):
    ...     print(frame.time, [(found.track_id, found.label) for found in result.detections])
    """
    chosen = Options.parse(options)
    if every < 1:
        raise InputError(f"every must be 1 or more, not {every}")
    if not isinstance(source, Path) and is_live(source):
        yield from detect_live(detector, LiveSource(source, log.warning), chosen, every)
        return
    with open_file(Path(str(source))) as file:
        clip = Clip(file)
        yield from detect_clip(detector, clip, chosen, every, Trace())
    if clip.warning:
        log.warning("%s: %s", source, clip.warning)


def detect_clip(
    detector: Detector, clip: Clip, options: Options, every: int, trace: Trace
) -> Results:
    """Frames pass the network side by side, and end in order."""
    stream = Stream(detector)
    stream.check(options)

    def forward(frame: VideoFrame) -> tuple[VideoFrame, Frame, Trace]:
        frame_trace = Trace(trace.check)
        return frame, detector.forward(frame.photo, options, frame_trace), frame_trace

    frames = clip.frames(detector.size(options), every)
    for frame, passed, frame_trace in threaded_map(forward, frames, detector.runtime.capacity + 1):
        yield frame, stream.advance(passed, options, frame_trace, float(every / clip.rate))


def detect_live(detector: Detector, source: LiveSource, options: Options, every: int) -> Results:
    """One frame at a time, since a frame that is read ahead only grows old."""
    stream = Stream(detector)
    stream.check(options)
    with closing(source.frames(detector.size(options), every)) as frames:
        previous = 0.0
        for frame in frames:
            trace = Trace()
            passed = detector.forward(frame.photo, options, trace)
            yield frame, stream.advance(passed, options, trace, frame.time - previous)
            previous = frame.time
