"""A list of photos from Python, against the service with as many clients."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import milliseconds, post_all
from houghnet import Detector
from houghnet.inference.preprocess.images import find_files
from tests.servers import Server


def lists(images: Path, count: int = 32, rounds: int = 5) -> None:
    """Images a second with the default options. The two take turns on the same photos."""
    photos, detector = [file.read_bytes() for file in find_files(images)[:count]], Detector()
    rates = []
    with Server() as server:
        requests = [(f"{server.url}/detect", photo) for photo in photos]
        for _ in range(rounds + 1):  # the first warms each shape
            replies, served = post_all(requests, len(photos))
            assert {reply.status for reply in replies} == {200}
            called = milliseconds(partial(detector, photos)) / 1000
            rates.append((len(photos) / called, len(photos) / served))
    python, service = np.transpose(rates[1:])
    ratios = python / service
    print(
        f"Python {np.median(python):.2f} images/s, the service {np.median(service):.2f}:"
        f" {np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
    )
