"""The default model over HTTP, against its trunk on a usual Python serving stack."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
from typer import Option

from benchmarks.common import load, post_all
from benchmarks.quality.intervals import gain, resampled_ap
from houghnet.inference.preprocess.images import find_files
from houghnet.inference.replies import Detection
from tests.servers import Server, answers, free_port, wait_for

AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # OpenVINO's and torch's convolutions
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
"""OpenVINO's float32 linear layers, a twentieth of its time then, have no such switch."""


@contextmanager
def peer(workers: int) -> Iterator[tuple[str, int]]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.speed.peer", str(port), str(workers)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"), 300)
        yield f"http://127.0.0.1:{port}/detect", process.pid
    finally:
        for member in (*process.children(recursive=True), process):
            member.kill()


def throughput(
    images: Path,
    clients: Annotated[list[int], Option()] = [1, 4, 32],  # noqa: B006
    count: int = 32,
    rounds: int = 3,
    labels: Path | None = None,
    avx2: bool = False,
    size: int = 800,
) -> None:
    """Images a second at a long side of 800. The servers take turns, on new photos each round.

    With `labels`, a COCO file, both are then scored on its images. `avx2` holds both to those
    instructions, as on a CPU without AVX-512 or VNNI. `size` is ours alone, to match accuracies.
    """
    os.environ.update(AVX2 if avx2 else {})
    photos = [file.read_bytes() for file in find_files(images)[: count * (rounds + 1)]]
    with Server("--device", "cpu") as ours, peer(1) as single, peer(2) as double:
        servers = {
            "houghnet": (f"{ours.url}/detect?size={size}", ours.process.pid),
            "peer, 1 worker": single,
            "peer, 2 workers": double,
        }
        for url, _ in servers.values():
            post_all([(url, photo) for photo in photos[-8:]], 4)
        for concurrency in clients:
            rates: dict[str, list[float]] = {name: [] for name in servers}
            waits: dict[str, list[float]] = {name: [] for name in servers}
            for start in range(0, rounds * count, count):
                for name, (url, _) in servers.items():
                    requests = [(url, photo) for photo in photos[start : start + count]]
                    replies, seconds = post_all(requests, concurrency)
                    assert {reply.status for reply in replies} == {200}, replies[0]
                    rates[name].append(len(replies) / seconds)
                    waits[name] += [1000 * reply.seconds for reply in replies]
            for name, (_, pid) in servers.items():
                family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
                memory = sum(member.memory_full_info().pss for member in family) / 1e9
                p50, p99 = np.quantile(waits[name], [0.5, 0.99])
                ratios = np.divide(rates["houghnet"], rates[name])
                print(
                    f"{concurrency:>2} clients  {name:<16}{np.median(rates[name]):5.2f} images/s"
                    f"  p50 {p50:5.0f} ms  p99 {p99:5.0f} ms  {memory:.2f} GB"
                    f"  ours is {np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
                )
        if labels:
            _compare_accuracy(labels, servers["houghnet"][0], double[0])


def _compare_accuracy(labels: Path, our_url: str, peer_url: str) -> None:
    def ours(reply: dict) -> list[Detection]:
        return [Detection(**row) for row in reply["detections"]]

    def theirs(reply: dict) -> list[Detection]:
        rows = zip(reply["labels"], reply["scores"], reply["boxes"], strict=True)
        return [Detection(id="", label="", class_id=c, score=s, box=box) for c, s, box in rows]

    data, found = load(labels), []
    for url, parse in ((f"{our_url}&threshold=0", ours), (peer_url, theirs)):
        replies, _ = post_all([(url, sample.path.read_bytes()) for sample in data.samples], 4)
        pairs = zip(data.samples, replies, strict=True)
        found.append({sample.id: parse(json.loads(reply.body)) for sample, reply in pairs})
    for least in (1, 10):  # a class with one object weighs as much as one with a thousand
        aps = [resampled_ap(data, own, least=least) for own in found]
        print(f"classes with {least} or more objects: box AP {aps[0][0]:.2f},", end=" ")
        print(f"and the peer's {aps[1][0]:.2f}: {gain(*aps)}")
