"""Half precision, as explicit casts in the graph, which is where TensorRT takes it from."""

import torch
from torch import Tensor, nn

from houghnet.models.backbones.backbone import Backbone
from houghnet.models.backbones.trunk import DetrTrunk


def to_fp16(network: nn.Module) -> None:
    """The backbone and the transformer's feed-forward layers, which are most of the work.

    Attention, norms, voting, boxes and decoding stay float32: they hold coordinates, areas and
    phases, which float16 would round or overflow.
    """
    for part in network.children():
        if isinstance(part, Backbone):
            _span(part.body, part.body)
        elif isinstance(part, DetrTrunk):
            detr = part.borrowed
            _span(detr.backbone.conv1, detr.input_projection)
            detr.backbone.half()
            for reduction in (part.reduce8, part.reduce16):
                _span(reduction, reduction)
            for layer in (*detr.encoder, *detr.decoder):
                _span(layer.get_submodule("fc1"), layer.get_submodule("fc2"))


def _span(first: nn.Module, last: nn.Module) -> None:
    first.half().register_forward_pre_hook(lambda _, inputs: inputs[0].to(torch.float16))
    last.half().register_forward_hook(lambda _, __, output: _widened(output))


def _widened(output: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    return output.float() if isinstance(output, Tensor) else [level.float() for level in output]
