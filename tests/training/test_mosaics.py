from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from houghnet.models.ops.boxes import centres
from houghnet.models.spec.card import Card, Category
from houghnet.training.augment.bank import ImageBank
from houghnet.training.augment.model_masks import label_masks
from houghnet.training.augment.mosaics import Draws, compose, draw_layout, mask_targets
from houghnet.training.data.audit import skeleton_of
from houghnet.training.data.dataset import Instance, Sample
from houghnet.training.tasks import mosaic as tasks

CPU = torch.device("cpu")
CARD = Card(
    name="",
    architecture={},
    categories=[Category(id=7, name="triangle")],
    skeleton=skeleton_of(7, ["left", "right"]),
    sizes=(320,),
    size=320,
)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """A white triangle on black, in files that are smaller and larger than the card's size."""
    folder, samples = tmp_path_factory.mktemp("triangles"), []
    for number, zoom in enumerate((1, 2)):
        y, x = np.mgrid[: 210 * zoom, : 300 * zoom] / zoom
        white = (x >= 110) & (y >= 60) & ((x - 110) / 80 + (y - 60) / 90 < 1)
        Image.fromarray(white).convert("RGB").save(path := folder / f"{number}.png")
        box, polygon = np.array([110, 60, 190, 150]), np.array([[110, 60, 190, 60, 110, 150]])
        joints = np.array([[120 * zoom, 70 * zoom, 2], [170 * zoom, 70 * zoom, 2]], np.float32)
        instance = Instance(7, tuple(box * zoom), 0, False, (polygon * zoom).tolist(), joints)
        samples.append(Sample(number, path, 300 * zoom, 210 * zoom, [instance]))
    return samples


@pytest.fixture(scope="module")
def bank(samples):
    return ImageBank(samples, CARD, {}, CPU)


def draw(bank, seed, paste, share=slice(None)):
    layout = draw_layout(bank, Draws(seed, 2, share, CPU), 320, 0.7, paste, (0.6, 1.2))
    return compose(bank, layout._replace(colours=torch.eye(3, 4).expand_as(layout.colours)))


@given(st.integers(0, 10**6), st.sampled_from([0, 1]))
def test_pixels_boxes_masks_and_joints_move_together(bank, seed, paste):
    mosaic = draw(bank, seed, paste)
    boxes, rows = mosaic.objects.boxes, torch.arange(5).expand(2, -1)
    masks = mask_targets(bank, mosaic, rows, boxes, 24)
    steps = (torch.arange(24) + 0.5) / 24
    for image, row in (~mosaic.objects.crowd).nonzero().tolist():
        white, (x1, y1, x2, y2) = mosaic.images[image, ..., 0] > 200, boxes[image, row]
        seen = white[(y1 + steps * (y2 - y1)).long()][:, (x1 + steps * (x2 - x1)).long()]
        mask = masks[image, row] > 0.5
        assert (mask & ~seen).float().mean() < 0.08
        assert paste or (seen & ~mask).float().mean() < 0.08
        joints = mosaic.joints[image, row]
        assert all(white[int(y), int(x)] for x, y, labelled in joints.tolist() if labelled)
        assert joints[0, 0] < joints[1, 0]  # a mirror swaps the two, so "left" stays on the left


def test_pasting_adds_objects(bank):
    counts = [
        sum(
            (draw(bank, seed, paste).on_top & ~draw(bank, seed, paste).objects.crowd).sum()
            for seed in range(10)
        )
        for paste in (0, 1)
    ]
    assert counts[0] == 0 < counts[1]


def test_two_processes_draw_the_halves_of_one_batch(bank):
    whole, halves = draw(bank, 3, 1), [draw(bank, 3, 1, slice(rank, None, 2)) for rank in (0, 1)]
    torch.testing.assert_close(torch.cat([half.images for half in halves]), whole.images)
    assert not torch.equal(*centres(whole.objects.boxes))


@pytest.mark.thorough
def test_sam_gives_an_object_with_only_a_box_its_mask(samples):
    bare = [replace(s, instances=[replace(s.instances[0], segmentation=None)]) for s in samples]
    masks = dict(label_masks(bare, "facebook/sam2.1-hiera-tiny", CPU))
    labelled, true = ImageBank(bare, CARD, masks, CPU), ImageBank(samples, CARD, {}, CPU)
    assert torch.equal(labelled.mask_rows, true.mask_rows)
    assert ((labelled.masks > 127) == (true.masks > 127))[1:].float().mean() > 0.95


def test_a_set_that_is_too_large_for_one_bank_is_shared_out_whole(samples, monkeypatch):
    monkeypatch.setitem(tasks.BANK_BYTES, "cpu", 4 * 10**6)
    shards = tasks.Shards(samples * 20, CARD, {}, CPU)
    assert [len(shards.bank(number).sizes) for number in range(shards.count)] == [16, 16, 8]
