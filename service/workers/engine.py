"""What the engine process does for a worker: run graphs, keep votes and swap models."""

import pickle
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from houghnet.inference import Detector
from houghnet.inference.preprocess.images import Pixels
from houghnet.inference.replies import ModelName
from houghnet.inference.runtime.bundle import Arrays, Bundle
from houghnet.inference.runtime.devices import Runtime
from houghnet.inference.trace import Trace
from houghnet.service.registry import Registry
from houghnet.service.stores.votes import VoteStore
from houghnet.service.workers.rpc import caller_check

LARGEST_SENT = 2**20
"""A larger output of `detect` is a map that only the other graphs are likely to need."""


class Held(NamedTuple):
    """An array that stays in the engine process, or on its device."""

    key: int
    shape: tuple[int, ...]


class Tensors(NamedTuple):
    """A graph's inputs or outputs."""

    sent: Arrays
    held: dict[str, Held]


class Description(NamedTuple):
    """A loaded model, less its sessions."""

    key: int
    name: ModelName
    bundle: Bundle
    runtime: Runtime
    graphs: list[str]


class Engine:
    """Each worker has one, so that all that it holds goes when the worker does."""

    def __init__(self, models: Registry, votes: VoteStore) -> None:
        self._models, self._votes = models, votes
        self._held: dict[int, Any] = {}
        self._keys = count()
        self.started = self.drained = False

    def describe(self) -> dict[str, Description | None]:
        self.started = True
        return {
            name: None if detector is None else self._describe(detector)
            for name, detector in self._models.current().items()
        }

    def detect(self, model: int, image: Pixels, released: list[int]) -> tuple[Tensors, float]:
        """The outputs, and the seconds that their batch ran for."""
        self.release(released)
        trace = Trace(caller_check())
        outputs = self._held[model].batcher(image, trace)
        return self._split(outputs, LARGEST_SENT), trace.seconds["infer"]

    def run(self, model: int, graph: str, inputs: Tensors) -> Tensors:
        held = {name: self._held[each.key] for name, each in inputs.held.items()}
        return self._split(self._held[model].runtime.sessions[graph](inputs.sent | held), np.inf)

    def fetch(self, keys: list[int]) -> list[NDArray[Any]]:
        return [np.asarray(self._held[key]) for key in keys]

    def release(self, keys: list[int]) -> None:
        for key in keys:
            del self._held[key]

    def reload(self, name: str) -> None:
        self._models.reload(name)

    def roll_back(self, name: str) -> None:
        self._models.roll_back(name)

    def put_votes(
        self, reply_id: str, explanation: pickle.PickleBuffer, keys: dict[str, int]
    ) -> None:
        deferred = {name: self._held[key] for name, key in keys.items()}
        self._votes.put(reply_id, bytes(explanation), deferred)

    def get_votes(self, reply_id: str) -> bytes | None:
        return self._votes.get(reply_id)

    def metrics(self) -> bytes:
        return self._models.metrics()

    def report_drained(self) -> None:
        self.drained = True

    def _hold(self, value: object) -> int:
        self._held[key := next(self._keys)] = value
        return key

    def _describe(self, detector: Detector) -> Description:
        runtime, graphs = replace(detector.runtime, sessions={}), list(detector.runtime.sessions)
        return Description(self._hold(detector), detector.name, detector.bundle, runtime, graphs)

    def _split(self, outputs: Arrays, largest: float) -> Tensors:
        sent = {
            name: value
            for name, value in outputs.items()
            if isinstance(value, np.ndarray) and value.nbytes <= largest
        }
        held = {k: Held(self._hold(v), v.shape) for k, v in outputs.items() if k not in sent}
        return Tensors(sent, held)
