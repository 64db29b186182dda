"""What a frozen trunk gives training: features in INT8, and its decoder's classes."""

from dataclasses import replace

import pytest
import torch

from houghnet.inference.preprocess.images import read
from houghnet.models.backbones.trunk import LEVELS, QUERIES
from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.errors import DataError
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.training.data.audit import Audit
from houghnet.training.data.formats.coco import read_coco
from houghnet.training.defaults import complete
from houghnet.training.int8_trunk import Int8Trunk, has_shipped_trunk
from houghnet.training.losses.distillation import distillation_loss
from tests.support import ASTRONAUT
from tests.training.sets import write_coco


@torch.no_grad()
def test_the_int8_trunk_stands_in_for_the_shipped_one_and_no_other():
    network = load_checkpoint(DEFAULT_MODEL)
    photo = torch.from_numpy(read(ASTRONAUT, 512).pixels[:448:2, :448:2].copy()).float()
    images = torch.stack([photo, photo.flip(0)])
    ours, exact = Int8Trunk(queries=True)(images), network.trunk(images)
    assert ours.keys() == {*LEVELS, *QUERIES}
    for name in LEVELS:
        assert (ours[name] - exact[name]).norm() < 0.25 * exact[name].norm()
    assert has_shipped_trunk(network)
    network.trunk.reduce8.bias += 0.01
    assert not has_shipped_trunk(network)


def test_a_cell_learns_from_the_query_that_sees_its_box_and_else_from_none():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60]]])
    logits, columns = torch.zeros(1, 3, 2, requires_grad=True), torch.tensor([3, 1])
    queries = torch.tensor([[[0.0, 9, 0, 0, 0], [0, 0, 0, 9, 0]]])  # the ids 1 and 3
    distillation_loss(logits, boxes, queries, boxes[:, :2], columns).backward()
    assert (-logits.grad[0]).sign().tolist() == [[-1, 1], [1, -1], [0, 0]]


@pytest.mark.parametrize(
    ("class_id", "choices", "cause"),
    [
        (500, {"distillation": 1}, "need COCO's class ids, and 'kitten' has none"),
        (0, {"architecture": {"fusion": True}}, "need COCO's class ids"),
    ],
)
def test_a_decoder_that_cannot_know_the_answer_is_refused(tmp_path, class_id, choices, cause):
    data = read_coco(write_coco(tmp_path, 2), Audit())
    kitten, *others = data.categories
    data = replace(data, categories=(kitten.model_copy(update={"id": class_id}), *others))
    with pytest.raises(DataError, match=cause):
        complete(choices, data, "", None, on_gpu=False)
