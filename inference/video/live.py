"""Cameras and network streams, which do not wait for their reader."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import av
import cv2

from houghnet.inference.video.frames import PIXEL_LIMIT, VideoFrame, to_photo
from houghnet.models.errors import InputError

SCHEMES = ("rtsp", "rtsps", "http", "https")
TIMEOUT_SECONDS = 10
"""A source that is silent for so long is connected to again."""
RETRY_SECONDS = (0.25, 5)
"""The first and the longest wait before a new attempt."""
MAX_PACKETS = 1000
"""Reached only if a stream has no key frames and its reader stalls."""
_OPTIONS = PIXEL_LIMIT | {
    "format_whitelist": "rtsp,mpjpeg,mjpeg,mpegts,flv",
    "protocol_whitelist": "http,https,tcp,tls,rtp,udp",
    "rtsp_flags": "prefer_tcp",  # UDP loses packets
    "allowed_media_types": "video",
    # By default, FFmpeg studies a stream for five seconds.
    "analyzeduration": "500000",
    "fpsprobesize": "0",
}


class _Encoded(NamedTuple):
    """A network stream's packet. Its decoder outlives the connection."""

    packet: av.Packet[av.VideoStream]
    decoder: av.VideoCodecContext
    pixel_aspect: av.AVRational


class _Arrival(NamedTuple):
    number: int
    time: float
    data: _Encoded | av.VideoFrame
    """A local camera's frames come decoded."""


def is_live(source: str | int) -> bool:
    """Whether it is written as an address or a camera's number."""
    return bool(re.fullmatch(r"[0-9]{1,3}|[a-zA-Z][\w+.-]+://.*", str(source), re.DOTALL))


def public_name(source: str | int) -> str:
    """The scheme, host and port alone, as cameras also take passwords in paths and queries."""
    scheme, found, rest = str(source).partition("://")
    if not found:
        return f"camera {source}"
    login, _, rest = rest.rpartition("@")
    host = re.match(r"([\w.-]+|\[[\w:.%]+\])(:\d+)?(?=[/?#]|$)", rest)
    if not host or re.search(r"[/?].*=", login):  # then the @ may be inside a query's password
        return f"{scheme}://..."
    return f"{scheme}://{host[0]}"


class LiveSource:
    """An RTSP or MJPEG address, or a camera's number.

    A thread receives packets, and drops those that wait whenever a key frame comes. The reader
    decodes what is left and takes the last frame, so even a slow decoder does not fall behind.
    """

    def __init__(self, source: str | int, say: Callable[[str], None]) -> None:
        self._source, self._say, self.name = str(source), say, public_name(source)
        scheme, found, rest = self._source.partition("://")
        if found:
            if scheme.lower() not in SCHEMES:
                raise InputError(f"{self.name}: an address starts with {', '.join(SCHEMES)}")
            self._source = f"{scheme.lower()}://{rest}"
        self._waiting: deque[_Arrival] = deque(maxlen=MAX_PACKETS)
        self._changed = threading.Condition()
        self._stopped = False
        self._error: Exception | None = None

    def stop(self) -> None:
        """End `frames` after the current one. A signal handler or another thread may call this."""
        self._stopped = True

    def frames(self, long_side: int, every: int = 1) -> Generator[VideoFrame]:
        """The newest frame each time, at least `every` after the one before. It never ends.

        A source that gives no frame at first raises `InputError`. Later, it is tried for ever.
        """
        receiver = threading.Thread(target=self._receive, name="live source", daemon=True)
        receiver.start()
        start, due, decoded = None, 0, -1
        try:
            while arrivals := self._take():
                newest, last = None, arrivals[-1]
                for number, _, data in arrivals:
                    newest = _decode(data, after_gap=number != decoded + 1) or newest
                    decoded = number
                if not newest and start is None and last.number > MAX_PACKETS:
                    raise InputError(f"{self.name} cannot be read: no frame can be decoded")
                if newest and last.number >= due:
                    start, due = start or last.time, last.number + every
                    aspect = last.data.pixel_aspect if isinstance(last.data, _Encoded) else None
                    yield VideoFrame(
                        last.number, last.time - start, to_photo(newest, long_side, aspect)
                    )
        finally:
            self.stop()
            receiver.join(timeout=1)  # on a silent connection, it ends at the timeout

    def _take(self) -> list[_Arrival]:
        """The packets that have come, or none once stopped."""
        with self._changed:
            while not self._stopped:
                if self._error:
                    raise self._error
                if self._waiting:
                    return [self._waiting.popleft() for _ in range(len(self._waiting))]
                self._changed.wait(0.1)
        return []

    def _receive(self) -> None:
        number, wait, lost = 0, RETRY_SECONDS[0], False
        while not self._stopped:
            cause = "the stream ended"
            try:
                read = _read_address if "://" in self._source else _read_camera
                with closing(read(self._source)) as received:
                    for data in received:
                        if self._stopped:
                            return
                        if lost:
                            self._say(f"{self.name} is back")
                        self._put(_Arrival(number, time.monotonic(), data))
                        number, wait, lost = number + 1, RETRY_SECONDS[0], False
            except Exception as error:
                cause = _cause(error)
            if not number:
                self._error = InputError(f"{self.name} cannot be read: {cause}")
                return
            with self._changed:  # or the reader would take these for the next connection's
                self._waiting.clear()
            if not lost and not self._stopped:
                self._say(f"{self.name} was lost ({cause}): reconnecting")
            time.sleep(wait)
            wait, lost = min(2 * wait, RETRY_SECONDS[1]), True

    def _put(self, arrival: _Arrival) -> None:
        with self._changed:
            if isinstance(arrival.data, av.VideoFrame) or arrival.data.packet.is_keyframe:
                self._waiting.clear()
            self._waiting.append(arrival)
            self._changed.notify()


def _read_address(address: str) -> Generator[_Encoded]:
    with av.open(address, options=_OPTIONS, timeout=TIMEOUT_SECONDS) as container:
        videos = [video for video in container.streams.video if video.cctx]
        if not videos:
            raise InputError("it has no video stream that can be decoded")
        video = videos[0]
        video.cctx.options |= PIXEL_LIMIT
        for packet in container.demux(video):
            if packet.size and not packet.is_corrupt:
                yield _Encoded(packet, video.cctx, video.sample_aspect_ratio)


def _read_camera(number: str) -> Generator[av.VideoFrame]:
    camera = cv2.VideoCapture(int(number))
    try:
        if not camera.isOpened():
            raise InputError("there is no such camera, or it is in use")
        while (read := camera.read())[0]:
            yield av.VideoFrame.from_ndarray(read[1].astype("uint8", copy=False), "bgr24")
    finally:
        camera.release()


def _decode(data: _Encoded | av.VideoFrame, after_gap: bool) -> av.VideoFrame | None:
    if isinstance(data, av.VideoFrame):
        return data
    try:
        if after_gap and data.decoder.is_open:
            data.decoder.flush_buffers()  # or it would give frames from before the gap
        return next(reversed(data.decoder.decode(data.packet)), None)
    except av.FFmpegError:  # a damaged packet costs one frame
        return None


def _cause(error: Exception) -> str:
    """Never the message of FFmpeg's errors, which holds the address and so the password."""
    if isinstance(error, av.ExitError):
        return f"it was silent for {TIMEOUT_SECONDS} s"
    if isinstance(error, av.InvalidDataError | av.ArgumentError):
        return "it is not an RTSP or MJPEG stream"
    if isinstance(error, av.FFmpegError):
        return str(error.strerror)
    return str(error) if isinstance(error, InputError) else type(error).__name__
