"""The optimisers, the clock, and every task's step on a device that is not the CPU."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from houghnet.models.backbones import detr
from houghnet.models.backbones.trunk import DetrTrunk
from houghnet.models.errors import DataError
from houghnet.models.families.registry import build
from houghnet.models.heads.pyramid import PyramidHead
from houghnet.models.spec.architectures import DetrArchitecture
from houghnet.models.spec.card import Card
from houghnet.training.augment import mosaics
from houghnet.training.augment.bank import ImageBank
from houghnet.training.background import Background
from houghnet.training.data.audit import Audit
from houghnet.training.data.formats.coco import read_coco
from houghnet.training.defaults import complete
from houghnet.training.engine import loop
from houghnet.training.engine.optimizers import TRUNK_RATE, make_optimizers
from houghnet.training.recipe import Schedule
from houghnet.training.tasks.detection import DetectionTask
from houghnet.training.tasks.task import Task
from houghnet.training.tasks.temporal import TemporalTask
from houghnet.training.tasks.uoi import UoiTask
from houghnet.training.trainer import make_accelerator
from tests.training.sets import write_coco


@pytest.mark.parametrize("optimiser", ["muon", "adam"])
def test_a_tuned_trunk_learns_slowly_and_without_decay(optimiser):
    weights = {name: torch.ones(32, 32) for name in ("trunk.borrowed.weight", "dense.weight")}
    schedule = Schedule(optimiser=optimiser, learning_rate=1, weight_decay=0.5)
    optimizers = make_optimizers(weights, {}, schedule, torch.float32)
    groups = {id(g["params"][0]): g for each in optimizers for g in each.param_groups}
    settings = [(groups[id(w)]["peak"], groups[id(w)]["weight_decay"]) for w in weights.values()]
    assert settings == [(TRUNK_RATE, 0), (1, 0.5)]


class Line(Task):
    """Each step takes a second on its own clock."""

    steps_per_epoch, now, slope = 10, 0, 1.0

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def batches(self, first_step):
        return iter(tuple, None)

    def forward(self):
        self.now += 1
        return {"distance": (self.slope * self.weight - 1).square().sum()}


def test_a_time_budget_is_used_whole_and_ends_the_schedule(tmp_path, monkeypatch):
    task, reports = Line(), []
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: task.now))
    schedule = Schedule(epochs=1, learning_rate=0.05)
    run = loop.Loop(task, schedule, make_accelerator(), tmp_path / "state", seconds=140)
    run.run(lambda: None, lambda number, _: reports.append(number))
    assert (run.step, reports) == (140, list(range(1, 21)))
    assert run.optimizers[0].param_groups[0]["lr"] < 0.001
    assert task.weight.item() == pytest.approx(1, abs=0.02)


def test_a_slow_first_step_after_a_resume_does_not_end_the_budget(tmp_path, monkeypatch):
    task = Line()
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: task.now))

    def batches(_):
        task.now += 80  # decoding the images
        yield from iter(tuple, None)

    task.batches = batches
    run = loop.Loop(task, Schedule(epochs=1), make_accelerator(), tmp_path / "state", seconds=140)
    run.step = loop.CLOCK_EVERY_STEPS - 1
    run.run(lambda: None, lambda *_: None)
    assert task.now == 140


def test_a_run_that_diverges_says_so_and_saves_nothing(tmp_path):
    task = Line()
    task.slope = float("nan")
    run = loop.Loop(task, Schedule(epochs=1), make_accelerator(), tmp_path / "state")
    with pytest.raises(DataError, match="diverged"):
        run.run(lambda: None, lambda *_: None)
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("kind", "choices"),
    [
        (DetectionTask, {"architecture": {"adapter_rank": 2}, "distillation": 1}),
        (DetectionTask, {"distillation": 1}),
        (DetectionTask, {"near_misses": 1}),
        (UoiTask, {"architecture": {"uoi": {}}}),
        (TemporalTask, {"architecture": {"temporal": True}}),
    ],
)
def test_a_step_neither_mixes_devices_nor_reads_a_value_back(kind, choices, tmp_path, monkeypatch):
    """Meta tensors refuse to meet the CPU's, as a GPU's do, and have no values to wait for."""
    meta, data = torch.device("meta"), read_coco(write_coco(tmp_path, 3, parts=True), Audit())
    recipe = complete({"size": 64} | choices, data, "", None, on_gpu=True)
    card = Card(
        name="",
        architecture=recipe.architecture,
        categories=data.categories,
        skeleton=data.skeleton,
    )
    monkeypatch.setattr(detr.Detr, "pretrained", detr.Detr)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    monkeypatch.setattr(mosaics.torch, "Generator", lambda _, real=torch.Generator: real())
    with meta:
        network = build(card)
    network.to(meta).trunk.queries = bool(recipe.distillation)
    bank = ImageBank(data.samples, card, {}, meta)
    shards = SimpleNamespace(images=3, count=1, bank=lambda _: bank)
    accelerator = SimpleNamespace(num_processes=1, process_index=0, device=meta)
    task = kind(network, shards, recipe, Schedule(batch_size=2), accelerator).requires_grad_(True)
    task = task.unfreeze(trunk=True).to(meta) if kind is DetectionTask else task
    losses = task(*next(task.batches(0)))
    assert {loss.device for loss in losses.values()} == {meta}
    sum(losses.values()).backward()


def test_background_cells_count_against_a_class_unless_it_starts_from_theirs(tmp_path):
    head = PyramidHead(DetrTrunk.channels, DetrArchitecture(width=8), 2).eval()
    maps = head(
        *(torch.zeros(1, c, n, n) for c, n in zip(DetrTrunk.channels, (4, 2, 1), strict=True))
    )
    stored = {"features": torch.ones(3, sum(DetrTrunk.channels)), "step": torch.ones(1)}
    save_file(stored | {"in": torch.tensor([[True, False]] * 3)}, tmp_path / "cells")
    background = Background.read(tmp_path / "cells", [0, None], torch.device("cpu"))
    background.loss(head, maps, mosaics.Draws(0, 1, slice(None), torch.device("cpu"))).backward()
    assert head.prior.grad.sign().tolist() == [0, 1]
