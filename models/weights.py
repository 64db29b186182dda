"""The weights of a model on DETR as NumPy arrays, so that they can be read without torch."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from houghnet.models.errors import ModelError
from houghnet.models.files import file_digest
from houghnet.models.spec.card import Card

Weights = dict[str, NDArray[np.float32]]

REPOSITORY = "facebook/detr-resnet-50"
REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
SHA256 = "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"
ADAPTER = ".parametrizations.weight.0."
"""The part of a weight's name that marks it as an adapter's."""
NORM_EPSILON = 1e-5


def published_detr() -> Weights:
    """DETR-R50 under our names. It is fetched once, and checked by hash each time."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
    if file_digest(path) != SHA256:
        raise ModelError(f"{path} is not the published {REPOSITORY}: delete it and retry")
    return {_rename(key): value for key, value in load_file(path).items()}


def adapted[Array: Any](weight: Array, scale: Array, up: Array, down: Array) -> Array:
    """A weight with its low-rank adapter, in torch or NumPy. `scale` is [rows, 1]."""
    return weight + (scale * (up @ down)).reshape(weight.shape)


def inference_weights(card: Path) -> Weights:
    """A checkpoint's state, DETR's included, with batch norms folded and adapters merged."""
    weights = {f"trunk.borrowed.{key}": value for key, value in published_detr().items()}
    for part in Card.read(card).architecture.parts:
        stored = load_file(card.with_name(f"{part}.safetensors"))
        weights |= {f"{part}.{key}": value.astype(np.float32) for key, value in stored.items()}
    for norm in _owners(weights, ".running_var"):
        _fold(weights, norm)
    for layer in _owners(weights, f"{ADAPTER}up"):
        weight = weights[f"{layer}.weight"]
        scale = np.linalg.norm(weight.reshape(len(weight), -1), axis=1, keepdims=True)
        up, down = (weights.pop(f"{layer}{ADAPTER}{name}") for name in ("up", "down"))
        weights[f"{layer}.weight"] = adapted(weight, scale, up, down)
    return weights


def _owners(weights: Weights, suffix: str) -> list[str]:
    return [key.removesuffix(suffix) for key in weights if key.endswith(suffix)]


def _fold(weights: Weights, norm: str) -> None:
    """Into the convolution before it: `bn2` follows `conv2`, and in a sequence `1` follows `0`."""
    conv = re.sub(r"\.1$", ".0", re.sub(r"\.bn(\d)$", r".conv\1", norm))
    gain, shift, mean, variance = (
        weights.pop(f"{norm}.{name}") for name in ("weight", "bias", "running_mean", "running_var")
    )
    weights.pop(f"{norm}.num_batches_tracked", None)
    scale = (gain / np.sqrt(variance + NORM_EPSILON)).astype(np.float32)
    weights[f"{conv}.weight"] = weights[f"{conv}.weight"] * scale[:, None, None, None]
    weights[f"{conv}.bias"] = shift - mean * scale


def _rename(key: str) -> str:
    for published, ours in (
        ("model.backbone.conv_encoder.model.", "backbone."),
        ("model.decoder.layernorm.", "decoder_norm."),
        ("model.encoder.layers.", "encoder."),
        ("model.decoder.layers.", "decoder."),
        ("bbox_predictor.layers.2.", "bbox_predictor.6."),
        ("bbox_predictor.layers.1.", "bbox_predictor.3."),
        ("bbox_predictor.layers.", "bbox_predictor."),
        ("model.", ""),
    ):
        if key.startswith(published):
            return ours + key.removeprefix(published)
    return key
