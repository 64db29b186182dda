"""All of the GPU's path but CUDA: ONNX Runtime's CPU provider, and a driver of host memory."""

import ctypes
import threading
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image

from benchmarks.parity import LIMITS, differences
from houghnet.inference import Detector
from houghnet.inference.explain.explanation import Explanation
from houghnet.inference.explain.voters import list_votes
from houghnet.inference.preprocess.geometry import canvases
from houghnet.inference.runtime import gpu, sessions
from houghnet.inference.runtime.batching import Batcher
from houghnet.inference.runtime.cache import open_bundle
from houghnet.inference.runtime.cuda import CaptureGate, DeviceArray, Gpu
from houghnet.inference.runtime.reference import check_reference
from houghnet.inference.runtime.sessions import LARGEST_FETCHED
from houghnet.models.errors import ModelError
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.service.stores.votes import MemoryStore
from tests.servers import wait_for
from tests.support import ASTRONAUT, needs_gpu

PHOTOS = [Image.open(ASTRONAUT).crop((0, 0, 512, 384))]
SMALL = 128


class HostDriver:
    def __init__(self):
        self.blocks, self.downloaded = {}, 0

    def __getattr__(self, name):
        return lambda *_: 0

    def cuMemAlloc_v2(self, address, size):
        block = np.empty(size.value, np.uint8)
        self.blocks[block.ctypes.data] = block
        address._obj.value = block.ctypes.data

    def cuMemcpyAsync(self, target, source, size, _):
        ctypes.memmove(target.value, source.value, size.value)
        self.downloaded += 0 if target.value in self.blocks else size.value

    def cuMemGetInfo_v2(self, free, total):
        free._obj.value = total._obj.value = 1


@pytest.fixture(scope="module")
def driver():
    driver = HostDriver()
    host = Gpu(driver)
    host.memory = "cpu"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "first_gpu", lambda: host)
        patch.setattr(gpu, "CUDA", ("CPUExecutionProvider", {}))
        patch.setattr(gpu, "BATCHES", (1, 3))
        patch.setattr(sessions, "LARGEST_FETCHED", 4096)  # the maps are small too
        yield driver


@pytest.fixture(scope="module")
def half():
    bundle = open_bundle(DEFAULT_MODEL, "fp16")
    return replace(bundle, card=bundle.card.model_copy(update={"sizes": (SMALL,), "size": SMALL}))


@pytest.fixture(scope="module")
def on_host(driver, half):
    runtime = gpu.open_gpu(half, "cuda")
    batcher = Batcher(runtime.sessions["detect"], runtime.workers, runtime.max_batch)
    return Detector.from_runtime(half, runtime, batcher)


def assert_agreement(expected, actual, size=None):
    errors = differences(expected, actual, PHOTOS, size)
    assert errors.keys() == LIMITS.keys()
    assert {name: error for name, error in errors.items() if not error <= LIMITS[name]} == {}


def test_every_task_agrees_with_the_cpu_runtime(on_host, half):
    check_reference(half, on_host.runtime.sessions)
    expected = Detector(half.folder, "cpu")
    expected.card = half.card
    assert_agreement(expected, on_host)
    assert on_host.runtime.sessions["detect"].fixed.keys() == {(1, 96, 128), (3, 96, 128)}


@needs_gpu
def test_every_task_on_cuda_agrees_with_the_cpu():
    assert_agreement(Detector(device="cpu", precision="fp32"), Detector(device="cuda"))


def test_maps_stay_on_the_device_and_outlive_later_batches(on_host, driver):
    detect = on_host.runtime.sessions["detect"]
    images = np.random.default_rng(0).integers(256, size=(2, 96, 128, 3), dtype=np.uint8)
    before = driver.downloaded
    first = detect({"images": images})
    assert driver.downloaded - before < 3 * 16_000
    second = detect({"images": images[::-1]})["stride32"]
    assert isinstance(second, DeviceArray)
    np.testing.assert_allclose(first["stride32"][1:], second[:1], atol=1e-2)
    assert not np.allclose(first["stride32"][1:], second[1:], atol=1e-2)
    blocks = len(driver.blocks)
    del first, second
    for _ in range(3):
        detect({"images": images})
    assert len(driver.blocks) == blocks


