"""Holds a bundle's graphs to what the checkpoint computed, at export and again at every start."""

from collections.abc import Mapping

import numpy as np
from safetensors.numpy import load_file

from houghnet.inference.preprocess.geometry import iou
from houghnet.inference.runtime.bundle import REFERENCE, Arrays, Bundle
from houghnet.inference.runtime.devices import Session
from houghnet.models.errors import ModelError

TOLERANCE = {"fp32": 0.01, "fp16": 0.05, "int8": 0.3}
"""Of a map's relative error, and the best detections' mean error. fp32 allows for TF32."""
MAPS = (
    *(name + level for name in ("hidden", "motion") for level in ("", "16", "32")),
    "logits",
    "picture",
    "features",
    "dimensions",
)
BEST = 5


def check_reference(bundle: Bundle, sessions: Mapping[str, Session]) -> None:
    """The reference holds `<graph>/in/<name>` and `<graph>/out/<name>`.

    A graph's other inputs are what `detect` has just computed.
    """
    stored = load_file(bundle.folder / REFERENCE)
    tolerance = TOLERANCE[bundle.manifest.precision]
    detected: Arrays = {}
    for name in sorted(sessions, key=lambda name: name != bundle.main):
        outputs = sessions[name](detected | _under(stored, f"{name}/in/"))
        detected = detected or outputs
        for what, error in _errors(outputs, _under(stored, f"{name}/out/")).items():
            if not error <= tolerance:
                raise ModelError(
                    f"{name}.onnx of {bundle.card.name} does not give its checkpoint's results:"
                    f" the error of {what} is {error:.3g}, and {tolerance} is allowed"
                )


def _errors(actual: Arrays, expected: Arrays) -> dict[str, float]:
    errors = {name: np.inf for name, value in actual.items() if not np.isfinite(value).all()}
    for name in expected.keys() & MAPS:
        reference = expected[name].astype(np.float32)
        scale = np.linalg.norm(reference) + 1e-6
        errors[name] = float(np.linalg.norm(actual[name] - reference) / scale)
    if "boxes" in expected:  # order is unstable among near ties, so match by overlap
        wanted, boxes = expected["boxes"][0, :BEST], actual["boxes"][0]
        # A box with no area overlaps nothing, so nearness counts too.
        nearness = 1 - np.abs(wanted[:, None] - boxes).max(axis=2) / 32
        overlap = np.maximum(iou(wanted, boxes).clip(max=1), nearness)
        overlap *= expected["labels"][0, :BEST, None] == actual["labels"][0]
        scores = _scores(expected)[:BEST]
        misses = (1 - overlap + np.abs(scores[:, None] - _scores(actual))).min(axis=1)
        # A model that sees nothing in the photo has only noise to rank, which counts for little.
        errors["the best detections"] = float(misses @ scores / max(scores.sum(), 0.5))
    return errors


def _scores(outputs: Arrays) -> np.ndarray:
    return np.asarray(0.5 + np.tanh((outputs["priors"][0] + outputs["votes"][0]) / 2) / 2)


def _under(arrays: Arrays, prefix: str) -> Arrays:
    return {
        key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)
    }
