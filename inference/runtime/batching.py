"""Batching across threads, with no timer and no worker thread.

A caller that finds a free slot runs at once, and takes with it the callers that queued while the
slots were busy. So an idle detector adds no wait, and there is no background thread to die.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from houghnet.inference.preprocess.images import Pixels
from houghnet.inference.runtime.bundle import Arrays
from houghnet.inference.runtime.devices import Session
from houghnet.inference.trace import Trace


@dataclass(eq=False)
class _Job:
    image: Pixels
    trace: Trace
    queued: float = field(default_factory=time.perf_counter)
    outputs: Future[Arrays] = field(default_factory=Future)
    batch: list[_Job] = field(default_factory=list)
    """The batch that its caller is to run."""
    woken: threading.Event = field(default_factory=threading.Event)
    """Each caller is woken once: for its batch, or for its outputs."""


class Batcher:
    """First come, first served. Only images of one shape share a batch, so nothing is padded."""

    def __init__(self, session: Session, workers: int, max_batch: int) -> None:
        self.on_batch: Callable[[int], None] = lambda size: None
        self._session, self._workers, self._max_batch = session, workers, max_batch
        self._free = workers
        self._queue: list[_Job] = []
        self._lock = threading.Lock()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def __call__(self, image: Pixels, trace: Trace) -> Arrays:
        """One image's outputs, each with a batch axis of length 1."""
        job = _Job(image, trace)
        try:
            with self._lock:
                self._queue.append(job)
                self._dispatch()
            job.woken.wait()
        finally:  # even if interrupted, as others may depend on this caller
            if not job.woken.is_set():
                with self._lock:
                    self._queue = [other for other in self._queue if other is not job]
            if job.batch:
                self._lead(job)
        return job.outputs.result()

    def _dispatch(self) -> None:
        while self._free and self._queue:
            # Leave the other workers their share of the queue.
            size = min(self._max_batch, math.ceil(len(self._queue) / self._workers))
            first = self._queue[0]
            first.batch = [job for job in self._queue if job.image.shape == first.image.shape][
                :size
            ]
            self._queue = [job for job in self._queue if job not in first.batch]
            self._free -= 1
            first.woken.set()

    def _lead(self, leader: _Job) -> None:
        batch, leader.batch = leader.batch, []  # a cycle would keep the outputs alive
        try:
            self._run(batch)
        finally:
            with self._lock:
                self._free += 1
                self._dispatch()
            for job in batch:
                job.woken.set()

    def _run(self, batch: list[_Job]) -> None:
        for job in batch:
            try:
                job.trace.check()
            except Exception as reason:
                job.outputs.set_exception(reason)
        batch = [job for job in batch if not job.outputs.done()]
        if not batch:
            return
        start = time.perf_counter()
        try:
            self.on_batch(len(batch))
            outputs = self._session({"images": np.stack([job.image for job in batch])})
        except BaseException as error:  # each caller raises it
            for job in batch:
                job.outputs.set_exception(error)
            return
        for row, job in enumerate(batch):
            job.trace.seconds["queue"] += start - job.queued
            job.trace.seconds["infer"] += time.perf_counter() - start
            job.outputs.set_result({name: value[row : row + 1] for name, value in outputs.items()})
