"""What is kept of a reply, so that any voters in its photo can be listed later.

Evidence is linear in the hidden features, so those are kept instead of classes x regions maps,
and votes are worked out only when somebody asks.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import cv2
import numpy as np
from safetensors.numpy import load, save

from houghnet.inference.preprocess.geometry import Floats, Resize
from houghnet.inference.preprocess.images import Pixels
from houghnet.inference.runtime.bundle import Arrays
from houghnet.inference.runtime.devices import Session
from houghnet.models.spec.card import Category
from houghnet.models.spec.record import Record

Rectangle = tuple[float, float, float, float]
HIDDEN_OF = {"spatial": "hidden", "temporal": "motion", "joints": "joints"}
"""The features that each source of votes is computed from."""
LEVELS = ("", "8", "16", "32")
"""What follows those names: nothing for a head with one map, or else each level's stride."""
WHOLE = 0
"""The view of the whole photo."""


class View(Record):
    """One pass of a network: over the photo, a tile or a person. Its arrays are `<view>/<name>`."""

    frame: Rectangle
    steps: dict[str, float]
    """Large maps are stored as int16, in multiples of these."""


class Query(Record):
    """One of the decoder's. A prior holds its log-odds for the label, times `weight`."""

    number: int
    weight: float


class Target(Record):
    """A detection, a joint or a candidate that was missed."""

    label: str
    channel: int
    box: Rectangle
    point: tuple[float, float] | None = None
    """For a joint."""
    logit: float
    prior: float
    """All but the head's votes, and so with the decoder's terms in it."""
    view: int
    row: int | None = None
    """Among the candidates that the view's graph gave."""
    level: str = ""
    cell: int
    """Counted within its level."""
    query: Query | None = None
    parts: list[Rectangle] | None = None
    """For a UoI model: the intersections that were united."""
    scale: float = 1
    """Of every vote."""
    against: int | None = None
    """For a contrast: the channel whose logit, prior and votes are subtracted."""
    note: str = ""


class Pose(Record):
    """A detection's joints. A crowd has thousands, so their targets are made on request."""

    view: int
    points: list[tuple[float, float]]
    priors: list[float]
    votes: list[float]
    cells: list[int]


class Index(Record):
    width: int
    height: int
    categories: tuple[Category, ...]
    threshold: float
    resize: Resize
    """Of the whole photo."""
    views: list[View]
    targets: list[Target]
    """The detections."""
    joints: tuple[str, ...]
    poses: dict[int, Pose]
    """By detection number."""


@dataclass(frozen=True)
class Explanation:
    index: Index
    arrays: Arrays
    """The photo, each view's outputs, and the bundle's `voters` for the sources that voted."""
    tracer: Session | None = None
    """A bundle's `trace` graph. Without one, the decoder's terms stay in the prior."""
    deferred: Arrays = field(default_factory=dict)
    """The whole photo's maps that were left on a GPU, or in another process. See `completed`."""

    def to_bytes(self) -> bytes:
        """Without the deferred maps."""
        index = np.frombuffer(self.index.model_dump_json().encode(), np.uint8)
        return save(self.arrays | {"index": index})

    @classmethod
    def from_bytes(cls, data: bytes, tracer: Session | None = None) -> Self:
        arrays = load(data)
        return cls(Index.model_validate_json(arrays.pop("index").tobytes()), arrays, tracer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, tracer=None))  # a session does not pickle

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def voted(self) -> bool:
        """Whether the detections have voters: a model may have only parts, or votes for joints."""
        return "spatial.regions" in self.arrays

    def picture(self) -> Pixels:
        return np.asarray(cv2.imdecode(self.arrays["picture"], cv2.IMREAD_COLOR_RGB), np.uint8)

    def outputs(self, view: int) -> Arrays:
        """As they are stored, with a batch axis of length 1."""
        named = ((*key.partition("/")[::2], array) for key, array in self.arrays.items())
        return {name: array for owner, name, array in named if owner == str(view)}

    def unpacked(self, view: int, name: str) -> Floats:
        step = self.index.views[view].steps[name]
        return np.multiply(self.arrays[f"{view}/{name}"], step, dtype=np.float32)


def completed(data: bytes, deferred: Arrays) -> bytes:
    """An explanation's bytes, with its deferred maps fetched into them."""
    if not deferred:
        return data
    explanation = Explanation.from_bytes(data)
    steps = explanation.index.views[WHOLE].steps
    for name, values in deferred.items():
        # Through a slice, so that the fetched copy does not stay with the stored map.
        explanation.arrays[f"{WHOLE}/{name}"], steps[name] = pack(np.asarray(values[:]))
    return explanation.to_bytes()


def pack(values: Floats) -> tuple[np.ndarray, float]:
    """As int16, and the step. OpenCV takes one pass for each, where NumPy would take five."""
    flat = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    step = max(cv2.norm(flat, cv2.NORM_INF), 1e-6) / 32767
    packed = cv2.addWeighted(flat, 1 / step, flat, 0, 0, dtype=cv2.CV_16S)
    return packed.reshape(values.shape), step
