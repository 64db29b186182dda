"""Video files, read and detected a frame at a time, so that memory stays flat."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import av
import numpy as np
from PIL import Image

from houghnet.inference.detector import Detector, Frame
from houghnet.inference.options import Options
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.replies import FrameReply
from houghnet.inference.result import Result
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.inference.video.streams import Stream
from houghnet.models.errors import InputError, TooLargeError, UnsupportedMediaError

SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".flv"}
)
MAX_FRAME_PIXELS = 36_000_000  # 8K
# Playlists and the like would make FFmpeg open other files or URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv", "protocol_whitelist": "none"}


class ClipFrame(NamedTuple):
    number: int
    time: float
    photo: Photo


class Clip:
    """An open video. A file that is not one is refused here, before any frame is asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        limit = {"max_pixels": str(MAX_FRAME_PIXELS)}
        try:
            self._container = av.open(file, "r", options=_OPTIONS | limit, metadata_errors="ignore")
        except (av.FFmpegError, OSError):
            raise UnsupportedMediaError(
                "the file is not a whole video in MP4, MOV, MKV, WebM, AVI, MPEG or FLV"
            ) from None
        videos = [video for video in self._container.streams.video if video.codec_context]
        if not videos:
            raise UnsupportedMediaError("the file has no video stream that can be decoded")
        self._video = videos[0]
        if self._video.width * self._video.height > MAX_FRAME_PIXELS:
            raise TooLargeError(
                f"frames are {self._video.width}x{self._video.height},"
                f" and the limit is {MAX_FRAME_PIXELS // 10**6} megapixels"
            )
        self._video.codec_context.options |= limit
        self.length: int | None = self._video.frames or None
        self.rate = self._video.average_rate or self._video.guessed_rate or Fraction(25)

    def frames(self, long_side: int, every: int = 1) -> Iterator[ClipFrame]:
        """Every `every`th frame, upright, and reduced if larger than twice `long_side`."""
        start, number = None, 0
        try:
            with self._container:
                numbered = enumerate(self._container.decode(self._video))
                for number, frame in islice(numbered, 0, None, every):
                    time = float(number / self.rate) if frame.pts is None else frame.time
                    start = time if start is None else start
                    yield ClipFrame(number, round(time - start, 4), _upright(frame, long_side))
        except av.FFmpegError as error:
            raise InputError(
                f"the video is damaged after frame {number}: {error.strerror}"
            ) from None
        if start is None:
            raise InputError("the video has no frames")


class ClipWriter:
    """Drawn frames to an H.264 file."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._container = av.open(path, "w")
        self._video = self._container.add_stream(
            "libx264", rate.limit_denominator(1001), {"preset": "veryfast"}
        )
        self._started = False

    def add(self, picture: Image.Image) -> None:
        if not self._started:  # H.264 needs even sides
            self._video.width, self._video.height = (side + side % 2 for side in picture.size)
            self._started = True
        self._container.mux(self._video.encode(av.VideoFrame.from_ndarray(np.asarray(picture))))

    def close(self) -> None:
        if self._started:
            self._container.mux(self._video.encode(None))
        self._container.close()


def _upright(frame: av.VideoFrame, long_side: int) -> Photo:
    size = frame.width, frame.height
    factor = max(1, max(size) // (2 * long_side))
    width, height = (max(1, side // factor) for side in size)
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    turns = round(frame.rotation / 90)
    upright = np.ascontiguousarray(np.rot90(pixels, turns), np.uint8)
    return Photo(upright, *(size[::-1] if turns % 2 else size))


def detect_clip(
    detector: Detector, clip: Clip, options: Options, every: int, trace: Trace
) -> Iterator[tuple[ClipFrame, Result]]:
    """Frames pass the network side by side, and end in order."""
    stream = Stream(detector)
    stream.check(options)

    def forward(frame: ClipFrame) -> tuple[ClipFrame, Frame, Trace]:
        own = Trace(trace.check)
        return frame, detector.forward(frame.photo, options, own), own

    frames = clip.frames(detector.size(options), every)
    return (
        (frame, stream.advance(observed, options, own))
        for frame, observed, own in threaded_map(forward, frames, detector.runtime.capacity + 1)
    )


def frame_line(frame: ClipFrame, result: Result) -> str:
    reply = FrameReply(frame=frame.number, time=frame.time, detections=result.detections)
    return reply.model_dump_json(exclude_none=True) + "\n"
