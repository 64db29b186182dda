"""Holds a bundle's graphs to what the checkpoint computed, at export and again at every start."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from houghnet.inference.preprocess.geometry import iou
from houghnet.inference.preprocess.images import Pixels
from houghnet.inference.runtime.bundle import REFERENCE, Arrays, Bundle
from houghnet.inference.runtime.devices import Session
from houghnet.models.errors import ModelError
from houghnet.models.spec.names import Precision

TOLERANCE = {"fp32": 0.01, "fp16": 0.05, "int8": 0.3}
"""Of a map's relative error, and the best detections' mean error. fp32 allows for TF32."""
MAPS = (
    *(name + level for name in ("hidden", "motion") for level in ("", "16", "32")),
    "presence",
    "dense_votes",
    "logits",
    "picture",
    "features",
    "dimensions",
    "terms",
)
BEST, COMPARED = 5, 20
LIMITS = {
    "a confident detection": 0.5,
    "the classes": 0.5,
    "the boxes, in pixels,": 6,
    "the votes": 0.5,
}
"""For any precision. These catch a fault of the graph, and allow for near ties that fall the other
way."""
SAMPLED = 10_000


def sample[Array: Any](values: Array) -> Array:
    """Some of a map's values, in torch or NumPy. A sample is its own sample."""
    flat = values.reshape(-1)
    return flat[:: len(flat) // SAMPLED | 1]


def check_reference(bundle: Bundle, sessions: Mapping[str, Session]) -> None:
    """The reference holds `<graph>/in/<name>` and `<graph>/out/<name>`.

    A graph's other inputs are what `detect` has just computed.
    """
    stored = load_file(bundle.folder / REFERENCE)
    detected: Arrays = {}
    for name in sorted(sessions, key=lambda name: name != bundle.main):
        outputs = sessions[name](detected | _under(stored, f"{name}/in/"))
        detected = detected or outputs
        expected = _under(stored, f"{name}/out/")
        if fault := disagreement(outputs, expected, bundle.manifest.precision):
            raise ModelError(
                f"{name}.onnx of {bundle.card.name} does not give its checkpoint's results: {fault}"
            )


def reference_image(bundle: Bundle) -> Pixels:
    return load_file(bundle.folder / REFERENCE)[f"{bundle.main}/in/images"][0]


def disagreement(actual: Arrays, expected: Arrays, precision: Precision) -> str | None:
    """How one image's outputs differ by more than rounding explains, if they do."""
    actual = {name: np.asarray(value) for name, value in actual.items()}
    errors = {name: np.inf for name, value in actual.items() if not np.isfinite(value).all()}
    for name in expected.keys() & MAPS:
        reference = sample(np.asarray(expected[name])).astype(np.float32)
        scale = np.linalg.norm(reference) + 1e-6
        errors[name] = float(np.linalg.norm(sample(actual[name]) - reference) / scale)
    if "boxes" in expected:
        errors |= _detection_errors(actual, expected)
    for what, error in errors.items():
        if not error <= (limit := LIMITS.get(what, TOLERANCE[precision])):
            return f"the error of {what} is {error:.3g}, and {limit} is allowed"
    return None


def _detection_errors(actual: Arrays, expected: Arrays) -> dict[str, float]:
    """Order is unstable among near ties, so each row is matched by class, overlap and score."""
    wanted, boxes = expected["boxes"][0, :COMPARED], actual["boxes"][0]
    scores, votes = _scores(expected)[:COMPARED], expected["votes"][0, :COMPARED]
    distances = np.abs(wanted[:, None] - boxes).max(axis=2)
    # A box with no area overlaps nothing, so nearness counts too.
    overlaps = np.maximum(iou(wanted, boxes).clip(max=1), 1 - distances / 32)
    overlaps *= expected["labels"][0, :COMPARED, None] == actual["labels"][0]
    costs = 1 - overlaps + np.abs(scores[:, None] - _scores(actual))
    misses, matches = costs.min(axis=1), costs.argmin(axis=1)
    shifts = distances[np.arange(len(wanted)), matches].clip(max=32)
    changes = (np.abs(actual["votes"][0, matches] - votes) / (np.abs(votes) + 1e-3)).clip(max=1)
    # A model that sees nothing in the photo has only noise to rank, which counts for little.
    total = max(scores[:BEST].sum(), 0.5)
    weight, used = scores[:BEST].sum() / total, scores >= scores[0] / 1000
    return {
        "the best detections": float(misses[:BEST] @ scores[:BEST] / total),
        "a confident detection": float((misses.clip(max=1) * scores).max()),
        "the classes": float(weight * (overlaps.max(axis=1) < 0.5)[used].mean()),
        # Rounding changes some rows, and a fault all of them.
        "the boxes, in pixels,": float(weight * np.quantile(shifts[used], 0.25)),
        "the votes": float(weight * np.quantile(changes[used], 0.25)),
    }


def _scores(outputs: Arrays) -> np.ndarray:
    return np.asarray(0.5 + np.tanh((outputs["priors"][0] + outputs["votes"][0]) / 2) / 2)


def _under(arrays: Arrays, prefix: str) -> Arrays:
    return {
        key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)
    }
