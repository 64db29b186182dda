import json
import re
import shutil

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from safetensors.numpy import load_file, save_file

from houghnet.export.bundling import export
from houghnet.inference import Detector
from houghnet.inference.forward_pass import sigmoid
from houghnet.inference.preprocess.geometry import resize
from houghnet.inference.preprocess.images import read
from houghnet.inference.runtime.bundle import MANIFEST, REFERENCE, Bundle
from houghnet.inference.runtime.cache import open_bundle
from houghnet.inference.runtime.cpu import CpuSession
from houghnet.inference.runtime.reference import check_reference, disagreement, reference_image
from houghnet.models.errors import ModelError
from houghnet.models.spec.card import CARD, shipped_names
from houghnet.models.spec.names import DEFAULT_MODEL
from tests.support import ASTRONAUT, ROOT, box_iou, houghnet, rehash

# Operators that TensorRT 10's ONNX parser takes, none of whose output shapes depends on data.
TENSORRT_OPERATORS = """
Abs Add And ArgMax AveragePool Cast Clip Concat Conv Cos DepthToSpace DequantizeLinear Div Equal Erf
Exp Expand Floor Gather GatherElements GatherND Gemm Greater GreaterOrEqual Identity
LayerNormalization Less LessOrEqual Log MatMul Max MaxPool Min Mod Mul Neg Not Or Pow QuantizeLinear
Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Shape Sigmoid Sign Sin
Pad Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Unsqueeze Where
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


@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_graph_meets_tensorrts_rules(name):
    for path in open_bundle(name, "fp16").graphs.values():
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


class Conv(OpRun):
    """Stores its result in its input's type, as tensor cores do. NumPy's own is too slow."""

    def _run(self, *arrays, strides, pads, dilations, **_):
        tensors = (torch.tensor(x).float() for x in arrays)
        result = F.conv2d(*tensors, stride=strides, padding=pads[:2], dilation=dilations)
        return (result.numpy().astype(arrays[0].dtype),)


class MatMul(OpRun):
    def _run(self, a, b):
        return ((a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype),)


class MaxPool(OpRun):
    def _run(self, x, kernel_shape, strides, pads, **_):
        return (F.max_pool2d(torch.tensor(x), kernel_shape, strides, pads[:2]).numpy(),)


def test_half_precision_changes_little_when_it_is_computed_in_halves():
    """Every runtime of a CPU widens float16, so ONNX's reference evaluator runs the graph."""
    half, full = (open_bundle(DEFAULT_MODEL, precision) for precision in ("fp16", "fp32"))
    images = {"images": resize(read(ASTRONAUT).pixels, 192, 192)[None]}
    model = onnx.load(half.graphs["detect"])
    onnx.checker.check_model(model, full_check=True)
    evaluator = ReferenceEvaluator(model, new_ops=[Conv, MatMul, MaxPool])
    values = evaluator.run(None, images, intermediate=True)
    halved = [n.op_type for n in model.graph.node if values[n.output[0]].dtype == np.float16]
    assert halved.count("Conv") > 50
    assert halved.count("MatMul") >= 12
    assert not {"Softmax", "LayerNormalization", "TopK", "Div"} & set(halved)
    expected = CpuSession(full.graphs["detect"], 1, 1)(images)
    assert disagreement({name: values[name] for name in expected}, expected, "fp32") is None


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("votes", np.zeros_like),
        ("boxes", lambda boxes: boxes + 15),
        ("labels", lambda labels: labels + 1),
        ("labels", lambda labels: labels + (np.arange(100) == 0)),
        ("labels", lambda labels: np.where(labels == 0, 0, 80 - labels)),
        ("presence", np.zeros_like),
        ("priors", lambda priors: priors * np.nan),
    ],
)
def test_the_check_at_start_catches_a_wrong_output(detector, detected, name, fault):
    check_reference(detector.bundle, {"detect": lambda _: detected})
    wrong = detected | {name: fault(detected[name])}
    with pytest.raises(ModelError, match="does not give its checkpoint's results"):
        check_reference(detector.bundle, {"detect": lambda _: wrong})


@pytest.fixture(scope="module")
def detected(detector):
    return detector.runtime.sessions["detect"]({"images": reference_image(detector.bundle)[None]})


@pytest.fixture
def copy(detector, tmp_path):
    return shutil.copytree(detector.bundle.folder, tmp_path / "bundle")


def test_a_graph_that_gives_wrong_results_never_serves(copy):
    reference = load_file(copy / REFERENCE)
    reference["detect/out/boxes"] = reference["detect/out/boxes"] + 15
    save_file(reference, copy / REFERENCE)
    with pytest.raises(ModelError, match="missing or damaged"):
        Detector(copy, "cpu")
    rehash(copy)
    with pytest.raises(ModelError, match="does not give its checkpoint's results"):
        Detector(copy, "cpu")


def test_an_edited_card_is_refused_and_an_older_bundle_must_fit_its_card(copy):
    card, manifest = (json.loads((copy / name).read_text()) for name in (CARD, MANIFEST))
    (copy / CARD).write_text(json.dumps(card | {"categories": card["categories"][::-1]}))
    with pytest.raises(ModelError, match="not the card that the bundle was exported with"):
        Bundle.read(copy)
    del manifest["files"][CARD]
    (copy / MANIFEST).write_text(json.dumps(manifest))
    (copy / CARD).write_text(json.dumps(card))
    assert len(Bundle.read(copy).card.categories) == 80
    (copy / CARD).write_text(json.dumps(card | {"categories": card["categories"][:3]}))
    with pytest.raises(ModelError, match="lists 3 classes, but the graphs have 80"):
        Bundle.read(copy)


def test_detect_describes_itself_and_gives_scores(detector, detected):
    about = {p.key: p.value for p in onnx.load(detector.bundle.graphs["detect"]).metadata_props}
    assert json.loads(about["classes"]) == [each.name for each in detector.card.categories]
    assert json.loads(about["sizes"]) == list(detector.card.sizes)
    expected = sigmoid(detected["priors"] + detected["votes"])
    np.testing.assert_allclose(detected["scores"], expected, atol=1e-5)


def test_the_docs_example_runs_a_graph_of_a_fixed_shape(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "deployment.md").read_text()
    command = re.search(r"^houghnet (export .*--shape.*)$", page, re.MULTILINE)[1]
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len([line for line in code.splitlines() if line]) <= 10
    monkeypatch.chdir(tmp_path)
    shutil.copy(ASTRONAUT, "photo.jpg")
    assert houghnet(*command.split()).returncode == 0
    exec(code, names := {})
    session = names["session"]
    assert [port.shape for port in session.get_inputs()] == [[1, 480, 640, 3]]
    assert [port.shape for port in session.get_outputs()] == [[1, 100, 4], [1, 100], [1, 100]]
    label, _, *box = capsys.readouterr().out.splitlines()[0].split()
    assert label == "person"
    assert box_iou(np.array(box, float), [20, 15, 365, 512]) > 0.8


def test_export_never_writes_over_other_files(tmp_path):
    (tmp_path / "card.json").write_text("mine")
    with pytest.raises(ModelError, match="something other than a bundle"):
        export("coco-votes", tmp_path, "fp32")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
