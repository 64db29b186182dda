"""The served models. A request keeps the detector that it began with, so a swap drops none."""

import threading
from dataclasses import dataclass

import numpy as np
from starlette.exceptions import HTTPException

from houghnet.inference import Detector
from houghnet.models.errors import ModelError
from houghnet.models.spec.card import Card, find_card
from houghnet.service.metrics import Metrics
from houghnet.service.observability import log
from houghnet.service.problems import retry_later
from houghnet.service.settings import Settings


@dataclass
class _Served:
    source: str
    current: Detector | None = None
    previous: Detector | None = None


class Registry:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        """Only the cards are read here, so that a wrong path fails before the server listens."""
        self._settings, self._metrics = settings, metrics
        self._swapping = threading.Lock()
        self._served: dict[str, _Served] = {}
        self.ready = False
        for source in settings.model:
            name = Card.read(find_card(source)).name
            if name in self._served:
                raise ModelError(
                    f"{self._served[name].source} and {source} are both called {name!r}:"
                    ' change "name" in one card.json'
                )
            self._served[name] = _Served(source)

    @property
    def names(self) -> list[str]:
        return list(self._served)

    def load(self) -> None:
        for name, served in self._served.items():
            served.current = self._open(name)
        self.ready = True

    def get(self, name: str | None = None) -> Detector:
        """By default, the first."""
        name = self.names[0] if name is None else name
        if name not in self._served:
            raise HTTPException(404, f"no model {name!r} is served: only {', '.join(self.names)}")
        detector = self._served[name].current
        if not self.ready or detector is None:
            raise retry_later(503, "the model is still loading")
        return detector

    def reload(self, name: str) -> Detector:
        with self._swapping:
            current, served = self.get(name), self._served[name]
            try:
                fresh = self._open(name)
            except ModelError as error:
                raise HTTPException(422, f"{error}. The loaded version still serves") from None
            served.current, served.previous = fresh, current
            return fresh

    def roll_back(self, name: str) -> Detector:
        with self._swapping:
            self.get(name)
            served = self._served[name]
            if served.previous is None:
                raise HTTPException(409, f"{name} has no reload to undo")
            served.current, served.previous = served.previous, None
            return self.get(name)

    def _open(self, name: str) -> Detector:
        detector = Detector(
            self._served[name].source, self._settings.device, self._settings.precision
        )
        detector.name = detector.name.model_copy(update={"name": name})
        detector(np.zeros((480, 640, 3), np.uint8))  # warms the commonest shape
        detector.batcher.on_batch = self._metrics.batches.labels(name).observe
        device, precision = detector.runtime.device, detector.bundle.manifest.precision
        log.info(
            "loaded", model=name, version=detector.name.version, device=device, precision=precision
        )
        return detector
