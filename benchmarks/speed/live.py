"""`houghnet predict` on a live source: whether its memory and its delay stay flat."""

import json
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import psutil

from houghnet.inference.video.clips import Clip
from tests.cameras import Camera, shown_number

PARTS = 10


def live(video: Path, minutes: float = 10, stream: str = "mjpeg", device: str = "cpu") -> None:
    """A camera on loopback repeats `video` at 25 frames a second, as `mjpeg` or as `mpegts`.

    A frame's delay is from its capture until its line is on disk. Each frame shows its own number,
    which is read back from the drawn clip, so time in sockets and in FFmpeg counts too.
    """
    with video.open("rb") as file:
        pictures = [frame.photo.pixels for frame in islice(Clip(file).frames(800), 150)]
    with TemporaryDirectory() as out, Camera(pictures) as camera:
        command = [sys.executable, "-m", "houghnet.cli", "predict", camera.address(stream)]
        with subprocess.Popen([*command, "--out", out, "--device", device]) as run:
            try:
                samples = _watch(run, Path(out), 60 * minutes)
            finally:
                run.send_signal(signal.SIGINT)
        (drawn,) = Path(out).glob("drawn/*.mp4")
        with av.open(drawn) as clip:
            numbers = [shown_number(frame.to_ndarray(format="rgb24")) for frame in clip.decode()]
        written = json.loads((Path(out) / "results.jsonl").read_text())["frames"]
    print(f"Exit code {run.returncode}, {written} frames done, {len(numbers)} in the drawn clip")
    times, memory = np.transpose(samples)
    delays = times - camera.began - np.array(numbers[: len(times)]) / camera.rate
    for part in np.array_split(np.arange(len(times)), PARTS):
        print(
            f"to {times[part[-1]] - times[0]:4.0f} s: {memory[part].max():.0f} MB,"
            f" delay {np.median(delays[part]):.2f} s, at most {delays[part].max():.2f} s"
        )


def _watch(run: subprocess.Popen[bytes], out: Path, seconds: float) -> list[tuple[float, float]]:
    """When each line came, and the megabytes in use then."""
    while not (files := list(out.glob("clips/*"))):
        assert run.poll() is None, "the command has failed"
        time.sleep(0.01)
    process, end, samples = psutil.Process(run.pid), time.monotonic() + seconds, []
    with files[0].open("rb") as lines:
        while (now := time.monotonic()) < end:
            samples += [(now, process.memory_info().rss / 1e6)] * lines.read().count(b"\n")
            time.sleep(0.01)
    return samples
