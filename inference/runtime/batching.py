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


class Batcher:
    """First come, first served. Only images of one shape share a batch, so nothing is padded."""

    def __init__(self, session: Session, workers: int, max_batch: int) -> None:
        self.on_batch: Callable[[int], None] = lambda size: None
        self._session, self._workers, self._max_batch = session, workers, max_batch
        self._free = workers
        self._queue: list[_Job] = []
        self._changed = threading.Condition()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def __call__(self, image: Pixels, trace: Trace) -> Arrays:
        """One image's outputs, each with a batch axis of length 1."""
        job = _Job(image, trace)
        if batch := self._wait(job):
            try:
                self._run(batch)
            finally:
                with self._changed:
                    self._free += 1
                    self._changed.notify_all()
        return job.outputs.result()

    def _wait(self, job: _Job) -> list[_Job]:
        """Return the batch that `job` is to lead, or nothing once another caller has taken it."""
        with self._changed:
            self._queue.append(job)
            try:
                self._changed.wait_for(
                    lambda: job not in self._queue or (self._free and self._queue[0] is job)
                )
                if job not in self._queue:
                    return []
                # Leave the other workers their share of the queue.
                size = min(self._max_batch, math.ceil(len(self._queue) / self._workers))
                batch = [o for o in self._queue if o.image.shape == job.image.shape][:size]
                self._queue = [other for other in self._queue if other not in batch]
                self._free -= 1
                return batch
            finally:
                if job in self._queue:  # interrupted
                    self._queue.remove(job)
                self._changed.notify_all()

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
