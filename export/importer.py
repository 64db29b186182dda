"""A file of HoughNet's authors to one of our networks. Every tensor must find its place."""

import pickle
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from houghnet.export.presets import Preset
from houghnet.models.backbones.backbone import HOURGLASS
from houghnet.models.errors import ModelError
from houghnet.models.families.houghnet import UNITS, Heads, HoughNet
from houghnet.models.heads.presence import PresenceHead
from houghnet.models.network import Tensors
from houghnet.models.spec.architectures import PaperArchitecture
from houghnet.models.vote_field import TEMPORAL

KERNEL = re.compile(r"(\w+\.)?deconv_filters\.0\.weight")
WITHOUT_EFFECT = re.compile(r"base\.(fc|level[34]\.project)\..*|.*\.num_batches_tracked")


class _Source:
    """The file's tensors. Each is taken once, by name and shape."""

    def __init__(self, file: Path, preset: str) -> None:
        self._place = f"{file} does not fit the preset {preset}"
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError:
            raise ModelError(f"{file} is not a PyTorch file that holds only weights") from None
        weights = stored.get("state_dict", stored) if isinstance(stored, dict) else None
        if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
            raise ModelError(f"{file} holds no state_dict of tensors")
        named = {str(key).removeprefix("module."): value for key, value in weights.items()}
        self.left = {k: v.float() for k, v in named.items() if not WITHOUT_EFFECT.fullmatch(k)}

    def take(self, key: str, *shape: int) -> Tensor:
        if key not in self.left:
            raise self.mismatch(f"{key} is missing")
        if (tensor := self.left.pop(key)).shape != shape:
            raise self.mismatch(f"{key} has the shape {list(tensor.shape)}, not {list(shape)}")
        if not tensor.isfinite().all():
            raise self.mismatch(f"{key} is not finite")
        return tensor

    def mismatch(self, cause: str) -> ModelError:
        return ModelError(f"{self._place}: {cause}")


@torch.no_grad()
def convert(file: Path, preset: Preset) -> HoughNet:
    card, source = preset.card, _Source(file, preset.card.name)
    assert isinstance(card.architecture, PaperArchitecture)
    config = _with_stored_field(card.architecture, source)
    network = HoughNet(card.model_copy(update={"architecture": config})).eval()
    for key, ours in network.backbone.state_dict().items():
        if not WITHOUT_EFFECT.fullmatch(key):
            ours.copy_(source.take(_backbone_key(key, config), *ours.shape))
    for stack, heads in enumerate(network.heads):
        assert isinstance(heads, Heads)
        layers = (f"{stack}.0.conv", f"{stack}.1") if config.backbone == HOURGLASS else ("0", "2")
        _fill_heads(heads, source, layers, preset.class_major)
    if source.left:
        raise source.mismatch(f"{next(iter(source.left))} has no place in the model")
    return network


def _with_stored_field(config: PaperArchitecture, source: _Source) -> PaperArchitecture:
    """A stored kernel knows better than the preset whether the field is shifted."""
    for key in list(filter(KERNEL.fullmatch, source.left)):
        stored = source.left.pop(key).unique(dim=0).squeeze(1).numpy()
        for shift in (0, 1):
            field = config.field.model_copy(update={"shift": shift})
            own = np.concatenate([field.kernels(), *[TEMPORAL.kernels()] * config.temporal])
            own = np.unique(own, axis=0)
            if own.shape == stored.shape and np.allclose(own, stored, rtol=1e-3):
                config = config.model_copy(update={"field": field})
                break
        else:
            raise source.mismatch(f"{key} is another vote field")
    return config


def _backbone_key(key: str, config: PaperArchitecture) -> str:
    body = "base." if config.backbone == "dla34" else ""
    for ours, theirs in (("body.", body), ("neck.layers.", "deconv_layers."), ("neck.", "")):
        if key.startswith(ours):
            return theirs + key.removeprefix(ours)
    return key


def _fill_heads(heads: Heads, source: _Source, layers: tuple[str, str], class_major: bool) -> None:
    def take(head: str, layer: int, *shape: int) -> Tensors:
        name = f"{head}.{layers[layer]}"
        weight = source.take(f"{name}.weight", *shape)
        return {"weight": weight, "bias": source.take(f"{name}.bias", shape[0])}

    for name, head in heads.regressions.items():
        first, _, last = head.children()
        first.load_state_dict(take(name, 0, *first.get_parameter("weight").shape))
        outputs = take(name, 1, *last.get_parameter("weight").shape)
        last.load_state_dict({key: value / UNITS.get(name, 1) for key, value in outputs.items()})

    spatial = "hm_visual" if heads.temporal else "hm"
    voting: dict[str, PresenceHead | None] = {
        spatial: heads.presence,
        "hm_temporal": heads.temporal,
        "hm_hp": heads.joints,
    }
    for name, presence in voting.items():
        if presence is None:
            continue
        presence.hidden.load_state_dict(take(name, 0, *presence.hidden.weight.shape))
        classes, width = len(presence.prior), presence.hidden.out_channels
        regions = presence.voting.field.regions if presence.voting else 1
        weight, bias = take(name, 1, regions * classes, width, 1, 1).values()
        if presence.voting:
            evidence = torch.cat([weight.flatten(1), bias[:, None]], dim=1)
            if class_major:
                evidence = evidence.unflatten(0, (classes, regions)).transpose(0, 1).flatten(0, 1)
            presence.voting.evidence.weight.copy_(evidence)
            presence.prior.zero_()
        elif presence.mix:
            presence.mix.weight.copy_(weight)
            presence.prior.copy_(bias)
