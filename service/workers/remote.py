"""The engine process's models and votes, as a worker uses them."""

import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from ctypes import c_int64
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from houghnet.inference import Detector
from houghnet.inference.explain.recording import DENSE, EXPLAINING
from houghnet.inference.preprocess.images import Pixels
from houghnet.inference.runtime.batching import Batcher
from houghnet.inference.runtime.bundle import Arrays
from houghnet.inference.trace import Trace
from houghnet.service.registry import Models
from houghnet.service.workers.engine import Description, Engine, Held, Tensors
from houghnet.service.workers.rpc import Client


class EngineClient(Client[Engine]):
    def __init__(self, mailbox: socket.socket) -> None:
        super().__init__(mailbox)
        self.released: deque[int] = deque()
        """The engine hears of these with the next image, which saves it a call for each."""

    def take_released(self) -> list[int]:
        keys = []
        with suppress(IndexError):
            while True:
                keys.append(self.released.popleft())
        return keys


@dataclass(eq=False)
class Reference:
    """The engine holds its object for as long as this one lives."""

    engine: EngineClient
    key: int

    def __del__(self) -> None:
        self.engine.released.append(self.key)


class RemoteArray(Reference):
    """A session takes it where it lies. Any other use fetches it, once."""

    def __init__(self, engine: EngineClient, held: Held, group: WeakSet[RemoteArray]) -> None:
        """The arrays of a `group` are fetched in one call."""
        super().__init__(engine, held.key)
        self.shape = held.shape
        self._group = group
        self._array: NDArray[Any] | None = None
        group.add(self)

    @property
    def _fetched(self) -> NDArray[Any]:
        if self._array is None:
            members = list(self._group)
            arrays = self.engine.call(Engine.fetch, [member.key for member in members])
            for member, array in zip(members, arrays, strict=True):
                member._array = array
        assert self._array is not None
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._fetched, dtype, copy=copy)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return self._fetched[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fetched, name)


def _outputs(engine: EngineClient, tensors: Tensors) -> Arrays:
    explaining = WeakSet[RemoteArray]()  # an explanation reads all of these
    held: dict[str, Any] = {
        name: RemoteArray(engine, each, explaining if name in (*EXPLAINING, *DENSE) else WeakSet())
        for name, each in tensors.held.items()
    }
    return tensors.sent | held


def _run(model: Reference, graph: str, inputs: Mapping[str, Any]) -> Arrays:
    held = {k: Held(v.key, v.shape) for k, v in inputs.items() if isinstance(v, RemoteArray)}
    sent = {name: value for name, value in inputs.items() if name not in held}
    outputs = model.engine.call(Engine.run, model.key, graph, Tensors(sent, held))
    return _outputs(model.engine, outputs)


class RemoteBatcher(Batcher):
    """The engine's own batcher joins the images of all workers."""

    def __init__(self, model: Reference) -> None:
        self._model = model

    def __call__(self, image: Pixels, trace: Trace) -> Arrays:
        trace.check()
        engine, start = self._model.engine, time.perf_counter()
        arguments = self._model.key, image, engine.take_released()
        outputs, ran = engine.call_while(trace.check, Engine.detect, *arguments)
        trace.seconds["queue"] += time.perf_counter() - start - ran
        trace.seconds["infer"] += ran
        return _outputs(engine, outputs)


class RemoteModels(Models):
    def __init__(self, engine: EngineClient, generation: c_int64) -> None:
        """`generation` is shared memory, which the engine raises when a model changes."""
        self._engine, self._generation = engine, generation
        self._seen, self._refreshing = -1, threading.Lock()
        self._detectors: dict[str, Detector | None] = {}

    def current(self) -> Mapping[str, Detector | None]:
        with self._refreshing:
            if (generation := self._generation.value) != self._seen:
                described = self._engine.call(Engine.describe).items()
                self._detectors = {name: model and self._open(model) for name, model in described}
                self._seen = generation
            return self._detectors

    def load(self) -> None:
        self.current()

    def reload(self, name: str) -> Detector:
        self._engine.call(Engine.reload, name)
        return self.get(name)

    def roll_back(self, name: str) -> Detector:
        self._engine.call(Engine.roll_back, name)
        return self.get(name)

    def metrics(self) -> bytes:
        return self._engine.call(Engine.metrics)

    def _open(self, description: Description) -> Detector:
        model = Reference(self._engine, description.key)
        sessions: dict[str, Callable[[Arrays], Arrays]] = {
            graph: partial(_run, model, graph) for graph in description.graphs
        }
        runtime = replace(description.runtime, sessions=sessions)
        detector = Detector.from_runtime(description.bundle, runtime, RemoteBatcher(model))
        detector.name, detector.defers_maps = description.name, True
        return detector


@dataclass
class RemoteVotes:
    engine: EngineClient

    def put(self, reply_id: str, explanation: bytes, deferred: Mapping[str, Any]) -> None:
        keys = {name: array.key for name, array in deferred.items()}
        self.engine.call(Engine.put_votes, reply_id, pickle.PickleBuffer(explanation), keys)

    def get(self, reply_id: str) -> bytes | None:
        return self.engine.call(Engine.get_votes, reply_id)

    def expire(self) -> None:
        """The engine does."""
