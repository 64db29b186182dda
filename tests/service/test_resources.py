"""Threads, warm-up and memory."""

import copy
import io
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from loky.backend import context
from onnxruntime.datasets import get_example
from PIL import Image

from houghnet.inference.replies import Detection
from houghnet.inference.runtime import cpu
from houghnet.models.spec.card import Card, find_card
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.service import registry
from houghnet.service.settings import Settings
from houghnet.service.state import Service
from houghnet.training.data.audit import Audit
from houghnet.training.data.formats.coco import read_coco
from houghnet.training.evaluation.metrics import score
from tests.servers import Server
from tests.support import ASTRONAUT, CAT, COFFEE, encoded, houghnet, slow

needs_two_cores = pytest.mark.skipif(cpu.cpu_count() < 2, reason="needs two cores to limit")


def engine_threads():
    graphs = {"detect": Path(get_example("sigmoid.onnx"))}
    bundle = SimpleNamespace(graphs=graphs, card=Card.read(find_card(DEFAULT_MODEL)))
    return cpu.open_cpu(bundle).sessions["detect"]._model.get_property("INFERENCE_NUM_THREADS")


@needs_two_cores
def test_threads_follow_a_containers_cpu_quota(monkeypatch):
    assert engine_threads() > 1
    exists, quota = os.path.exists, "/sys/fs/cgroup/cpu.max"
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(context, "open", lambda _: io.StringIO("100000 100000"), raising=False)
    assert engine_threads() == 1


@needs_two_cores
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_follow_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert engine_threads() == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_a_usual_photos_shape_has_run_before_the_server_is_ready(detector, monkeypatch):
    service, infer, passes = Service(Settings(device="cpu")), cpu.CpuSession.__call__, []

    def watched(session, inputs):
        passes.append((service.models.ready, np.shape(inputs.get("images"))))
        return infer(session, inputs)

    monkeypatch.setattr(registry, "Detector", lambda *_: copy.copy(detector))
    monkeypatch.setattr(cpu.CpuSession, "__call__", watched)
    service.models.load()
    service.models.get()(np.zeros((480, 640, 3), np.uint8))
    ready, shape = passes[-1]
    assert ready
    assert (False, shape) in passes


@slow
def test_memory_is_flat_over_photos_of_ever_new_sizes(detector):
    """Keeping each photo would cost 170 MB, and each reply's maps 90."""
    photo, sizes = Image.open(COFFEE), np.random.default_rng(0).integers(500, 1300, (130, 2))
    with Server("--device", "cpu", votes_mb=4) as server:
        process, used = psutil.Process(server.process.pid), []
        for size in sizes.tolist():
            server.detect(encoded(photo.resize(size, 0), "JPEG"), size=384).raise_for_status()
            used.append(process.memory_info().rss)
    assert np.median(used[-10:]) - max(used[:55]) < 40e6


def test_ap_over_http_is_what_eval_gives(server, tmp_path):
    """The boxes are a little off, so that AP shows any shift."""

    def detections(photo, **options):
        return server.detect(photo, size=384, **options).json()["detections"]

    objects = [(ASTRONAUT, 1, "person"), (CAT, 17, "cat"), (COFFEE, 47, "cup")]
    file = {"images": [], "annotations": [], "categories": []}
    for number, (photo, category, name) in enumerate(objects):
        x1, y1, x2, y2 = detections(photo, classes=name)[0]["box"]
        box = [x1, y1, (x2 - x1) * (0.95 - 0.15 * number), y2 - y1]
        file["images"].append({"id": number, "file_name": str(photo)})
        file["annotations"].append({"image_id": number, "category_id": category, "bbox": box})
        file["categories"].append({"id": category, "name": name})
    (path := tmp_path / "val.json").write_text(json.dumps(file))
    data = read_coco(path, Audit())
    replies = {s.id: detections(s.path, threshold=0) for s in data.samples}
    found = {number: [Detection(**row) for row in rows] for number, rows in replies.items()}
    run = houghnet("eval", "--data", path, "--json", "--device", "cpu", "--size", 384)
    evaluated = json.loads(run.stdout)
    assert 0 < evaluated["boxes"]["ap"] == score(data, found, "boxes").overall["ap"] < 1
