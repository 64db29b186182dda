import json
import shutil

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from houghnet.export.bundling import export
from houghnet.inference import Detector
from houghnet.inference.preprocess.geometry import Resize
from houghnet.inference.preprocess.images import read
from houghnet.inference.runtime import bundle, gpu
from houghnet.inference.runtime.bundle import MANIFEST, REFERENCE, open_bundle
from houghnet.inference.runtime.reference import check_reference
from houghnet.inference.threads import threaded_map
from houghnet.models.errors import ModelError
from houghnet.models.files import file_digest
from houghnet.models.spec.card import shipped_names
from tests.support import ASTRONAUT, CAT, COFFEE, box_iou, needs_gpu

# Operators that TensorRT 10's ONNX parser takes, none of whose output shapes depends on data.
TENSORRT_OPERATORS = """
Abs Add And ArgMax AveragePool Cast Clip Concat Conv Cos DepthToSpace DequantizeLinear Div Equal Erf
Exp Expand Floor Gather GatherElements GatherND Gemm Greater GreaterOrEqual Identity
LayerNormalization Less LessOrEqual Log MatMul Max MaxPool Min Mod Mul Neg Not Or Pow QuantizeLinear
Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Shape Sigmoid Sign Sin
Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Unsqueeze Where
"""
SHAPE_INPUTS = {
    "Reshape": 1,
    "Expand": 1,
    "Range": 0,
    "Slice": 1,
    "Tile": 1,
    "Resize": 2,
    "TopK": 1,
}


@pytest.fixture(scope="module")
def bundles():
    """An export keeps one core busy, so two run at once. Later tests find these in the cache."""
    wanted = [("coco-hybrid", "fp16"), *((name, "int8") for name in shipped_names())]
    return list(threaded_map(lambda each: open_bundle(*each), wanted, 2))


@pytest.fixture(scope="module")
def half(bundles):
    return bundles[0]


def test_every_shipped_graph_meets_tensorrts_rules(bundles):
    graphs = [graph for each in bundles for graph in each.graphs.values()]
    assert len(graphs) == 15
    for path in graphs:
        model = onnx.load(path)
        graph = model.graph
        assert [(opset.domain, 9 <= opset.version <= 24) for opset in model.opset_import] == [
            ("", True)
        ]
        assert {node.op_type for node in graph.node} <= set(TENSORRT_OPERATORS.split())
        constants = {tensor.name: tensor for tensor in graph.initializer}
        from_data = {port.name for port in graph.input}
        for node in graph.node:
            shapes = node.input[SHAPE_INPUTS.get(node.op_type, len(node.input)) :]
            assert not from_data & set(shapes), f"{node.name} has a data-dependent shape"
            if node.op_type != "Shape" and from_data & set(node.input):
                from_data |= set(node.output)
            if "images" in node.input:
                assert node.op_type in ("Cast", "Shape")
            if node.op_type == "TopK":
                assert onnx.numpy_helper.to_array(constants[node.input[1]]) < 3840
                assert all(a.i == 1 for a in node.attribute if a.name == "sorted")


def test_half_precision_is_in_the_trunk_only_and_changes_little(half, detector):
    weights = {t.name: t.data_type for t in onnx.load(half.graphs["detect"]).graph.initializer}
    halved = [name for name, kind in weights.items() if kind == onnx.TensorProto.FLOAT16]
    assert len(halved) > 100
    assert not any("dense" in name or "norm" in name for name in halved)
    ours, usual = Detector(half.folder, "cpu")(CAT).detections[0], detector(CAT).detections[0]
    assert ours.label == usual.label
    assert box_iou(ours.box, usual.box) > 0.9


def test_the_gpu_session_on_onnx_runtimes_cpu_provider(half):
    """All of the GPU path but the provider: bound buffers, filled batches, the reference check."""
    providers = [("CPUExecutionProvider", {})]
    sessions = {
        name: gpu.BoundSession(path, providers, "cpu") for name, path in half.graphs.items()
    }
    check_reference(half, sessions)
    images = np.stack(
        [Resize.plan(3, 2, 256).apply(read(p).pixels) for p in (CAT, COFFEE, ASTRONAUT)]
    )
    together = sessions["detect"]({"images": images})["hidden"]
    alone = [sessions["detect"]({"images": image[None]})["hidden"][0] for image in images]
    np.testing.assert_allclose(together, alone, atol=1e-2)


@needs_gpu
def test_cuda_agrees_with_the_cpu(detector):
    on_gpu, on_cpu = (each(ASTRONAUT).detections[0] for each in (Detector(device="cuda"), detector))
    assert box_iou(on_gpu.box, on_cpu.box) > 0.9


def test_the_engine_cache_follows_the_graph_the_libraries_and_the_gpu(half, detector):
    cases = [(half, "A", "1"), (half, "B", "1"), (half, "A", "2"), (detector.bundle, "A", "1")]
    folders = [gpu.tensorrt_options(*case)["trt_engine_cache_path"] for case in [*cases, cases[0]]]
    assert (len(set(folders)), folders[-1]) == (4, folders[0])


def test_a_graph_that_gives_wrong_results_never_serves(detector, tmp_path):
    folder = shutil.copytree(detector.bundle.folder, tmp_path / "bundle")
    reference = load_file(folder / REFERENCE)
    reference["detect/out/boxes"] = reference["detect/out/boxes"] + 150
    save_file(reference, folder / REFERENCE)
    with pytest.raises(ModelError, match="missing or damaged"):
        Detector(folder, "cpu")
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["files"][REFERENCE] = file_digest(folder / REFERENCE)
    (folder / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(ModelError, match="does not give its checkpoint's results"):
        Detector(folder, "cpu")


def test_export_never_writes_over_other_files(tmp_path):
    (tmp_path / "card.json").write_text("mine")
    with pytest.raises(ModelError, match="something other than a bundle"):
        export("coco-votes", tmp_path, "fp32")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_without_torch_the_error_names_the_command(monkeypatch, tmp_path):
    monkeypatch.setenv("HOUGHNET_CACHE", str(tmp_path))
    monkeypatch.setattr(bundle, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match="houghnet export coco-votes --out"):
        Detector("coco-votes", "cpu")
