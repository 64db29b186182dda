"""A worker process: the whole app, on the engine process's models."""

import math
import multiprocessing
import os
import shutil
import signal
import socket
import threading
import zlib
from collections.abc import Callable
from ctypes import c_int64
from dataclasses import dataclass
from functools import cached_property

import cv2
from anyio import CapacityLimiter

from houghnet.inference.trace import Trace
from houghnet.service.admission import Usage
from houghnet.service.app import create_app
from houghnet.service.connections import http_server
from houghnet.service.metrics import SHARED_FOLDER
from houghnet.service.process import prepare_process, reuse_image_memory
from houghnet.service.settings import Settings
from houghnet.service.state import Service
from houghnet.service.stores.votes import open_vote_store
from houghnet.service.workers.engine import Engine
from houghnet.service.workers.remote import EngineClient, RemoteModels, RemoteVotes
from houghnet.service.workers.rpc import Client, answer_calls, caller_check

LEAST_THREADS = 4


@dataclass
class Links:
    """What ties a worker to the other processes."""

    listener: socket.socket
    engine: socket.socket
    mailbox: socket.socket
    peers: list[socket.socket]
    """To each worker's mailbox."""
    usage: Usage
    generation: c_int64


class WorkerService(Service):
    def __init__(self, settings: Settings, links: Links) -> None:
        self.engine, self._index = EngineClient(links.engine), links.usage.process
        self._peers = [Client[Service](peer) for peer in links.peers]
        share = {"streams_mb": math.ceil(settings.streams_mb / len(links.peers))}
        super().__init__(
            settings.model_copy(update=share),
            usage=links.usage,
            models=RemoteModels(self.engine, links.generation),
            votes=open_vote_store(settings) if settings.redis_url else RemoteVotes(self.engine),
        )

    @cached_property
    def threads(self) -> CapacityLimiter:
        """Twice an even share, as connections are spread by chance."""
        share = 4 * self.models.get().runtime.capacity // len(self._peers)
        return CapacityLimiter(max(share + 2, LEAST_THREADS))

    def for_stream[Out](
        self, name: str, work: Callable[[Service, Trace], Out], trace: Trace
    ) -> Out:
        owner = zlib.crc32(name.encode()) % len(self._peers)
        if owner == self._index:
            return work(self, trace)
        return self._peers[owner].call_while(
            trace.check, _run_here, work, trace.started, trace.seconds
        )

    def expire(self) -> None:
        """An idle worker must not keep maps, or a replaced model, alive in the engine."""
        super().expire()
        self.models.current()
        if released := self.engine.take_released():
            self.engine.call(Engine.release, released)


def _run_here[Out](
    service: Service,
    work: Callable[[Service, Trace], Out],
    started: float,
    seconds: dict[str, float],
) -> Out:
    return work(service, Trace(caller_check(), started, seconds))


def run_worker(settings: Settings, links: Links) -> None:
    watcher = threading.Thread(target=_exit_with_engine, daemon=True)
    watcher.start()
    prepare_process()
    reuse_image_memory()
    cv2.setNumThreads(1)  # the other cores have workers of their own
    service = WorkerService(settings, links)
    server = http_server(create_app(service), settings.upload_seconds)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has drained
        signal.signal(number, server.handle_exit)
    service.models.load()
    answer_calls(links.mailbox, service)
    server.run([links.listener])
    service.engine.call(Engine.report_drained)
    watcher.join()  # the other workers may still be draining frames of this one's streams


def _exit_with_engine() -> None:
    engine = multiprocessing.parent_process()
    assert engine
    engine.join()
    shutil.rmtree(os.environ[SHARED_FOLDER], ignore_errors=True)
    os._exit(1)
