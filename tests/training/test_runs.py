import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
from rich.progress import Progress
from safetensors.torch import load_file

from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.errors import DataError
from houghnet.models.spec.card import find_card, shipped_names
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.training.background import BACKGROUND
from houghnet.training.recipe import read_choices
from houghnet.training.trainer import Trainer
from tests.servers import Server, free_port, wait_for
from tests.support import ROOT, houghnet, slow, thorough
from tests.training.sets import JOINTS, write_coco

TRAINER = Path(__file__).with_name("trainer.py")
TINY = 'name = "tiny"\nsize = 96\nfreeze_coarse = true\n[boxes]\nepochs = 4\n'
EXACT = os.environ | {"ACCELERATE_MIXED_PRECISION": "no", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"), 11)


def start(data, out, launcher=(), **options):
    (recipe := out.with_suffix(".toml")).write_text(TINY)
    return subprocess.Popen(
        [sys.executable, *launcher, TRAINER, "--data", data, "--out", out, "--recipe", recipe],
        env=EXACT,
        **options,
    )


def weights(run):
    return load_file(run / "last" / "dense.safetensors")


@pytest.fixture(scope="module")
def uninterrupted(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "plain"
    assert start(data, run).wait() == 0
    return run


@slow
def test_a_run_that_is_killed_and_then_runs_out_of_disk_ends_the_same(
    data, uninterrupted, tmp_path
):
    run = tmp_path / "run"
    process, state = start(data, run), run / "state" / "boxes.pt"
    wait_for(state.exists, 300)
    process.kill()
    process.wait()
    assert not (run / "card.json").exists()

    saved = state.read_bytes()
    cap = (len(saved) // 2,) * 2
    full = start(data, run, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, cap))
    assert (full.wait(), state.read_bytes() == saved) == (1, True)

    assert start(data, run).wait() == 0
    torch.testing.assert_close(weights(run), weights(uninterrupted), rtol=0, atol=0)


def test_frozen_coarse_layers_keep_the_initial_weights(uninterrupted):
    initial = load_file(find_card(DEFAULT_MODEL).with_name("dense.safetensors"))
    changed = {
        key for key, value in weights(uninterrupted).items() if not value.equal(initial[key])
    }
    assert "box_branch.neck.top16.0.0.weight" in changed
    assert not [key for key in changed if "top32" in key or "edges" in key]


@slow
def test_two_processes_match_one(data, uninterrupted, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    assert start(data, tmp_path / "run", torchrun).wait() == 0
    name = "box_branch.towers.1.0.0.weight"
    one, two = (weights(run)[name].float() for run in (uninterrupted, tmp_path / "run"))
    learnt = one - load_checkpoint(DEFAULT_MODEL).dense.get_parameter(name)
    assert (one - two).norm() < 0.05 * learnt.norm()


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("seed = 1\n" + TINY, "a run of another recipe"),
        (TINY + "epoch = 3", "boxes.epoch: unknown name"),
        ('[architecture]\nmasks = "region"', "the data has none"),
    ],
)
def test_a_bad_or_changed_recipe_touches_nothing(data, uninterrupted, tmp_path, recipe, cause):
    (tmp_path / "recipe.toml").write_text(recipe)
    before = (uninterrupted / "recipe.toml").read_bytes()
    with pytest.raises(DataError, match=cause):
        Trainer(data, uninterrupted, str(tmp_path / "recipe.toml"), None, Progress(disable=True))
    assert (uninterrupted / "recipe.toml").read_bytes() == before


@slow
def test_own_classes_masks_and_skeleton_from_training_to_serving(tmp_path):
    data, run = write_coco(tmp_path, 21, parts=True), tmp_path / "mine"
    recipe = "size = 192\nfreeze_coarse = true\n" + "".join(
        f"[{stage}]\nepochs = 10\nlearning_rate = 1e-3\n"
        for stage in ("boxes", "masks", "keypoints")
    )
    (tmp_path / "recipe.toml").write_text(recipe)
    trained = houghnet("train", "--data", data, "--out", run, "--recipe", tmp_path / "recipe.toml")
    assert trained.returncode == 0, trained.stderr
    assert "Holding out 4 of the images" in trained.stderr
    assert "also chose the model's checkpoint" in (run / "report" / "metrics.json").read_text()

    fresh = write_coco(tmp_path, 9, "fresh", seed=1, parts=True)
    figures = json.loads(houghnet("eval", "--model", run, "--data", fresh, "--json").stdout)
    assert {task: own["ap50"] > 0.7 for task, own in figures.items()} == dict.fromkeys(
        ["boxes", "masks", "keypoints"], True
    )
    assert "training set" in houghnet("eval", "--model", run, "--data", data).stderr

    with Server("--model", run) as server:
        found = server.detect(tmp_path / "fresh" / "0.png", tasks="keypoints").json()["detections"]
    assert sorted((row["class_id"], row["label"]) for row in found) == [
        (7, "kitten"),
        (90, "pilot"),
    ]
    assert [joint["name"] for row in found for joint in row.get("keypoints", [])] == JOINTS


@slow
def test_a_short_form_of_make_shipped_runs_from_start_to_end(tmp_path):
    data = write_coco(tmp_path, 5, parts=True)
    for name in ("coco", "coco-hybrid", "coco-votes", "coco-uoi"):
        choices = read_choices(name) | {"size": 96, "held_out": [0], "temporal_pairs": 2}
        choices.pop("mask_labeller", None)
        for table in choices.values():
            if isinstance(table, dict) and table.get("epochs"):
                table |= {"epochs": 1, "batch_size": 2}
        (tmp_path / f"{name}.toml").write_text(tomli_w.dumps(choices))
    settings = {"DATA": data, "RECIPE": f"{tmp_path}/$1.toml", "RUNS": tmp_path / "runs"}
    settings |= {"SHIPPED": tmp_path / "shipped", "TRAIN": f"{sys.executable} {TRAINER}"}
    command = ["make", "weights", *(f"{key}={value}" for key, value in settings.items())]
    subprocess.run(command, cwd=ROOT, check=True)

    cards = {path.stem: path for path in (tmp_path / "shipped").glob("*/*.json")}
    for name, path in cards.items():  # a folder's cards share its weights
        shutil.copy(path, path.with_name("card.json"))
        assert load_checkpoint(path.parent).card.name == name
    assert sorted(cards) == shipped_names()
    assert cards[DEFAULT_MODEL].with_name(BACKGROUND).exists()


@thorough
def test_full_training_with_the_papers_heads_learns_and_exports(tmp_path):
    data, run = write_coco(tmp_path, 11, parts=True), tmp_path / "run"
    (tmp_path / "recipe.toml").write_text(
        'size = 192\nobjective = "paper"\nboxes.epochs = 40\n'
        "masks = { epochs = 40, learning_rate = 3e-3 }\n"
        "keypoints = { epochs = 40, learning_rate = 2e-3 }\n"
        'architecture = { tuned_trunk = true, masks = "prototype", keypoints = "bottom-up" }'
    )
    trained = houghnet("train", "--data", data, "--out", run, "--recipe", tmp_path / "recipe.toml")
    assert trained.returncode == 0, trained.stderr
    figures = json.loads(houghnet("eval", "--model", run, "--data", data, "--json").stdout)
    assert [figures[task]["ap50"] > 0.5 for task in ("boxes", "masks", "keypoints")] == [True] * 3
    ours, theirs = (
        load_checkpoint(m).trunk.borrowed.input_projection.weight for m in (run, DEFAULT_MODEL)
    )
    assert not torch.equal(ours, theirs)
