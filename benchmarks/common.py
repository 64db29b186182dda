"""Data and clients that several benchmarks use."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp

from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset
from houghnet.training.data.splits import read_for_evaluation


class Answer(NamedTuple):
    status: int
    seconds: float
    body: bytes
    retry_after: bool


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def load(path: Path) -> Dataset:
    data = read_for_evaluation(path, audit := Audit())
    audit.raise_errors()
    return data


def reported(run: Path) -> dict[str, str]:
    """Each task's AP and AP50, from a training run's report."""
    figures = json.loads((run / "report" / "metrics.json").read_text())
    del figures["warnings"]
    return {task: f"AP {own['ap']:.3f} AP50 {own['ap50']:.3f}" for task, own in figures.items()}


def post_all(requests: Sequence[tuple[str, bytes]], clients: int) -> tuple[list[Answer], float]:
    """Post each (URL, image) once, `clients` at a time. Returns the answers and the wall time."""

    async def post(
        session: aiohttp.ClientSession, turn: asyncio.Semaphore, url: str, image: bytes
    ) -> Answer:
        async with turn:
            form, start = aiohttp.FormData(), time.perf_counter()
            form.add_field("image", image, filename="image")
            async with session.post(url, data=form) as reply:
                body = await reply.read()
            return Answer(
                reply.status, time.perf_counter() - start, body, "Retry-After" in reply.headers
            )

    async def run() -> list[Answer]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            turn = asyncio.Semaphore(clients)
            return await asyncio.gather(*(post(session, turn, *request) for request in requests))

    start = time.perf_counter()
    return asyncio.run(run()), time.perf_counter() - start
