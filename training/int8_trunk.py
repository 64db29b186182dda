"""The frozen trunk as a CPU serves it. That is faster than torch's bfloat16, and the
heads learn from the features that they will be given."""

import torch
from safetensors.torch import load_file
from torch import Tensor

from houghnet.inference.runtime.cache import open_bundle
from houghnet.inference.runtime.cpu import CpuSession
from houghnet.models.backbones.trunk import LEVELS, QUERIES, Features
from houghnet.models.families.detr import DetrNet
from houghnet.models.spec.card import find_card
from houghnet.models.spec.names import DEFAULT_MODEL


def has_shipped_trunk(network: DetrNet) -> bool:
    shipped = load_file(find_card(DEFAULT_MODEL).with_name("trunk.safetensors"))
    own = network.trunk.state_dict()
    return network.config.frozen_trunk and all(own[k].equal(v) for k, v in shipped.items())


class Int8Trunk:
    """The start of the default model's main graph."""

    def __init__(self, *, queries: bool) -> None:
        graph = open_bundle(DEFAULT_MODEL, "int8").graphs["detect"]
        outputs = (*LEVELS, *QUERIES) if queries else LEVELS
        self._session = CpuSession(graph, torch.get_num_threads(), outputs=outputs)

    def __call__(self, images: Tensor) -> Features:
        """One image at a time, so that its maps stay in the cache."""
        pixels = images.round().to(torch.uint8, memory_format=torch.contiguous_format)
        each = [self._session({"images": image[None].numpy()}) for image in pixels]
        return {key: torch.cat([torch.from_numpy(own[key]) for own in each]) for key in each[0]}
