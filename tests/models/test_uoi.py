import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from houghnet.models.ops.boxes import around, take
from houghnet.models.spec.architectures import UoiConfig
from houghnet.models.uoi import Merger, Proposals, group, targets, union
from houghnet.training.losses.uoi import box_errors
from tests.support import box_iou

POSTER = {"agreement": 0}


def proposals_of(boxes, regressed, labels=None):
    """One image's, with falling scores."""
    boxes, regressed = (torch.as_tensor(own).float()[None] for own in (boxes, regressed))
    scores = torch.linspace(0.9, 0.1, boxes.shape[1])[None]
    labels = torch.zeros_like(scores).long() if labels is None else torch.as_tensor(labels)[None]
    return Proposals(boxes, regressed, scores, labels)


def merged(config, proposals, count):
    """(score, box) of each group that holds something."""
    members, shares = group(config, proposals, count)
    boxes = union(take(proposals.regressed, members.flatten(1)).unflatten(1, (count, -1)))
    scores = take(proposals.scores, members[..., 0]) * shares
    return [(s, box) for s, box in zip(scores[0].tolist(), boxes[0].tolist(), strict=True) if s > 0]


def as_on_the_poster(config, proposals):
    boxes, regressed, scores, labels = (field[0].tolist() for field in proposals)
    compared = boxes if config.method == "uoi" else regressed
    left, found = list(range(len(boxes))), []
    while left:
        best = max(left, key=scores.__getitem__)
        left.remove(best)
        members = [best]
        for i in list(left):
            overlap = box_iou(compared[best], compared[i]) * (labels[i] == labels[best])
            if overlap >= config.overlap:
                members.append(i)
            if config.grouping == "soft":
                scores[i] *= math.exp(-(overlap**2) / 0.5)
            elif overlap >= config.overlap:
                left.remove(i)
        x1, y1, x2, y2 = zip(*(regressed[i] for i in members[: config.top]), strict=True)
        whole = [min(x1), min(y1), max(x2), max(y2)]
        found.append((scores[best], whole if config.method == "uoi" else regressed[best]))
    return found


def scattered(seed, count=30):
    chance = torch.Generator().manual_seed(seed)
    centres, sizes, moves = torch.rand(3, count, 2, generator=chance)
    boxes = around(60 * centres, 30 + 30 * sizes)
    regressed = boxes + 10 * moves.repeat(1, 2)
    return proposals_of(boxes, regressed, torch.randint(2, (count,), generator=chance))


def test_a_proposal_regresses_to_its_intersection_with_the_object():
    proposals = torch.tensor([[0.0, 0, 10, 10], [6, 6, 8, 8], [0, 0, 30, 30], [40, 0, 50, 10]])
    whole = torch.tensor([5.0, 4, 20, 22]).expand(4, 4)
    wanted = [[5, 4, 10, 10], [6, 6, 8, 8], [5, 4, 20, 22], [40, 4, 40, 10]]
    assert targets(UoiConfig(), proposals, whole).tolist() == wanted
    assert targets(UoiConfig(method="classic"), proposals, whole).equal(whole)


@pytest.mark.parametrize("grouping", ["greedy", "cluster"])
def test_a_case_worked_by_hand(grouping):
    """The second and third overlap the first by 2/3. The fourth does by only 1/4."""
    boxes = [[10, 10, 20, 20], [8, 10, 18, 20], [10, 12, 20, 22], [16, 10, 26, 20]]
    parts = [[12, 11, 20, 20], [9, 11, 18, 20], [12, 12, 20, 21], [16, 11, 22, 20]]

    def found(**config):
        own = merged(UoiConfig(grouping=grouping, **POSTER | config), proposals_of(boxes, parts), 4)
        return [box for _, box in own]

    assert found(top=3) == [[9, 11, 20, 21], [16, 11, 22, 20]]
    assert found(top=2) == [[9, 11, 20, 20], [16, 11, 22, 20]]
    assert found(method="classic") == [[12, 11, 20, 20], [16, 11, 22, 20]]


@given(
    st.integers(0, 10_000),
    st.sampled_from(["uoi", "classic"]),
    st.sampled_from(["greedy", "cluster"]),
    st.sampled_from([0.3, 0.5]),
    st.integers(1, 6),
)
def test_grouping_and_union_are_the_posters_loop(seed, method, grouping, overlap, top):
    config = UoiConfig(method=method, grouping=grouping, overlap=overlap, top=top, **POSTER)
    ours, theirs = merged(config, scattered(seed), 30), as_on_the_poster(config, scattered(seed))
    assert [box for _, box in ours] == [box for _, box in theirs]
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs])


@given(st.integers(0, 10_000))
def test_soft_grouping_weakens_as_soft_nms_does(seed):
    config = UoiConfig(method="classic", grouping="soft")
    ours, theirs = (
        merged(config, scattered(seed), 10),
        as_on_the_poster(config, scattered(seed))[:10],
    )
    assert [box for _, box in ours] == [box for _, box in theirs]
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-5)


def test_agreement_keeps_neighbours_apart_and_one_objects_parts_together():
    left, right = torch.tensor([[0.0, 0, 10, 30], [8, 0, 18, 30]])
    boxes = torch.tensor([[1.0, 0, 15, 28], [3, 0, 17, 28], [0, 3, 14, 31]])
    proposals = proposals_of(boxes, targets(UoiConfig(), boxes, torch.stack([left, right, left])))
    assert [box for _, box in merged(UoiConfig(top=3, **POSTER), proposals, 3)] == [[0, 0, 17, 30]]
    apart = [box for _, box in merged(UoiConfig(top=3), proposals, 3)]
    assert apart == [[0, 0, 10, 30], [8, 0, 17, 28]]


@pytest.mark.parametrize(("loss", "value"), [("l1", 0.5), ("giou", 1.0), ("alpha-iou", 0.875)])
def test_each_loss_of_half_a_box(loss, value):
    half, whole = torch.tensor([[0.0, 0, 5, 10]]), torch.tensor([[0.0, 0, 10, 10]])
    errors = box_errors(UoiConfig(loss=loss), torch.cat([half, whole]), whole.expand(2, 4))
    assert errors.tolist() == pytest.approx([value, 0], abs=1e-5)


def test_an_untrained_refinement_leaves_the_union_nearly_alone():
    outcome = Merger(UoiConfig(**POSTER), 8, 8, 12)(torch.randn(1, 8, 12, 12), scattered(0), 10)
    torch.testing.assert_close(outcome.boxes, union(outcome.parts), atol=0.5, rtol=0)
