"""The served models. A request keeps the detector that it began with, so a swap drops none."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from ctypes import c_int64

import numpy as np
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

from houghnet.inference import Detector
from houghnet.models.errors import ModelError
from houghnet.models.spec.card import Card, find_card
from houghnet.service.admission import Usage
from houghnet.service.metrics import EngineMetrics
from houghnet.service.observability import log
from houghnet.service.problems import retry_later
from houghnet.service.settings import Settings


class Models(ABC):
    @abstractmethod
    def current(self) -> Mapping[str, Detector | None]:
        """By name. All are None until all have loaded."""

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def reload(self, name: str) -> Detector: ...

    @abstractmethod
    def roll_back(self, name: str) -> Detector: ...

    @abstractmethod
    def metrics(self) -> bytes:
        """In Prometheus's text format."""

    @property
    def names(self) -> list[str]:
        return list(self.current())

    @property
    def ready(self) -> bool:
        return None not in self.current().values()

    def get(self, name: str | None = None) -> Detector:
        """By default, the first."""
        current = self.current()
        name = next(iter(current)) if name is None else name
        if name not in current:
            raise HTTPException(404, f"no model {name!r} is served: only {', '.join(current)}")
        if (detector := current[name]) is None:
            raise retry_later(503, "the model is still loading")
        return detector


class Registry(Models):
    """Models that run in this process."""

    def __init__(self, settings: Settings, usage: Usage, generation: c_int64 | None = None) -> None:
        """Only the cards are read here, so that a wrong path fails at once.

        `generation` is raised at each change, for workers to see.
        """
        self._settings, self._generation = settings, c_int64() if generation is None else generation
        self._metrics = EngineMetrics(lambda: usage.total("requests"))
        self._swapping = threading.Lock()
        self._sources: dict[str, str] = {}
        for source in settings.model:
            name = Card.read(find_card(source)).name
            if name in self._sources:
                raise ModelError(
                    f"{self._sources[name]} and {source} are both called {name!r}:"
                    ' change "name" in the card.json of one, as a checkpoint'
                )
            self._sources[name] = source
        self._current: dict[str, Detector | None] = dict.fromkeys(self._sources)
        self._previous: dict[str, Detector] = {}

    def current(self) -> Mapping[str, Detector | None]:
        return self._current

    def load(self) -> None:
        self._swap({name: self._open(name) for name in self._sources})

    def reload(self, name: str) -> Detector:
        with self._swapping:
            current = self.get(name)
            try:
                self._swap({name: self._open(name)})
            except ModelError as error:
                raise HTTPException(422, f"{error}. The loaded version still serves") from None
            self._previous[name] = current
            return self.get(name)

    def roll_back(self, name: str) -> Detector:
        with self._swapping:
            self.get(name)
            if name not in self._previous:
                raise HTTPException(409, f"{name} has no reload to undo")
            self._swap({name: self._previous.pop(name)})
            return self.get(name)

    def metrics(self) -> bytes:
        return generate_latest(self._metrics.registry)

    def _swap(self, detectors: dict[str, Detector]) -> None:
        self._current = self._current | detectors
        self._generation.value += 1

    def _open(self, name: str) -> Detector:
        detector = Detector(self._sources[name], self._settings.device, self._settings.precision)
        detector.name = detector.name.model_copy(update={"name": name})
        detector.defers_maps = True
        # Warm the commonest shapes: a camera's crop, and a photo.
        detector(np.zeros((320, 320, 3), np.uint8), size=min(detector.card.sizes))
        detector(np.zeros((480, 640, 3), np.uint8))
        detector.batcher.on_batch = self._metrics.batches.labels(name).observe
        device, precision = detector.runtime.device, detector.bundle.manifest.precision
        log.info(
            "loaded", model=name, version=detector.name.version, device=device, precision=precision
        )
        return detector
