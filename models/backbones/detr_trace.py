"""Splits the logits of DETR's decoder among the encoder's cells.

With its attention weights, its norms' scales and its ReLU gates held at their values, the decoder
is affine in the encoder's memory. Gradient times input then gives one term for each cell, and the
terms add up to the logit less a constant. The gradient is written out, so that it exports.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from houghnet.models.backbones.detr import Attention, DecoderLayer, Detr, merge_heads, split_heads

Inputs = dict[nn.Module, tuple[Tensor, ...]]


def trace_logits(detr: Detr, memory: Tensor, weights: Tensor) -> Tensor:
    """[1, H, W]: each cell's term of the sum of the logits, weighted by `weights` [1, 100, 92]."""
    with _recorded(detr) as inputs:
        detr.decode(memory)
    gradient = _norm(detr.decoder_norm, inputs, _linear(detr.class_labels_classifier, weights))
    to_memory = []
    for layer in reversed(detr.decoder):
        assert isinstance(layer, DecoderLayer)
        gradient = _norm(layer.final_layer_norm, inputs, gradient)
        gated = _linear(layer.fc2, gradient) * (inputs[layer.fc2][0] > 0)
        gradient = gradient + _linear(layer.fc1, gated)
        gradient = _norm(layer.encoder_attn_layer_norm, inputs, gradient)
        to_memory.append(_values(layer.encoder_attn, inputs, gradient))
        gradient = _norm(layer.self_attn_layer_norm, inputs, gradient)
        gradient = gradient + _values(layer.self_attn, inputs, gradient)
    return (torch.stack(to_memory).sum(dim=0).mT.reshape_as(memory) * memory).sum(dim=1)


@contextmanager
def _recorded(network: nn.Module) -> Iterator[Inputs]:
    """What each submodule is called with."""
    inputs: Inputs = {}
    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_pre_hook(inputs.__setitem__))
        yield inputs


def _linear(layer: nn.Linear, gradient: Tensor) -> Tensor:
    """The gradient at a layer's input, given the one at its output.

    Not `gradient @ weight`: OpenVINO would take a square weight for the forward pass's transpose.
    """
    return (layer.weight.T @ gradient[0].T).T[None]


def _norm(norm: nn.LayerNorm, inputs: Inputs, gradient: Tensor) -> Tensor:
    """The gradient at a norm's input, given the one at its output."""
    variance = _centred(inputs[norm][0]).square().mean(dim=-1, keepdim=True)
    return _centred(gradient * norm.weight) / (variance + norm.eps).sqrt()


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(dim=-1, keepdim=True)


def _values(attention: Attention, inputs: Inputs, gradient: Tensor) -> Tensor:
    """The gradient at an attention layer's values, given the one at its output."""
    by_head = split_heads(_linear(attention.out_proj, gradient))
    spread = attention.weights(*inputs[attention][:2]).mT @ by_head
    return _linear(attention.v_proj, merge_heads(spread))
