import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from houghnet.models.backbones.adapters import add_adapters, merge_adapters
from houghnet.models.heads.edges import EdgeAttention
from houghnet.models.heads.pyramid import PyramidHead
from houghnet.models.ops.decoding import SUPPRESSED, Detections, class_overlaps, cluster_nms
from houghnet.models.ops.layers import fold_batch_norms
from houghnet.models.spec.architectures import DetrArchitecture


def pyramid(classes):
    torch.manual_seed(0)
    head = PyramidHead((4, 4, 4), DetrArchitecture(width=8, edge_attention=True), classes).eval()
    torch.nn.init.normal_(head.voting.evidence.weight, std=20)
    return head.requires_grad_(False)


def levels(height, width):
    return [torch.randn(1, 4, height * n, width * n) for n in (4, 2, 1)]


def test_only_the_votes_tell_classes_apart():
    head = pyramid(3)
    maps = head(*levels(3, 4))
    assert head.logits(maps).std(dim=2).min() > 0
    assert not head.logits(maps._replace(votes=0 * maps.votes)).std(dim=2).any()


def test_a_voter_sees_only_its_own_place():
    head, before = pyramid(1), levels(3, 4)
    after = [x.clone() for x in before]
    after[0][0, :, 5, 7] += 10
    changed = (head(*after).hidden[0] != head(*before).hidden[0]).any(dim=1)
    assert changed.nonzero().tolist() == [[0, 5, 7]]


@pytest.mark.parametrize(("classes", "height", "width"), [(1, 1, 2), (5, 6, 8)])
def test_a_detection_has_its_cells_logit_even_where_cells_are_few(classes, height, width):
    head = pyramid(classes)
    maps = head(*levels(height, width))
    found, logits = head.decode(maps, 100), head.logits(maps)[0]
    real = found.priors[0] > SUPPRESSED / 2
    pairs = list(zip(found.cells[0, real].tolist(), found.labels[0, real].tolist(), strict=True))
    assert len(set(pairs)) == len(pairs) > 0
    torch.testing.assert_close(found.logits[0, real], torch.stack([logits[p] for p in pairs]))
    assert found.logits[0, 0].item() == pytest.approx(logits.max().item())


def test_the_cells_near_a_box_hold_its_centre_at_each_level_and_the_best_ones():
    head = pyramid(2)
    maps = head(*levels(10, 12))
    cells = head.cells_near(maps, torch.tensor([[[90.0, 200, 120, 230]]]))[0]
    points, strides = head.grid(maps.hidden)
    centred = ((points - torch.tensor([105, 215])).abs() < strides / 2).all(dim=1).nonzero()[:, 0]
    best = head.logits(maps)[0].amax(dim=1).topk(100).indices
    assert len(centred) == 3
    assert {*centred.tolist(), *best.tolist()} <= set(cells.tolist())
    assert len(cells) < len(points) / 4


@given(st.data())
def test_attention_to_an_objects_edges_gives_each_cell_its_distances_from_them(data):
    height, width = data.draw(st.tuples(st.integers(3, 9), st.integers(3, 9)))
    (left, right), (top, bottom) = (
        sorted(data.draw(st.tuples(*[st.integers(1, length - 2)] * 2)))
        for length in (width, height)
    )
    edges = EdgeAttention(1, 1, 16).eval()
    queries, keys = projected = torch.zeros(2, 4, 48, height, width)
    queries[:] = keys[0, ..., left] = keys[1, ..., right] = 2
    keys[2, :, top] = keys[3, :, bottom] = 2
    edges.project.register_forward_hook(lambda *_: projected.reshape(1, -1, height, width))
    _, logits = edges(*torch.zeros(2, 1, 1, height, width))
    x, y = data.draw(st.tuples(st.integers(left, right), st.integers(top, bottom)))
    distances = logits[0, :, y, x].reshape(4, 16).argmax(dim=1)
    assert distances.tolist() == [x - left, y - top, right - x, bottom - y]


@given(st.integers(0, 1000))
def test_cluster_nms_is_greedy_nms(seed):
    rng = torch.Generator().manual_seed(seed)
    corners = 60 * torch.rand(40, 2, generator=rng)
    boxes = torch.cat([corners, corners + 20 + 30 * torch.rand(40, 2, generator=rng)], dim=1)
    labels, scores = torch.randint(2, (40,), generator=rng), torch.linspace(1, 0, 40)
    found = Detections(boxes[None], labels[None], scores[None], scores[None], labels[None])
    kept = cluster_nms(class_overlaps(found) > 0.4, 40)[0].nonzero()[:, 0]
    assert kept.tolist() == batched_nms(boxes, scores, labels, 0.4).tolist()


def test_folding_the_norms_changes_nothing():
    head, inputs = pyramid(2), levels(2, 3)
    head.train()(*inputs)
    before = head.eval()(*inputs)
    fold_batch_norms(head)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in head.modules())
    torch.testing.assert_close(head(*inputs), before, atol=1e-3, rtol=1e-4)


def test_adapters_start_as_nothing_and_merge_exactly():
    layer, x = torch.nn.Conv2d(3, 5, 3), torch.randn(1, 3, 6, 6)
    plain = layer(x)
    add_adapters(layer, 2)
    assert torch.equal(layer(x), plain)
    torch.nn.init.normal_(layer.parametrizations.weight[0].up)
    adapted = layer(x)
    merge_adapters(layer)
    assert list(layer.state_dict()) == ["bias", "weight"]
    assert torch.equal(layer(x), adapted)
    assert not torch.allclose(adapted, plain)
