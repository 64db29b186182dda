"""What each feature costs on each kind of photo, through HTTP, Python and the command."""

import time
from collections.abc import Callable
from functools import partial
from io import BytesIO
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from httpx import Response
from PIL import Image

from benchmarks.common import milliseconds
from houghnet.inference import Detector
from houghnet.inference.preprocess.images import find_files
from houghnet.models.spec.names import DEFAULT_MODEL
from tests.servers import Server
from tests.support import ASTRONAUT, encoded, houghnet, panning

Choices = dict[str, Any]
Pair = tuple[float, float]
"""Milliseconds over HTTP, and from Python."""
FEATURES: dict[str, Choices] = {
    "boxes": {},
    "masks": {"tasks": "masks"},
    "poses": {"tasks": "keypoints"},
    "masks and poses": {"tasks": "masks,keypoints"},
    "coco-uoi": {"model": "coco-uoi"},
    "augment=flip": {"augment": "flip"},
    "tiles": {"tile": True},
}
COMMANDS = FEATURES | {"vote maps": {"votes": True}}


def kinds(files: list[Path]) -> dict[str, tuple[list[bytes], Choices]]:
    """Each kind's JPEGs, and the options that all its requests have."""
    few = [Image.open(file).convert("RGB") for file in files[: len(files) // 4]]
    person = Image.open(ASTRONAUT).resize((56, 82), box=(18, 0, 324, 448))
    crowd = Image.fromarray(np.tile(person, (8, 14, 1)))
    jpeg = partial(encoded, file_format="JPEG", quality=90)
    return {
        "usual": ([file.read_bytes() for file in files], {}),
        "thumbnail": ([jpeg(image.reduce(5)) for image in few], {}),
        "12 megapixels": ([jpeg(image.resize((4000, 3000))) for image in few], {}),
        "crowd of 100": ([jpeg(crowd)] * len(few), {"threshold": 0, "classes": "person"}),
    }


def features(images: Path, count: int = 32) -> None:
    """One client, and medians. Requests are shuffled, as a change of shape costs time."""
    detectors = {name: Detector(name, "cpu") for name in (DEFAULT_MODEL, "coco-uoi")}
    start = time.perf_counter()
    with Server("--device", "cpu") as server:
        print(f"a warm start is ready in {time.perf_counter() - start:.1f} s")
        with Server("--device", "cpu", "--model", "coco-uoi") as other:
            servers = {DEFAULT_MODEL: server, "coco-uoi": other}
            for kind, (photos, common) in kinds(find_files(images)[:count]).items():
                timers = {
                    name: partial(_still, servers, detectors, common | own)
                    for name, own in FEATURES.items()
                }
                for name, timer in (("a frame pair", _pair), ("a vote map", _vote_map)):
                    timers[name] = partial(timer, server, detectors[DEFAULT_MODEL], common)
                times = np.zeros((len(timers), len(photos), 2))
                jobs = list(product(enumerate(timers.values()), enumerate(photos)))
                for (row, timer), (column, photo) in Random(0).sample(jobs, len(jobs)):
                    times[row, column] = timer(photo)
                found, added, keeping = np.median([_service(server, common, p) for p in photos], 0)
                print(f"{kind}: {found:.0f} detections. The service adds {added:.1f} ms,", end=" ")
                print(f"and keeping votes {keeping:.1%}")
                _report(dict(zip(timers, times, strict=True)))
        memory = psutil.Process(server.process.pid).memory_info().rss
        print(f"the server then holds {memory / 1e9:.2f} GB")


def _timed(http: Callable[[], Response], python: Callable[[], object]) -> Pair:
    return milliseconds(lambda: http().raise_for_status()), milliseconds(python)


def _still(
    servers: dict[str, Server], detectors: dict[str, Detector], options: Choices, photo: bytes
) -> Pair:
    model = (options := dict(options)).pop("model", DEFAULT_MODEL)
    return _timed(
        *(partial(way, photo, **options) for way in (servers[model].detect, detectors[model]))
    )


def _pair(server: Server, detector: Detector, options: Choices, photo: bytes) -> Pair:
    before, after = (encoded(frame, "JPEG") for frame in panning(BytesIO(photo), 2))
    files = {"reference": after, "auxiliary": before}
    return _timed(
        partial(server.post, "/video", params=options, files=files),
        partial(detector, after, [before], **options),
    )


def _vote_map(server: Server, detector: Detector, options: Choices, photo: bytes) -> Pair:
    options = options | {"threshold": 0}
    url = server.detect(photo, **options).json()["detections"][0]["votes_url"]
    return _timed(partial(server.get, url), partial(detector(photo, **options).vote_map, 0))


def _service(server: Server, options: Choices, photo: bytes) -> tuple[int, float, float]:
    """The detections, the client's wait beyond the engine's time, and the votes' share of it."""

    def request(*, explain: bool) -> tuple[int, float, float]:
        start = time.perf_counter()
        reply = server.detect(photo, explain=explain, **options).json()
        waited, engine = 1000 * (time.perf_counter() - start), reply["timing_ms"]["infer"]
        return len(reply["detections"]), waited - engine, waited

    (found, added, waited), (_, without, _) = request(explain=True), request(explain=False)
    return found, added, (added - without) / waited  # the engine does the same for both


def _report(times: dict[str, np.ndarray]) -> None:
    for name, own in times.items():
        (http, python), ratios = np.median(own, 0), np.median(np.divide(own, times["boxes"]), 0)
        print(f"  {name:<18}HTTP {http:4.0f} ms {ratios[0]:5.2f}x", end="  ")
        print(f"Python {python:4.0f} ms {ratios[1]:5.2f}x", flush=True)


def folders(images: Path, count: int = 48) -> None:
    """`houghnet predict` on a folder, drawing included. Starting up is timed apart."""
    helps = [milliseconds(partial(houghnet, "--help")) for _ in range(5)]
    print(f"--help: {np.median(helps):.0f} ms")
    for kind, (photos, common) in kinds(find_files(images)[:count]).items():
        with TemporaryDirectory() as scratch:
            (folder := Path(scratch) / "photos").mkdir()
            for number, photo in enumerate(photos):
                (folder / f"{number}.jpg").write_bytes(photo)
            for name, own in COMMANDS.items():
                run = partial(_predict, folder, Path(scratch) / name, common | own)
                whole, start = milliseconds(run), milliseconds(run)  # nothing is left to resume
                each = (whole - start) / len(photos)
                print(f"{kind:<15}{name:<18}{each:5.0f} ms a photo, after {start:.0f}", flush=True)


def _predict(folder: Path, out: Path, options: Choices) -> None:
    flags = [f"--{name}" if own is True else f"--{name}={own}" for name, own in options.items()]
    houghnet("predict", folder, "--out", out, "--device", "cpu", *flags).check_returncode()
