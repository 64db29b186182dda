import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from houghnet.models.checkpoint import load_checkpoint, save_checkpoint
from houghnet.models.errors import ModelError
from houghnet.models.spec.card import CARD, SHIPPED, find_card, shipped_names


@pytest.fixture
def checkpoint(tmp_path):
    card = find_card("coco-hybrid")
    folder = shutil.copytree(card.parent, tmp_path / "model")
    shutil.copy(card, folder / CARD)
    return folder


def test_saving_and_loading_changes_nothing_and_stores_nothing_borrowed(tmp_path):
    network = load_checkpoint("coco-hybrid")
    save_checkpoint(network, tmp_path)
    again = load_checkpoint(tmp_path)
    assert again.card == network.card
    torch.testing.assert_close(again.state_dict(), network.state_dict(), rtol=0, atol=0)
    assert all(key.startswith("reduce") for key in load_file(tmp_path / "trunk.safetensors"))


def test_a_missing_tensor_is_named(checkpoint):
    weights = load_file(checkpoint / "dense.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if k != "prior"}, checkpoint / "other")
    (checkpoint / "other").replace(checkpoint / "dense.safetensors")
    with pytest.raises(ModelError, match=r'(?s)dense\.safetensors.*"prior"'):
        load_checkpoint(checkpoint)


def test_a_later_format_is_refused(checkpoint):
    card = json.loads((checkpoint / CARD).read_text())
    (checkpoint / CARD).write_text(json.dumps(card | {"format": 2}))
    with pytest.raises(ModelError, match="not a model card of this release: format"):
        load_checkpoint(checkpoint)


def test_the_shipped_files_stay_small():
    assert shipped_names() == ["coco-hybrid", "coco-uoi", "coco-votes"]
    assert sum(file.stat().st_size for file in SHIPPED.rglob("*")) < 60e6
