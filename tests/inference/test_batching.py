import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from houghnet.inference.runtime.batching import Batcher
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from tests.servers import wait_for


class Gated:
    """A session that waits to be let through, and fails on the number 13."""

    def __init__(self):
        self.gate, self.batches = threading.Event(), []

    def __call__(self, inputs):
        numbers = inputs["images"][:, 0, 0, 0]
        self.batches.append(numbers.tolist())
        self.gate.wait()
        if 13 in numbers:
            raise MemoryError
        return {"numbers": numbers}


def queue_up(jobs, max_batch=3):
    """Submit (number, width, trace) in order, behind a first job that holds the only worker."""
    session = Gated()
    batcher, futures = Batcher(session, workers=1, max_batch=max_batch), []
    with ThreadPoolExecutor(len(jobs)) as pool:
        for number, width, trace in jobs:
            futures.append(pool.submit(batcher, np.full((2, width, 3), number, np.uint8), trace))
            wait_for(lambda: session.batches and batcher.waiting == len(futures) - 1)
        session.gate.set()
    return session.batches, futures


def test_the_first_runs_alone_and_those_that_queued_share_batches_by_shape():
    batches, futures = queue_up([(n, 4 if n == 2 else 2, Trace()) for n in range(6)])
    assert batches == [[0], [1, 3, 4], [2], [5]]
    assert [future.result()["numbers"].tolist() for future in futures] == [[n] for n in range(6)]


def test_an_abandoned_job_costs_nothing_and_breaks_no_batch():
    def gone():
        raise ConnectionError

    batches, futures = queue_up([(n, 2, Trace(gone) if n == 1 else Trace()) for n in range(4)])
    assert batches == [[0], [2, 3]]
    assert isinstance(futures[1].exception(), ConnectionError)
    assert futures[3].result()["numbers"] == 3


def test_a_failed_pass_does_not_stop_the_next():
    _, futures = queue_up([(13, 2, Trace()), (1, 2, Trace())])
    assert isinstance(futures[0].exception(), MemoryError)
    assert futures[1].result()["numbers"] == 1


def test_overlapped_reads_little_ahead_and_keeps_what_came_before_a_failure():
    read = []

    def items():
        for number in range(9):
            read.append(number)
            yield number
        raise EOFError

    results = threaded_map(lambda number: -number, items(), 2)
    assert (next(results), len(read)) == (0, 3)
    assert [next(results) for _ in range(8)] == [-n for n in range(1, 9)]
    with pytest.raises(EOFError):
        next(results)
