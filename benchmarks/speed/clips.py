"""A long clip through HTTP, Python and the command."""

import json
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import psutil

from benchmarks.common import milliseconds
from houghnet.inference import Detector, Stream
from houghnet.inference.video.clips import Clip
from tests.servers import Server
from tests.support import houghnet


def clips(video: Path, minutes: float = 10, every: int = 15) -> None:
    """`video`, repeated until it lasts so long. Every frame is decoded, and each Nth detected."""
    with TemporaryDirectory() as scratch:
        _repeat(video, long := Path(scratch) / "long.mp4", 60 * minutes)
        with Server("--device", "cpu") as server:
            process, start = psutil.Process(server.process.pid), time.perf_counter()
            seen = [
                (time.perf_counter() - start, process.memory_info().rss / 1e9)
                for _ in _frames(server, long, every)
            ]
        frames, memory = len(seen), [gigabytes for _, gigabytes in seen]
        print(f"{long.stat().st_size / 1e6:.0f} MB, {frames} frames detected")
        print(f"HTTP {frames / seen[-1][0]:.1f} frames/s, the first after {seen[0][0]:.1f} s")
        print(f"{max(memory[: frames // 10]):.2f} GB in the first tenth, {max(memory):.2f} in all")

        stream = Stream(Detector(device="cpu"))

        def python() -> None:
            with long.open("rb") as file:
                for frame in Clip(file).frames(stream.detector.card.size, every):
                    stream(frame.photo.pixels, explain=False)

        def command() -> None:
            options = ["--out", f"{scratch}/out", "--device", "cpu", "--every", every]
            houghnet("predict", long, *options).check_returncode()

        for name, way in (("Python", python), ("houghnet predict, which also draws", command)):
            print(f"{name}: {1000 * frames / milliseconds(way):.1f} frames/s", flush=True)


def _frames(server: Server, video: Path, every: int) -> Iterator[None]:
    with (
        video.open("rb") as file,
        server.stream("POST", "/video/clip", params={"every": every}, content=file) as reply,
    ):
        for line in reply.raise_for_status().iter_lines():
            if "frame" not in (row := json.loads(line)):
                assert row == {"done": True}, row
                return
            yield
    raise AssertionError("the reply broke off")


def _repeat(video: Path, out: Path, seconds: float) -> None:
    """Packets are copied, so nothing is encoded again."""
    with av.open(video) as source, av.open(out, "w") as target:
        old = source.streams.video[0]
        new = target.add_stream_from_template(old)
        for turn in count():
            source.seek(0)
            for packet in source.demux(old):
                if packet.dts is not None:
                    packet.pts += turn * old.duration
                    packet.dts += turn * old.duration
                    if packet.dts * old.time_base >= seconds:
                        return
                    packet.stream = new
                    target.mux(packet)
