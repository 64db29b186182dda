import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from houghnet.models.heads.pyramid import PyramidHead
from houghnet.models.ops.boxes import cell_centres
from houghnet.models.spec.architectures import DetrArchitecture
from houghnet.training.augment.views import View
from houghnet.training.data.audit import skeleton_of
from houghnet.training.data.dataset import Instance, Sample
from houghnet.training.losses.aligned import aligned_losses, assign, assign_inside, assign_near
from houghnet.training.losses.dense import dense_losses, penalty_reduced_focal
from houghnet.training.losses.targets import (
    Objects,
    assign_aligned,
    assign_centres,
    gaussian_radius,
)

POINTS = cell_centres(torch.zeros(10, 12), 16)


def test_the_papers_targets_and_focal_loss_by_hand():
    assert gaussian_radius(torch.tensor([[100.0, 100], [3, 3]])).tolist() == [27, 0]
    boxes = torch.tensor([[8.0, 8, 136, 136]])  # 8 cells wide, so a radius of 2
    target = assign_centres(boxes, torch.tensor([1]), POINTS, 16, classes=2)
    heat = target.presence[:, 1].reshape(10, 12)
    assert target.cells.tolist() == [4 * 12 + 4]
    assert heat[4, 4:8].tolist() == pytest.approx([1, np.exp(-0.72), np.exp(-2.88), 0])
    losses = penalty_reduced_focal(torch.zeros(3), torch.tensor([1, 0.5, 0]))
    assert (losses / np.log(2)).tolist() == pytest.approx([0.25, 0.25 / 16, 0.25])


def test_aligned_targets_ask_the_best_cell_for_its_iou_and_miss_no_tiny_object():
    boxes = torch.tensor([[8.0, 8, 136, 136], [161, 1, 164, 4]])
    predicted = torch.tensor([8.0, 8, 136, 72]).expand(len(POINTS), 4)
    target = assign_aligned(boxes, torch.tensor([0, 1]), POINTS, 16, torch.zeros(120, 2), predicted)
    assert (target.presence[:, 0].argmax(), target.presence.max()) == (52, pytest.approx(0.5))
    assert target.weights[target.boxes[:, 0] == 161].sum() == pytest.approx(1)


def test_a_batchs_targets_ask_the_best_cell_for_its_iou_and_skip_crowds():
    boxes = torch.tensor([[[8.0, 8, 136, 136], [165, 5, 168, 8], [0, 140, 190, 160]]])
    objects = Objects(boxes, torch.tensor([[0, 1, 1]]), torch.tensor([[False, False, True]]))
    predicted = torch.tensor([8.0, 8, 136, 72]).repeat(1, len(POINTS), 1)
    predicted[0, 52, 3], predicted[0, 10] = 104, torch.tensor([165, 5, 171, 8])
    scores = assign(torch.zeros(1, 120, 2), predicted, POINTS, objects).scores[0]
    assert scores.argmax(dim=0).tolist() == [52, 10]
    assert scores.amax(dim=0).tolist() == pytest.approx([0.75, 0.5])
    assert scores[:, 1].count_nonzero() == 1


def test_each_cell_inside_a_large_object_learns_its_whole_box_and_the_central_ones_most():
    large, small, crowd = [0.0, 0, 112, 112], [128, 0, 160, 32], [0, 112, 192, 200]
    objects = Objects(
        torch.tensor([[small, large, crowd]]), torch.zeros(1, 3), torch.tensor([[0, 0, 1]]).bool()
    )
    predicted = torch.cat([POINTS - 8, POINTS + 8], dim=1)[None]
    (boxes,), (weights,) = assign_inside(predicted, POINTS, objects)
    assert torch.equal(weights > 0, (POINTS < 112).all(dim=1))
    assert boxes[weights > 0].unique(dim=0).tolist() == [large]
    assert POINTS[weights.argmax()].tolist() == [56, 56]


