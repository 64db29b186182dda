"""Drawn frames to an H.264 file, which gets its name only once it can be played."""

from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Self

import av
import numpy as np
from PIL import Image

TIME_BASE = Fraction(1, 90_000)
MAX_GAP_SECONDS = 3600
"""A longer outage is shortened to this, as an MP4 frame lasts at most 2**31 ticks."""


class ClipWriter:
    """A context manager. An exception leaves no file, unless the source is live.

    A live recording cannot be made again, so it is always kept. It is written in fragments: its
    index then takes no memory, and the hidden partial file that SIGKILL leaves can be played.
    """

    def __init__(self, path: Path, rate: Fraction, live: bool = False) -> None:
        self._path, self._partial = path, path.with_name(f".{path.name[-50:]}.partial")
        self._live, self._last_pts, self._cut_seconds = live, -1, 0.0
        fragments = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000"}
        options = fragments | {"flush_packets": "1"} if live else {}
        self._container = av.open(self._partial, "w", "mp4", container_options=options)
        encoder = {"preset": "veryfast"} | ({"tune": "zerolatency"} if live else {})
        self._video = self._container.add_stream("libx264", rate.limit_denominator(1001), encoder)
        self._video.cctx.time_base = TIME_BASE
        self._duration = round(1 / rate / TIME_BASE)

    def add(self, picture: Image.Image, time: float) -> None:
        """Show `picture` from `time` seconds on, at the size of the first picture."""
        if self._last_pts < 0:  # H.264 needs even sides
            self._video.cctx.width, self._video.cctx.height = (
                side + side % 2 for side in picture.size
            )
        frame = av.VideoFrame.from_ndarray(np.asarray(picture))
        latest = float(max(self._last_pts, 0) * TIME_BASE) + MAX_GAP_SECONDS
        self._cut_seconds = max(self._cut_seconds, time - latest)
        pts = round((time - self._cut_seconds) / TIME_BASE)
        frame.pts = self._last_pts = max(pts, self._last_pts + 1)
        frame.time_base = TIME_BASE
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._video.encode(frame):
            packet.duration = self._duration  # which only the last frame keeps
            self._container.mux(packet)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        keep = self._last_pts >= 0 and (kind is None or self._live)
        try:
            with self._container:
                if keep:
                    self._encode(None)
            if keep:
                self._partial.replace(self._path)
        finally:
            if not self._live:
                self._partial.unlink(missing_ok=True)
