"""The shipped graphs, the cache, and an install that has no extras."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest
from safetensors.numpy import load_file

from houghnet.export.checkpoints import _run_checkpoint, trace_checkpoint
from houghnet.export.graphs import graphs_of
from houghnet.inference.runtime import cache
from houghnet.inference.runtime.bundle import REFERENCE, checkpoint_files
from houghnet.inference.runtime.cache import open_bundle
from houghnet.inference.runtime.prebuilt import is_prebuilt
from houghnet.inference.runtime.reference import _under, disagreement
from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.extras import MODULES, install_line
from houghnet.models.spec.card import CARD, find_card, shipped_names
from houghnet.models.spec.names import DEFAULT_MODEL
from tests.servers import wait_for
from tests.support import ASTRONAUT, thorough

STALE = "the shipped graphs are stale: run `make graphs`"


@pytest.mark.parametrize("name", shipped_names())
def test_the_shipped_graphs_give_what_todays_code_does(name):
    assert is_prebuilt(find_card(name)), STALE
    bundle = open_bundle(name, "int8")
    examples, reference = _run_checkpoint(graphs_of(load_checkpoint(name)))
    assert bundle.graphs.keys() == examples.keys(), STALE
    stored = load_file(bundle.folder / REFERENCE)
    for graph, (_, outputs) in examples.items():
        assert [port.name for port in onnx.load(bundle.graphs[graph]).graph.output] == outputs
        ours, theirs = (_under(each, f"{graph}/out/") for each in (reference, stored))
        assert disagreement(ours, theirs, "fp32") is None, STALE


@thorough
def test_the_default_models_graphs_are_what_export_writes():
    """Export folds the weights in torch, and assembling in NumPy."""
    bundle = open_bundle(DEFAULT_MODEL, "fp32")
    for name, traced in trace_checkpoint(DEFAULT_MODEL, print).graphs.items():
        ours, shipped = traced.graph, onnx.load(bundle.graphs[name]).graph
        assert list(ours.node) == list(shipped.node), STALE
        for pair in zip(ours.initializer, shipped.initializer, strict=True):
            a, b = map(onnx.numpy_helper.to_array, pair)
            assert np.allclose(a, b, rtol=1e-4, atol=1e-5), f"{pair[0].name}: {STALE}"


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOUGHNET_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


@pytest.fixture
def checkpoint(tmp_path):
    card, folder = find_card(DEFAULT_MODEL), tmp_path / "checkpoint"
    folder.mkdir()
    for file in checkpoint_files(card):
        shutil.copy(file, folder)
    shutil.copy(card, folder / CARD)
    return folder


def test_a_bare_install_detects_and_names_what_other_commands_need(own_cache, checkpoint, tmp_path):
    def bare(*arguments):
        missing = dict.fromkeys(" ".join(MODULES.values()).split())
        code = f"import sys; sys.modules |= {missing}; from houghnet.cli.main import main; main()"
        command = [sys.executable, "-c", code, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)

    result = bare("predict", ASTRONAUT, "--size", 384, "--out", "results")
    assert result.returncode == 0, result.stderr
    assert "person" in (tmp_path / "results" / "results.jsonl").read_text()
    for command in (
        ("train", "--data", ".", "--out", "run"),
        ("import", "ctdet_coco_res101.pth", "--out", "imported"),
        ("export", checkpoint, "--out", "bundle"),
        ("predict", ASTRONAUT, "--model", checkpoint, "--out", "other"),
    ):
        error = bare(*command).stderr.splitlines()[-1]
        assert error.startswith("error:")
        assert install_line("train") in error


def test_a_damaged_cached_bundle_is_built_again_and_old_ones_go(own_cache):
    folders = [own_cache / f"{n:012x}-int8-3" for n in range(12)] + [own_cache / "features"]
    for folder, days in zip(folders, [*range(1, 12), 40, 400], strict=True):
        folder.mkdir()
        os.utime(folder, (when := time.time() - 86400 * days, when))
    bundle = open_bundle(DEFAULT_MODEL, "int8")
    assert [folder.exists() for folder in folders] == 9 * [True] + 3 * [False] + [True]
    os.utime(folders[0], (0, 0))
    for name in ("detect.onnx", "bundle.json"):
        (bundle.folder / name).write_text("damaged")
        assert open_bundle(DEFAULT_MODEL, "int8").manifest == bundle.manifest
    assert not folders[0].exists()


def test_an_export_ends_with_the_process_that_wanted_it(own_cache, checkpoint):
    code = f"from houghnet import Detector; Detector({str(checkpoint)!r}, 'cpu')"
    with psutil.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as parent:
        (child,) = wait_for(
            lambda: [c for c in parent.children() if "houghnet.export" in c.cmdline()]
        )
        wait_for(lambda: child.num_threads() > 1 and child.cpu_times().user > 1)
        parent.terminate()
        assert "Checking" not in parent.stderr.read()  # which ends when the child does
    assert not [path for path in own_cache.iterdir() if path.is_dir()]
