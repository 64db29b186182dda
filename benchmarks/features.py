"""What each feature costs through HTTP, Python and the command, as a ratio to plain boxes."""

import json
import shutil
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from PIL import Image

from benchmarks.common import milliseconds
from houghnet.inference import Detector
from houghnet.inference.images import find_files
from houghnet.models.names import DEFAULT_MODEL
from tests.servers import Server
from tests.support import clip, encoded, houghnet, panning

ALL_TASKS = {"tasks": "masks,keypoints"}
FEATURES = {
    "boxes": ("usual", {}),
    "explain=false": ("usual", {"explain": False}),
    "masks and poses": ("usual", ALL_TASKS),
    "100 masks and poses": ("usual", ALL_TASKS | {"threshold": 0}),
    "coco-uoi": ("usual", {"model": "coco-uoi"}),
    "augment=flip": ("usual", {"augment": "flip"}),
    "a thumbnail": ("thumbnail", {}),
    "12 megapixels": ("large", {}),
}
"""Each one's kind of photo, and its options."""


def features(images: Path, count: int = 20) -> None:
    """One client. The features take turns on each photo, and the figures are medians."""
    files = find_files(images)[:count]
    detectors = {name: Detector(name, "cpu") for name in (DEFAULT_MODEL, "coco-uoi")}
    start = time.perf_counter()
    with Server("--device", "cpu") as server:
        print(f"a warm start is ready in {time.perf_counter() - start:.1f} s")
        with Server("--device", "cpu", "--model", "coco-uoi") as other:
            _stills({DEFAULT_MODEL: server, "coco-uoi": other}, detectors, files)
        large = _kinds(files[0])["large"]
        tiled = milliseconds(partial(server.detect, large, tile=True))
        print(f"tiles of 12 megapixels: {tiled:.0f} ms")
        video = clip([frame.resize((960, 540)) for frame in panning(files[0], 40, 1)])
        start = time.perf_counter()
        *lines, last = server.post("/video/clip", content=video).text.splitlines()
        assert json.loads(last) == {"done": True}
        print(f"a 960x540 clip: {len(lines) / (time.perf_counter() - start):.1f} frames/s")
        memory = psutil.Process(server.process.pid).memory_info().rss
        print(f"the server then holds {memory / 1e9:.2f} GB")
    _commands(find_files(images)[: 4 * count])


def _kinds(file: Path) -> dict[str, bytes]:
    image = Image.open(file).convert("RGB")
    large = image.resize((image.width * 25 // 4, image.height * 25 // 4))
    made = {"large": large, "thumbnail": image.reduce(5)}
    return {"usual": file.read_bytes()} | {
        k: encoded(v, "JPEG", quality=90) for k, v in made.items()
    }


def _stills(servers: dict[str, Server], detectors: dict[str, Detector], files: list[Path]) -> None:
    times, added = defaultdict(list), defaultdict(list)
    server, detector = servers[DEFAULT_MODEL], detectors[DEFAULT_MODEL]
    for file in files:
        photos = _kinds(file)
        before, after = (encoded(frame, "JPEG") for frame in panning(file, 2))
        for model in servers:  # the first pass of a shape costs more, whichever feature makes it
            url = servers[model].detect(file, threshold=0).json()["detections"][0]["votes_url"]
            result = detectors[model](file, threshold=0)
            if model == DEFAULT_MODEL:
                pair = {"reference": after, "auxiliary": before}
                others = {
                    "a vote map": (partial(server.get, url), partial(result.vote_map, 0)),
                    "a frame pair": (
                        partial(server.post, "/video", files=pair),
                        partial(detector, after, [before]),
                    ),
                }
        actions = {}
        for name, (kind, options) in FEATURES.items():
            model = (options := dict(options)).pop("model", DEFAULT_MODEL)
            ways = servers[model].detect, detectors[model]
            actions[name] = [partial(way, photos[kind], **options) for way in ways]
        for name, ways in (actions | others).items():
            times[name].append([milliseconds(way) for way in ways])
        for kind in ("usual", "large"):
            start = time.perf_counter()
            infer = server.detect(photos[kind]).json()["timing_ms"]["infer"]
            added[kind].append(1000 * (time.perf_counter() - start) - infer)
    for name, own in times.items():
        (http, python), ratios = np.median(own, 0), np.median(np.divide(own, times["boxes"]), 0)
        print(f"{name:<22}HTTP {http:4.0f} ms {ratios[0]:5.2f}x", end="  ")
        print(f"Python {python:4.0f} ms {ratios[1]:5.2f}x")
    for kind, own in added.items():
        print(f"the service adds {np.median(own):.1f} ms to the engine for a {kind} photo")


def _commands(files: list[Path]) -> None:
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "photos").mkdir()
        for file in files:
            shutil.copy(file, folder)
        for number, (name, source) in enumerate(
            (("one photo", files[0]), (f"{len(files)} photos", folder))
        ):
            start = time.perf_counter()
            houghnet("predict", source, "--out", f"{scratch}/{number}").check_returncode()
            print(f"houghnet predict, {name}: {time.perf_counter() - start:.1f} s")
    print(f"houghnet --help: {milliseconds(partial(houghnet, '--help')):.0f} ms")