def test_near_misses_are_the_cells_that_roughly_fit_an_object_and_can_reach_its_sides():
    thing, crowd = [0.0, 0, 96, 96], [96, 96, 192, 160]
    objects = Objects(
        torch.tensor([[crowd, thing]]), torch.zeros(1, 2), torch.tensor([[1, 0]]).bool()
    )
    predicted = torch.cat([POINTS - 8, POINTS + 8], dim=1)
    exact, half, poor, in_corner, outside, in_crowd = 26, 27, 38, 0, 7, 92
    predicted[[exact, in_corner, outside]] = torch.tensor(thing)
    predicted[[half, poor, in_crowd]] = torch.tensor([[0.0, 0, 96, 48], [0, 0, 96, 32], crowd])
    (boxes,), (weights,) = assign_near(predicted[None], POINTS, torch.tensor(80), objects)
    assert weights.nonzero()[:, 0].tolist() == [exact, half]
    assert weights[[exact, half]].tolist() == pytest.approx([16 / 33, 1 / 33])
    assert boxes[[exact, half]].tolist() == [thing, thing]


@pytest.mark.parametrize("objective", ["pyramid", "aligned", "paper"])
def test_no_objects_give_a_finite_loss_and_a_crowd_gives_less(objective):
    head = PyramidHead((4, 4, 4), DetrArchitecture(width=16, edge_attention=True), 1).eval()
    maps = head(*(torch.randn(1, 4, side, side) for side in (8, 4, 2)))
    maps = maps._replace(objectness=0 * maps.objectness)

    def loss(crowd):
        objects = Objects(torch.tensor([crowd]), torch.tensor([0]), torch.tensor([True]))
        if objective == "pyramid":
            return sum(aligned_losses(head, maps, Objects(*(x[None] for x in objects))).values())
        logits = head.logits(maps)[:, :64].mT.unflatten(2, (8, 8))
        return sum(dense_losses(logits, maps.boxes[:, :64], [objects], 8, objective).values())

    nothing = loss([0.0, 0, 0, 0])
    assert loss([0.0, 0, 32, 64]).item() == pytest.approx(nothing.item() / 2, rel=1e-4)
    nothing.backward()
    assert all(p.grad.isfinite().all() for p in head.parameters() if p.grad is not None)


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    pixels = np.zeros((211, 333, 3), np.uint8)
    pixels[80:130, 120:180] = 255
    Image.fromarray(pixels).save(path := tmp_path_factory.mktemp("square") / "square.png")
    joints = np.array([[120, 80, 2], [180, 130, 1]], np.float32)
    polygon = [[120, 80, 180, 80, 180, 130, 120, 130]]
    return Sample(
        1, path, 333, 211, [Instance(1, (120, 80, 180, 130), 3000, False, polygon, joints)]
    )


@given(st.booleans(), st.floats(0.7, 1.4), st.floats(-0.1, 0.1), st.sampled_from([256, 512]))
def test_pixels_boxes_masks_and_joints_move_together(square, flip, zoom, shift, size):
    def bounds(inside):
        places = np.argwhere(inside)[:, ::-1]
        return np.concatenate([places.min(axis=0), places.max(axis=0) + 1])

    view = View(square, size, flip, zoom, (shift, -shift))
    ((x1, y1, x2, y2),) = boxes = view.boxes(view.instances)
    np.testing.assert_allclose(bounds(view.render()[..., 0] > 140), boxes[0], atol=1)
    np.testing.assert_allclose(
        2 * bounds(view.mask(square.instances[0], 2) > 127), boxes[0], atol=2
    )
    # A mirror swaps the two, so that "left" is on the left again.
    expected = [[x1, y2, 1], [x2, y1, 2]] if flip else [[x1, y1, 2], [x2, y2, 1]]
    np.testing.assert_allclose(
        view.keypoints(view.instances, skeleton_of(1, ["left", "right"]))[0], expected
    )
