"""A checkpoint is a card and one safetensors file a part. Borrowed weights are never stored."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from houghnet.models.errors import ModelError
from houghnet.models.families.registry import build
from houghnet.models.files import write_atomically
from houghnet.models.network import Network
from houghnet.models.spec.architectures import DetrArchitecture
from houghnet.models.spec.card import CARD, Card, find_card
from houghnet.models.weights import ADAPTER


def load_checkpoint(model: str | Path) -> Network:
    """Load strictly: a missing, extra or misshapen tensor is an error that names it."""
    path = find_card(model)
    network = build(Card.read(path))
    for name in network.card.architecture.parts:
        part, file = network.get_submodule(name), path.with_name(f"{name}.safetensors")
        own = _own_weights(network, name)
        borrowed = {key: value for key, value in part.state_dict().items() if key not in own}
        try:
            part.load_state_dict(load_file(file) | borrowed)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise ModelError(f"{file} cannot be loaded: {error}") from None
    return network.eval()


def save_checkpoint(network: Network, folder: Path) -> None:
    """Each file is replaced whole, and the card goes last."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in network.card.architecture.parts:
        weights = {k: _stored(network, k, v) for k, v in _own_weights(network, name).items()}
        write_atomically(folder / f"{name}.safetensors", save(weights))
    write_atomically(folder / CARD, network.card.to_bytes())


def _own_weights(network: Network, part: str) -> dict[str, Tensor]:
    weights, config = network.get_submodule(part).state_dict(), network.card.architecture
    if isinstance(config, DetrArchitecture) and config.tuned_trunk:
        return weights
    return {key: value for key, value in weights.items() if not _is_borrowed(key)}


def _is_borrowed(key: str) -> bool:
    return key.startswith("borrowed.") and ADAPTER not in key


def _stored(network: Network, key: str, tensor: Tensor) -> Tensor:
    """The matrices of heads on DETR are stored as float16, which halves the shipped files."""
    on_detr = isinstance(network.card.architecture, DetrArchitecture)
    halved = on_detr and tensor.dim() > 1 and not _is_borrowed(key)
    return tensor.to("cpu", torch.float16 if halved else tensor.dtype).contiguous()
