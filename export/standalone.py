"""One boxes-only graph of a fixed shape, for any program that can run ONNX."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnxscript.optimizer import optimize_ir

from houghnet.export.editing import tidied
from houghnet.inference.preprocess.geometry import MIN_PADDED, MULTIPLE
from houghnet.inference.runtime.cache import open_bundle
from houghnet.models.errors import InputError, ModelError
from houghnet.models.files import write_atomically
from houghnet.models.spec.names import Precision

OUTPUTS = ("boxes", "scores", "labels")


def export_standalone(
    model: str | Path, out: Path, precision: Precision, width: int, height: int
) -> None:
    """It is cut from the model's verified bundle."""
    if out.suffix != ".onnx":
        raise InputError(f"with a shape, the output is a file whose name ends in .onnx, not {out}")
    bundle = open_bundle(model, precision)
    card, multiple = bundle.card, bundle.card.padding or MULTIPLE
    if width % multiple or height % multiple or min(width, height) < MIN_PADDED:
        raise InputError(
            f"the sides must be multiples of {multiple} from {MIN_PADDED}, not {width}x{height}"
        )
    fixed = ir.load(bundle.graphs[bundle.main])
    graph = fixed.graph
    outputs = {value.name: value for value in graph.outputs}
    if not outputs.keys() >= set(OUTPUTS):
        raise ModelError(f"{model} gives no scores: export a detector's checkpoint")
    graph.outputs[:] = [outputs[name] for name in OUTPUTS]
    for node in graph:
        for value in node.outputs:
            value.shape = None  # it is inferred again, from the fixed input
    graph.inputs[0].shape = ir.Shape([1, height, width, 3])
    # Folding would turn int8 weights back into float32.
    optimize_ir(fixed, should_fold=lambda node: {"DequantizeLinear": False}.get(node.op_type))
    del fixed.metadata_props["sizes"]
    fixed.metadata_props["threshold"] = str(card.threshold)
    fixed.metadata_props["preprocessing"] = (
        f"Resize the photo to {width}x{height}. `images` is RGB uint8 [1, {height}, {width}, 3],"
        " not normalised."
    )
    proto = tidied(fixed)
    onnx.checker.check_model(proto)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, proto.SerializeToString())
