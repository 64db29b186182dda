import numpy as np
import onnx
import pytest
import torch
from torch import nn

from houghnet.export.graphs import Graph
from houghnet.export.int8 import quantise
from houghnet.export.tracing import to_onnx
from houghnet.inference.runtime.cpu import CpuSession
from houghnet.models.ops.layers import Residual

BLOCK = ("block.spatial", "block.mix")


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.linear = Residual(8), nn.Linear(8, 24)
        self.block.mix.reset_parameters()

    def forward(self, maps):
        return self.linear(self.block(maps).flatten(2).mT)


class SmallGraph(Graph):
    axes = {"maps": {}}  # noqa: RUF012

    def forward(self, maps):
        return self.network(maps)


@pytest.fixture(scope="module")
def case():
    """The float graph, its input and output, and each layer's ranges."""
    torch.manual_seed(0)
    network, maps, ranges = Small().requires_grad_(False), torch.randn(1, 8, 6, 7), {}
    fed = maps, network.block.spatial(maps).relu(), network.block(maps)
    for name, x in zip((*BLOCK, "linear"), fed, strict=True):
        ranges[name] = {"range": torch.stack(x.aminmax()), "mean": x.mean(dim=(0, 2, 3))}
    graph = to_onnx(SmallGraph(network).eval(), {"maps": maps}, ["out"])
    return graph.SerializeToString(), maps.numpy(), network(maps).numpy(), ranges


def rounded(case, ranges, folder):
    """The largest of each layer's whole weights, and the output's relative error."""
    graph, maps, expected, _ = case
    table = {f"{name}.{k}": v.numpy() for name, own in ranges.items() for k, v in own.items()}
    model = quantise(onnx.load_from_string(graph), table)
    onnx.save(model, folder / "small.onnx")
    out = CpuSession(folder / "small.onnx", 1, 1)({"maps": maps})["out"]
    whole = [onnx.numpy_helper.to_array(t) for t in model.graph.initializer if ".int8" in t.name]
    return [np.abs(w).max() for w in whole], np.linalg.norm(out - expected) / np.linalg.norm(
        expected
    )


def test_signed_inputs_meet_weights_that_cannot_overflow_16_bits(case, tmp_path):
    largest, error = rounded(case, case[3], tmp_path)
    assert largest == [63, 127, 63]
    assert 1e-4 < error < 0.02


def test_a_layer_with_no_stored_range_stays_float(case, tmp_path):
    largest, error = rounded(case, {name: case[3][name] for name in BLOCK}, tmp_path)
    assert largest == [63, 127]
    assert error < 0.01


def test_a_layer_that_was_fed_only_zeros_gives_its_bias(case, tmp_path):
    graph, maps, _, ranges = case
    torch.manual_seed(0)
    network = Small().requires_grad_(False)
    network.block.mix.weight.zero_()
    expected = network(torch.from_numpy(maps)).numpy()
    dead = {"range": torch.zeros(2), "mean": torch.zeros(8)}
    largest, error = rounded((graph, maps, expected, ranges), {"block.mix": dead}, tmp_path)
    assert largest == [127]
    assert error < 1e-3
