"""The engine process's main thread: it starts the workers, replaces them, and drains them."""

import multiprocessing
import os
import signal
import socket
import time
from ctypes import c_int64
from multiprocessing.process import BaseProcess
from tempfile import TemporaryDirectory
from types import FrameType
from typing import NamedTuple

from houghnet.models.errors import HoughNetError
from houghnet.service.admission import Usage
from houghnet.service.metrics import SHARED_FOLDER
from houghnet.service.observability import log
from houghnet.service.registry import Registry
from houghnet.service.settings import Settings
from houghnet.service.stores.votes import open_vote_store
from houghnet.service.workers.engine import Engine
from houghnet.service.workers.rpc import answer_calls
from houghnet.service.workers.worker import Links, run_worker

SPAWN = multiprocessing.get_context("spawn")  # CUDA and threads do not survive a fork
TICK_SECONDS = 0.1


class Worker(NamedTuple):
    process: BaseProcess
    engine: Engine
    listener: socket.socket

    @property
    def finished(self) -> bool:
        return self.engine.drained or not self.process.is_alive()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


class Supervisor:
    """It keeps each worker's sockets open, so what comes for a dead one waits for the next."""

    def __init__(self, settings: Settings, workers: int) -> None:
        self._settings = settings
        self._mailboxes = [socket.socketpair() for _ in range(workers)]
        self._cells = SPAWN.RawArray(c_int64, workers * len(Usage.KINDS))
        self._generation = SPAWN.RawValue(c_int64)
        self._votes = open_vote_store(settings)
        self.models = Registry(settings, Usage(self._cells), self._generation)
        self.should_exit = False
        self._signal: int | None = None

    def run(self, listeners: list[socket.socket]) -> None:
        interrupt = signal.signal(signal.SIGINT, self._on_signal)
        terminate = signal.signal(signal.SIGTERM, self._on_signal)
        with TemporaryDirectory(prefix="houghnet-", ignore_cleanup_errors=True) as folder:
            os.environ |= {SHARED_FOLDER: folder, "OPENBLAS_NUM_THREADS": "1"}
            workers = [self._start(index, listener) for index, listener in enumerate(listeners)]
            try:
                self._watch(workers)
            finally:
                signal.signal(signal.SIGINT, interrupt)  # a second Ctrl-C does not wait
                self._drain(workers)
        signal.signal(signal.SIGTERM, terminate)
        if self._signal:
            signal.raise_signal(self._signal)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._signal, self.should_exit = number, True

    def _start(self, index: int, listener: socket.socket) -> Worker:
        usage = Usage(self._cells, index)
        usage.clear()
        engine, (ours, theirs) = Engine(self.models, self._votes), socket.socketpair()
        answer_calls(ours, engine)
        mailbox, peers = self._mailboxes[index][0], [pair[1] for pair in self._mailboxes]
        links = Links(listener, theirs, mailbox, peers, usage, self._generation)
        process = SPAWN.Process(target=run_worker, args=(self._settings, links), daemon=True)
        with theirs:
            process.start()
        return Worker(process, engine, listener)

    def _watch(self, workers: list[Worker]) -> None:
        while not self.should_exit:
            for index, worker in enumerate(workers):
                if worker.finished and not self.should_exit:
                    worker.kill()
                    if not worker.engine.started:
                        raise HoughNetError("a worker process stopped before it could serve")
                    log.error("replacing a worker", exit_code=worker.process.exitcode)
                    workers[index] = self._start(index, worker.listener)
            self._votes.expire()
            time.sleep(TICK_SECONDS)

    def _drain(self, workers: list[Worker]) -> None:
        try:
            for worker in workers:
                worker.listener.close()
                worker.process.terminate()
            while not all(worker.finished for worker in workers):
                time.sleep(TICK_SECONDS)
        finally:
            for worker in workers:
                worker.kill()
