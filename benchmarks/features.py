"""What each feature costs, as a ratio to plain boxes on the same photos."""

import json
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import milliseconds
from houghnet.inference import Detector
from houghnet.inference.images import find_files
from tests.servers import Server
from tests.support import clip, encoded, houghnet, panning


def features(images: Path, count: int = 20) -> None:
    """One client. The features take turns on each photo, and the figures are medians."""
    files = find_files(images)[:count]
    detector, start = Detector(device="cpu"), time.perf_counter()
    with Server("--device", "cpu") as server:
        print(f"a warm start is ready in {time.perf_counter() - start:.1f} s")
        times: dict[str, list[float]] = defaultdict(list)
        added: dict[str, list[float]] = defaultdict(list)

        def post(path: str, **parts: bytes) -> dict:
            return server.post(path, files=parts).raise_for_status().json()

        for file in files:
            photo, image = file.read_bytes(), Image.open(file).convert("RGB")
            large = encoded(
                image.resize((image.width * 25 // 4, image.height * 25 // 4)), "JPEG", quality=90
            )
            before, after = (encoded(frame, "JPEG") for frame in panning(file, 2))
            votes = post("/detect?threshold=0&max_detections=1", image=photo)["detections"][0][
                "votes_url"
            ]
            detector(photo)
            actions = {
                "boxes": partial(post, "/detect", image=photo),
                "boxes, explain=false": partial(post, "/detect?explain=false", image=photo),
                "boxes, masks and poses": partial(
                    post, "/detect?tasks=masks,keypoints", image=photo
                ),
                "100 masks and poses": partial(
                    post, "/detect?tasks=masks,keypoints&threshold=0", image=photo
                ),
                "12 megapixels": partial(post, "/detect", image=large),
                "a frame pair": partial(post, "/video", reference=after, auxiliary=before),
                "a vote map": partial(server.get, votes),
                "boxes, in Python": partial(detector, photo),
            }
            for name, action in actions.items():
                times[name].append(milliseconds(action))
            for name, data in (("a usual photo", photo), ("12 megapixels", large)):
                start = time.perf_counter()
                infer = post("/detect", image=data)["timing_ms"]["infer"]
                added[name].append(1000 * (time.perf_counter() - start) - infer)
        for name, own in times.items():
            ratio = np.median(np.divide(own, times["boxes"]))
            print(f"{name:<26}{np.median(own):7.0f} ms {ratio:6.2f}x")
        for name, own in added.items():
            print(f"the service adds {np.median(own):.1f} ms to the engine for {name}")

        tiled = milliseconds(partial(post, "/detect?tile=true", image=large))
        print(f"tiles of 12 megapixels: {tiled:.0f} ms")
        video, start = (
            clip([frame.resize((960, 540)) for frame in panning(files[0], 40, 1)]),
            time.perf_counter(),
        )
        *lines, last = server.post("/video/clip", content=video).text.splitlines()
        assert json.loads(last) == {"done": True}
        print(f"a 960x540 clip: {len(lines) / (time.perf_counter() - start):.1f} frames/s")
    print(f"houghnet --help: {milliseconds(partial(houghnet, '--help')):.0f} ms")
