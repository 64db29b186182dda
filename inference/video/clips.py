"""Video files, read a frame at a time, so that memory stays flat."""

import heapq
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import IO, Any

import av

from houghnet.inference.video.frames import MAX_FRAME_PIXELS, PIXEL_LIMIT, VideoFrame, to_photo
from houghnet.models.errors import InputError, TooLargeError, UnsupportedMediaError

_FORMATS = {
    "mov": ".mp4 .m4v .mov .qt .3gp .3g2 .3gpp .f4v .lrv .mj2 .ismv",
    "matroska": ".mkv .webm",
    "avi": ".avi .divx",
    "mpegts": ".ts .mts .m2ts .m2t .tod",
    "mpeg": ".mpg .mpeg .mpe .m2p .vob",
    "flv": ".flv",
}
"""FFmpeg's demuxers that may run, and their files' suffixes."""
SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())
# Playlists and the like would make FFmpeg open other files or URLs.
_OPTIONS = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"} | PIXEL_LIMIT
MAX_GAP_SECONDS = 10
"""In an MPEG stream, a longer step between frames is a joint between two recordings."""


class Clip:
    """An open video. A file that is not one is refused here, before any frame is asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._container = av.open(file, "r", options=_OPTIONS)
        except av.FFmpegError, OSError:
            raise UnsupportedMediaError(
                "the file is not a whole video in MP4, MOV, 3GP, MKV, WebM, AVI, MPEG or FLV"
            ) from None
        videos = [video for video in self._container.streams.video if video.cctx]
        if not videos:
            raise UnsupportedMediaError("the file has no video stream that can be decoded")
        self._video = video = videos[0]
        if video.cctx.width * video.cctx.height > MAX_FRAME_PIXELS:
            raise TooLargeError(
                f"frames are {video.cctx.width}x{video.cctx.height},"
                f" and the limit is {MAX_FRAME_PIXELS // 10**6} megapixels"
            )
        video.cctx.options |= PIXEL_LIMIT
        self._format = self._container.format.name
        self._joinable = self._format in ("mpeg", "mpegts")
        rate = video.average_rate or video.guessed_rate or 25
        self.rate = Fraction(rate.numerator, rate.denominator)
        self.length: int | None = video.frames or None
        self.skipped = 0
        """The damaged frames so far."""

    @property
    def warning(self) -> str | None:
        if not self.skipped:
            return None
        return f"{self.skipped} damaged frame{' was' if self.skipped == 1 else 's were'} skipped"

    def frames(self, long_side: int, every: int = 1) -> Iterator[VideoFrame]:
        """Every `every`th frame, reduced if larger than twice `long_side`.

        A file that ends early gives the frames that it has, and then raises `InputError`.
        """
        interval, pixel_aspect = float(1 / self.rate), self._video.sample_aspect_ratio
        max_gap = max(MAX_GAP_SECONDS, 2 * interval) if self._joinable else math.inf
        time, offset, tick = None, 0.0, float(self._video.time_base or 0)
        with self._container:
            for number, frame in self._decode():
                stamp = frame.dts if self._format == "avi" else frame.pts  # AVI stores no pts
                seconds = -math.inf if stamp is None else stamp * tick
                if time is None or not 0 < seconds + offset - time <= max_gap:
                    time = 0.0 if time is None else time + interval
                    offset = offset if stamp is None else time - seconds
                else:
                    time = seconds + offset
                if number % every == 0:
                    yield VideoFrame(number, time, to_photo(frame, long_side, pixel_aspect))
        if time is None:
            raise InputError(
                "the video has no frames" + " that can be decoded" * bool(self.skipped)
            )

    def _decode(self) -> Iterator[tuple[int, av.VideoFrame]]:
        """Numbered frames. A damaged one keeps its number, so that the rest keep theirs."""
        number = 0
        damaged: list[float] = []  # timestamps, as packets do not come in the order of display
        for packet in self._packets():
            try:
                frames = self._video.decode(packet)
            except av.FFmpegError:
                self.skipped += 1
                heapq.heappush(damaged, -math.inf if packet is None else packet.pts or -math.inf)
                continue
            for frame in frames:
                while damaged and (frame.pts is None or damaged[0] < frame.pts):
                    heapq.heappop(damaged)
                    number += 1
                yield number, frame
                number += 1

    def _packets(self) -> Iterator[av.Packet[Any] | None]:
        """The video's packets, None to drain the decoder, then an error if some are missing."""
        declared, streams = self._declared_length()
        reached, cut_short = 0.0, False
        try:
            for packet in self._container.demux(streams):
                if packet.size:
                    start = (packet.dts if packet.pts is None else packet.pts) or 0
                    end = (start + (packet.duration or 0)) * packet.time_base
                    reached = max(reached, float(end))
                    cut_short = packet.is_corrupt
                    if packet.stream is self._video:
                        yield packet
        except av.FFmpegError as error:
            yield None
            raise InputError(
                f"the video is damaged after {reached:.2f} s: {error.strerror}"
            ) from None
        yield None
        # The last frame's duration is often unknown, and sound is padded.
        if cut_short or reached < declared - 2 / self.rate - 0.1:
            whole = f", at {reached:.2f} s of {declared:.2f}" if declared else ""
            raise InputError(f"the file ends early{whole}")

    def _declared_length(self) -> tuple[float, tuple[av.stream.Stream, ...]]:
        """The seconds that the header promises, or 0, and the streams that they are those of."""
        video, container = self._video, self._container
        if self._joinable:  # there is no header
            return 0, (video,)
        # Of an AVI, FFmpeg's `duration` is that of the bytes that are there.
        ticks = video.frames if self._format == "avi" else video.duration
        if ticks and video.time_base:
            return float(ticks * video.time_base), (video,)
        return (container.duration or 0) / av.time_base, tuple(container.streams)
