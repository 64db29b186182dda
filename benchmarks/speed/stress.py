"""One local server under overload, a soak and huge uploads. Every loop has a fixed length."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.common import post_all
from houghnet.inference.preprocess.images import find_files
from tests.servers import Server
from tests.support import clip, encoded, panning


@contextmanager
def sampling(measure: Callable[[], float], interval: float) -> Iterator[list[float]]:
    samples: list[float] = []
    done = threading.Event()

    def loop() -> None:
        while not done.wait(interval):
            samples.append(measure())

    (thread := threading.Thread(target=loop)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def stress(images: Path, soak: int = 3000) -> None:
    """Goodput and health with many clients, then memory."""
    files = find_files(images)
    with Server("--device", "cpu") as server:
        process = psutil.Process(server.process.pid)

        def gigabytes() -> float:
            return process.memory_info().rss / 1e9

        _overload(server, [file.read_bytes() for file in files[:100]])
        _soak(server, files, soak, gigabytes)
        huge = Image.open(files[0]).convert("RGB").resize((11_600, 8_700))
        for kind, options in (("JPEG", {}), ("PNG", {"compress_level": 1})):
            data = encoded(huge, kind, **options)
            with sampling(gigabytes, 0.02) as memory:
                replies, seconds = post_all([(f"{server.url}/detect", data)] * 20, 20)
            print(
                f"20 uploads of 100 megapixels, {kind} of {len(data) / 1e6:.0f} MB:"
                f" {dict(Counter(r.status for r in replies))} in {seconds:.0f} s,"
                f" peak {max(memory):.2f} GB"
            )


def _overload(server: Server, photos: list[bytes]) -> None:
    def health() -> float:
        return 1000 * server.get("/health/live").raise_for_status().elapsed.total_seconds()

    requests = [(f"{server.url}/detect", photo) for photo in photos]
    post_all(requests[:16], 4)
    for clients, repeats in ((4, 1), (100, 2), (200, 2)):
        with sampling(health, 0.1) as waits:
            replies, seconds = post_all(requests * repeats, clients)
        outcomes = Counter(f"{r.status}{' with Retry-After' * r.retry_after}" for r in replies)
        print(
            f"{clients} clients: goodput {outcomes['200'] / seconds:.2f} images/s,"
            f" {dict(outcomes)}, health p95 {np.quantile(waits, 0.95):.0f} ms"
        )


def _soak(server: Server, files: list[Path], count: int, gigabytes: Callable[[], float]) -> None:
    chance, start = random.Random(0), time.perf_counter()
    frames = panning(files[0], 3, 2)
    pair = {"reference": encoded(frames[0], "JPEG"), "auxiliary": encoded(frames[1], "JPEG")}
    video = clip([frame.resize((320, 240)) for frame in frames])

    def request() -> tuple[str, bytes]:
        image = Image.open(chance.choice(files)).convert("RGB")
        image = image.resize(
            (chance.randint(100, 1200), chance.randint(100, 900)), Image.Resampling.NEAREST
        )
        size = chance.choices([384, 512, 640, 800], [16, 2, 1, 1])[0]
        extra = chance.choice(["", "", "&tasks=masks,keypoints", "&format=jpeg", "&explain=false"])
        data = encoded(image, chance.choice(["JPEG", "JPEG", "BMP"]))
        return f"{server.url}/detect?size={size}{extra}", chance.choices(
            [data, data[:300]], [9, 1]
        )[0]

    statuses, memory = Counter[int](), []
    for _ in range(count // 100):
        replies, _ = post_all([request() for _ in range(90)], 6)
        statuses.update(reply.status for reply in replies)
        first = server.post(
            f"/video?size=384&stream={chance.random()}", files={"reference": pair["reference"]}
        )
        others = [
            server.post("/video?size=384", files=pair),
            server.post("/video/clip?size=384", content=video),
            *(server.get(f"/votes/{first.json()['id']}") for _ in range(7)),
        ]
        statuses.update(reply.status_code for reply in (first, *others))
        memory.append(gigabytes())
    print(f"soak: {dict(statuses)} in {time.perf_counter() - start:.0f} s")
    print("GB after each 100 requests:", *(f"{value:.2f}" for value in memory))
