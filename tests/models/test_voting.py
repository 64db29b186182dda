import json

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from houghnet.export.graphs import Graph
from houghnet.export.tracing import to_onnx
from houghnet.models.vote_field import BASE, COARSE, LIGHT, TEMPORAL, VoteField
from houghnet.models.voting import Voting
from tests.support import SHARED, needs_shared

PUBLISHED = {
    "r9": LIGHT,
    "r13": VoteField(radii=(2, 8, 16, 32), size=33, canvas=128),
    "r17": BASE,
    "r17_v1": BASE.model_copy(update={"shift": 1}),
    "temporal4": TEMPORAL,
}


@pytest.mark.parametrize(("silent", "first"), [(1, 1), (2, 5)])
def test_silent_rings_are_left_out_and_the_others_unchanged(silent, first):
    np.testing.assert_array_equal(
        BASE.model_copy(update={"silent": silent}).kernels(), BASE.kernels()[first:]
    )


def algorithm_1(evidence, field):
    """The paper's loop, for evidence [..., regions, H, W]. The leading axes ride along."""
    *leading, regions, height, width = evidence.shape
    presence = np.zeros((*leading, height, width))
    grid, sizes = field.grid(), field.denominators()
    for r in range(regions):
        offsets = (np.argwhere(grid == r) - field.reach).tolist()
        for i, j in np.ndindex(height, width):
            for dy, dx in offsets:
                if 0 <= i + dy < height and 0 <= j + dx < width:
                    presence[..., i + dy, j + dx] += evidence[..., r, i, j] / sizes[r]
    return presence


def voting_case(field, batch, height, width):
    torch.manual_seed(0)
    voting = Voting(field, hidden=5, classes=3).requires_grad_(False)
    voting.evidence.weight.normal_()
    hidden = torch.randn(batch, 5, height, width)
    evidence = torch.einsum("crh,bhyx->bcryx", voting.evidence_weights(), hidden)
    return voting, hidden, algorithm_1(evidence.numpy(), field)


@needs_shared
@pytest.mark.parametrize("name", PUBLISHED)
def test_fields_match_the_published_grids(name):
    published = json.loads((SHARED / "papers" / "vote_fields.json").read_text())[name]
    assert PUBLISHED[name].grid().tolist() == published["grid"]
    assert PUBLISHED[name].denominators().tolist() == published["weight_denominators"]


def test_a_small_field_by_hand():
    assert VoteField(radii=(0, 1.5)).grid().tolist() == [[3, 4, 4], [3, 0, 1], [2, 2, 1]]


@pytest.mark.parametrize("field", [*PUBLISHED.values(), COARSE], ids=[*PUBLISHED, "coarse"])
def test_voting_is_algorithm_1(field):
    voting, hidden, expected = voting_case(field, 2, 5, 37)
    np.testing.assert_allclose(voting(hidden), expected, atol=1e-5)


@given(
    st.lists(st.integers(2, 4), min_size=1, max_size=3),
    st.integers(1, 7),
    st.booleans(),
    st.integers(1, 9),
    st.integers(1, 9),
)
def test_any_field_on_any_map(widths, bins, centre, height, width):
    field = VoteField(radii=np.cumsum(widths).tolist(), angle_bins=bins, centre=centre)
    np.testing.assert_allclose(field.kernels().sum(axis=(1, 2)), 1, rtol=1e-5)
    voting, hidden, expected = voting_case(field, 1, height, width)
    np.testing.assert_allclose(voting(hidden), expected, atol=1e-5)


class VotingGraph(Graph):
    axes = {"hidden": {0: "batch", 2: "h", 3: "w"}}  # noqa: RUF012

    def forward(self, hidden):
        return self.network(hidden)


@pytest.mark.parametrize("field", [COARSE, BASE], ids=["coarse", "base"])
def test_the_exported_fold_is_algorithm_1_at_shapes_it_was_not_traced_at(field):
    voting, traced, _ = voting_case(field, 2, 4, 6)
    graph = to_onnx(VotingGraph(voting).eval(), {"hidden": traced}, ["votes"])
    assert not {"Conv", "ConvTranspose"} & {node.op_type for node in graph.graph.node}
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    for shape in [(1, 13, 8), (3, 7, 20)]:
        _, hidden, expected = voting_case(field, *shape)
        np.testing.assert_allclose(
            session.run(None, {"hidden": hidden.numpy()})[0], expected, atol=1e-4
        )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"radii": (4, 2)}, "must increase"),
        ({"radii": (0, 1), "angle_bins": 8}, "holds no cell"),
        ({"radii": (2,), "size": 4}, "must be odd"),
    ],
)
def test_an_impossible_field_is_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        VoteField(**settings)