def test_a_served_photo_costs_under_a_megabyte_until_its_votes_are_asked_for(driver, monkeypatch):
    monkeypatch.setattr(sessions, "LARGEST_FETCHED", LARGEST_FETCHED)
    monkeypatch.setattr(gpu, "BATCHES", (1,))
    bundle = open_bundle(DEFAULT_MODEL, "fp16")
    runtime = gpu.open_gpu(bundle, "cuda")
    detector = Detector.from_runtime(bundle, runtime, Batcher(runtime.sessions["detect"], 1, 1))
    detector.defers_maps, store = True, MemoryStore(60, 2**26)
    before = driver.downloaded
    result = detector(PHOTOS[0], tasks="masks,keypoints")
    store.put("id", result.explanation.to_bytes(), result.explanation.deferred)
    assert driver.downloaded - before < 1e6
    detector(PHOTOS[0].rotate(180))  # in the memory that the first batch has left
    explanation = Explanation.from_bytes(store.get("id"))
    assert driver.downloaded - before > 2e6
    votes = list_votes(explanation, explanation.index.targets[0])
    total = votes.prior + sum(voter.vote for voter in votes.voters)
    assert total == pytest.approx(votes.logit, abs=1e-3)


def test_a_shape_in_use_is_fixed_and_survives_a_bad_capture(on_host, monkeypatch, caplog):
    """The thinnest shape is also the smallest of TensorRT's profile, with fewest cells to rank."""
    detect, run = on_host.runtime.sessions["detect"], sessions.FixedSession.__call__
    monkeypatch.setattr(
        sessions.FixedSession,
        "__call__",
        lambda self, images: run(self, 0 * images if self.captured else images),
    )
    width, height = canvases([SMALL])[0]
    for _ in range(gpu.USES_BEFORE_FIXING):
        assert (1, height, width) not in detect.fixed
        detect({"images": np.zeros((1, height, width, 3), np.uint8)})
    assert not detect.fixed[1, height, width].captured
    assert "runs without a CUDA graph: the error of" in caplog.text


def test_a_fixed_graph_has_no_shape_arithmetic_and_no_constant_output(half, tmp_path):
    """Either would keep ONNX Runtime from capturing it."""
    options = sessions.onnxruntime.SessionOptions()
    options.graph_optimization_level = sessions.onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fixed.onnx")
    axes = onnx.load(half.graphs["detect"]).graph.input[0].type.tensor_type.shape.dim
    for axis, length in zip(axes, (4, 288, 384), strict=False):
        options.add_free_dimension_override_by_name(axis.dim_param, length)
    sessions.onnxruntime.InferenceSession(half.graphs["detect"], options, ["CPUExecutionProvider"])
    graph = onnx.load(tmp_path / "fixed.onnx").graph
    assert not {"Shape", "Range"} & {node.op_type for node in graph.node}
    assert not {port.name for port in graph.output} & {each.name for each in graph.initializer}


def test_a_capture_waits_for_other_calls_and_holds_up_new_ones():
    gate, events = CaptureGate(), []

    def start(how, name):
        def run():
            with how():
                events.append(name)

        (thread := threading.Thread(target=run)).start()
        return thread

    with gate.shared():
        threads = [start(gate.alone, "capture")]
        wait_for(lambda: gate._capturing)
        threads.append(start(gate.shared, "later"))
        threads[-1].join(0.1)
        events.append("first")
    for thread in threads:
        thread.join()
    assert events == ["first", "capture", "later"]


def test_int8_is_refused_on_a_gpu(detector):
    with pytest.raises(ModelError, match="int8, which is for CPUs"):
        gpu.open_gpu(detector.bundle, "cuda")


def test_a_card_with_no_kernels_is_named(driver, monkeypatch):
    monkeypatch.setattr(gpu.onnxruntime, "preload_dlls", lambda: None)
    gpu.require("cuda")

    def fail(*_):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(gpu.onnxruntime.InferenceSession, "run_with_iobinding", fail)
    with pytest.raises(ModelError, match=r"cannot run on the .* no kernel image"):
        gpu.require("cuda")


def test_the_engine_cache_follows_the_graph_the_libraries_and_the_gpu(half, detector):
    cases = [(half, "A", "1"), (half, "B", "1"), (half, "A", "2"), (detector.bundle, "A", "1")]
    options = [gpu.tensorrt_options(*case) for case in [*cases, cases[0]]]
    folders = [each["trt_engine_cache_path"] for each in options]
    assert (len(set(folders)), folders[-1]) == (4, folders[0])
    assert [each["trt_fp16_enable"] for each in options[2:4]] == [True, False]
