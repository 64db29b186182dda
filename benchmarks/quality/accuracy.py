"""Box AP, and what the votes have to do with it."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from loky import cpu_count

from benchmarks.common import load
from benchmarks.quality.intervals import gain, resampled_ap
from houghnet.inference import Detector
from houghnet.inference.forward_pass import ForwardPass, sigmoid
from houghnet.inference.options import Options
from houghnet.inference.preprocess.geometry import iou
from houghnet.inference.replies import Detection
from houghnet.inference.runtime.batching import Batcher
from houghnet.inference.runtime.cpu import CpuSession
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.models.spec.names import DEFAULT_MODEL, Precision
from houghnet.training.data.dataset import Sample

CONFIDENT = 0.5


def accuracy(data: Path, model: str = DEFAULT_MODEL, precision: Precision = "int8") -> None:
    """The model on a COCO file, beside itself with its votes zeroed and its trunk's decoder."""
    dataset, detector = load(data), Detector(model, "cpu", precision)
    fused = "fusion" in detector.card.architecture.parts
    silenced = _silenced(detector) if fused else None
    options, sums = Options(threshold=0), {True: [], False: []}

    def variants(sample: Sample) -> dict[str, list[Detection]]:
        frame = detector.forward(detector.read(sample.path, options, Trace()), options, Trace())
        found = {}
        result = detector.postprocess(frame, [], options, Trace())
        assert result.explanation
        targets = result.explanation.index.targets
        for target, right, own in zip(
            targets, _right(sample, result.detections), result.detections, strict=True
        ):
            if own.score >= CONFIDENT:
                sums[right].append(target.logit - target.prior)
        found[model] = result.detections
        if silenced:
            priors = sigmoid(np.array([target.prior for target in targets])).tolist()
            zeroed = zip(result.detections, priors, strict=True)
            found["ranked by priors"] = [
                own.model_copy(update={"score": prior}) for own, prior in zeroed
            ]
            found["votes zeroed"] = silenced(sample.path, threshold=0, explain=False).detections
            found["decoder alone"] = _decoder(frame.forward_pass)
        return found

    outcomes = list(threaded_map(variants, dataset.samples, detector.runtime.capacity))
    ids = [sample.id for sample in dataset.samples]
    aps = {
        k: resampled_ap(dataset, dict(zip(ids, (o[k] for o in outcomes), strict=True)))
        for k in outcomes[0]
    }
    for name, ap in aps.items():
        print(
            f"{name:<18}{precision} AP {ap[0]:.2f}",
            f"the model: {gain(aps[model], ap)}" * (name != model),
        )
    for name, own in (
        ("all", sums[True] + sums[False]),
        ("right", sums[True]),
        ("wrong", sums[False]),
    ):
        print(f"{len(own)} confident detections, {name}: median sum of votes {np.median(own):.2f}")


def _silenced(detector: Detector) -> Detector:
    """With evidence weights of zero, so that no vote is cast."""
    bundle, model = detector.bundle, onnx.load(detector.bundle.graphs["detect"])
    (evidence,) = (x for x in model.graph.initializer if "dense.voting.evidence" in x.name)
    evidence.raw_data = bytes(len(evidence.raw_data))
    with TemporaryDirectory() as scratch:
        onnx.save(model, file := Path(scratch) / "detect.onnx")
        session = CpuSession(file, cpu_count())
    return Detector.from_runtime(bundle, detector.runtime, Batcher(session, 1, 1))


def _decoder(look: ForwardPass) -> list[Detection]:
    """DETR's own decoding: each query's best class."""
    logits = look.outputs["query_logits"][0]
    chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:, :-1]
    boxes = look.resize.boxes_to_original(look.outputs["query_boxes"][0])
    return [
        Detection(id="", label="", class_id=own.argmax(), score=own.max(), box=box.tolist())
        for own, box in zip(chances, boxes, strict=True)
    ]


def _right(sample: Sample, detections: list[Detection]) -> list[bool]:
    free, verdicts = [instance for instance in sample.instances if not instance.crowd], []
    for detection in detections:
        same = [instance for instance in free if instance.category_id == detection.class_id]
        overlaps = iou(np.array([detection.box]), np.reshape([i.box for i in same], (-1, 4)))[0]
        verdicts.append(bool(same and overlaps.max() >= 0.5))
        if verdicts[-1]:
            free = [instance for instance in free if instance is not same[overlaps.argmax()]]
    return verdicts
