"""A layer's weights in INT8. Export and the shipped graphs both round with this."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from houghnet.models.weights import Weights


class Rounded(NamedTuple):
    int8: NDArray[np.int8]
    step: NDArray[np.float32]
    """For each output channel."""
    bias: NDArray[np.float32]
    """It takes out the mean effect of rounding."""


def is_rounded(layer: str, calibration: Weights) -> bool:
    """Rounding the stem, which has three inputs, would triple the error and save little."""
    return f"{layer}.range" in calibration and len(calibration[f"{layer}.mean"]) != 3


def round_layer(
    layer: str, weight: NDArray[np.float32], bias: NDArray[np.float32] | None, calibration: Weights
) -> Rounded:
    """Symmetric, for each output channel. `weight` is [outputs, inputs, ...]."""
    (low, _), input_mean = calibration[f"{layer}.range"], calibration[f"{layer}.mean"]
    # Without VNNI, a CPU adds two products in 16 bits, and signed inputs make large bytes.
    limit = 127 if low == 0 else 63
    exact = np.ascontiguousarray(weight).reshape(len(weight), len(input_mean), -1)
    step = np.abs(exact).max(axis=(1, 2), keepdims=True).clip(min=1e-8) / limit
    whole = np.round(exact / step)
    drift = np.einsum("oik,i->o", whole * step - exact, input_mean)
    corrected = -drift if bias is None else bias - drift
    return Rounded(whole.astype(np.int8).reshape(weight.shape), step.ravel(), corrected)
