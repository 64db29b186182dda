"""Half precision, as explicit casts in the graph, which is where TensorRT takes it from."""

import torch
from torch import nn

from houghnet.models.trunk import DetrTrunk


def halve(trunk: DetrTrunk) -> None:
    """The convolutions and the transformer's feed-forward layers, which are most of the work.

    Attention, norms, voting, boxes and decoding stay float32: they hold coordinates, areas and
    phases, which float16 would round or overflow.
    """
    detr = trunk.borrowed
    _span(detr.backbone.conv1, detr.input_projection)
    detr.backbone.half()
    for reduction in (trunk.reduce8, trunk.reduce16):
        _span(reduction, reduction)
    for layer in (*detr.encoder, *detr.decoder):
        _span(layer.get_submodule("fc1"), layer.get_submodule("fc2"))


def _span(first: nn.Module, last: nn.Module) -> None:
    first.half().register_forward_pre_hook(lambda _, inputs: inputs[0].to(torch.float16))
    last.half().register_forward_hook(lambda _, __, output: output.float())
