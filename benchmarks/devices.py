"""`make gpu-check`: parity, AP and throughput of each device and precision."""

import time
from pathlib import Path

import numpy as np
from typer import Exit

from benchmarks.common import load
from houghnet.inference import Detector
from houghnet.inference.preprocess.geometry import iou
from houghnet.inference.replies import Detection
from houghnet.inference.threads import threaded_map
from houghnet.models.errors import ModelError
from houghnet.models.spec.names import DEFAULT_MODEL, Device, Precision
from houghnet.training.evaluation.evaluate import evaluate
from tests.support import ASTRONAUT, CAT, COFFEE

CASES: list[tuple[Device, Precision]] = [
    ("cpu", "fp32"),
    ("cpu", "fp16"),
    ("cpu", "int8"),
    ("cuda", "fp32"),
    ("cuda", "fp16"),
    ("tensorrt", "fp32"),
    ("tensorrt", "fp16"),
]


def devices(data: Path | None = None, model: str = DEFAULT_MODEL) -> None:
    """Parity is with float32 on the CPU. AP needs labelled images: --data val.json."""
    dataset = load(data) if data else None
    files = (
        [sample.path for sample in dataset.samples[:24]] if dataset else [ASTRONAUT, CAT, COFFEE]
    )
    photos, reference, failed = [file.read_bytes() for file in files], None, False
    for device, precision in CASES:
        try:
            detector = Detector(model, device, precision)
        except ModelError as error:
            print(f"{device:<9}{precision}  FAILED: {error}")
            failed = True
            continue
        found = [detector(photo, threshold=0).detections for photo in photos]
        reference = reference or found
        overlap, error = np.mean(
            [p for pair in zip(reference, found, strict=True) for p in _parity(*pair)], axis=0
        )
        work, start = (
            photos * (8 * detector.runtime.capacity // len(photos) + 1),
            time.perf_counter(),
        )
        rate = len(list(threaded_map(detector, work, 2 * detector.runtime.capacity))) / (
            time.perf_counter() - start
        )
        ap = (
            f"  AP {100 * (evaluate(detector, dataset).scores['boxes'].overall['ap'] or 0):.2f}"
            if dataset
            else ""
        )
        print(
            f"{device:<9}{precision}  IoU {overlap:.4f}  score error {error:.4f}",
            f"{rate:6.1f} images/s{ap}",
        )
    raise Exit(failed)


def _parity(expected: list[Detection], found: list[Detection]) -> list[tuple[float, float]]:
    """Each confident detection's IoU with its counterpart, and the difference of their scores."""
    pairs = []
    for own in (each for each in expected if each.score > 0.5):
        overlaps = iou(np.array([own.box]), np.array([other.box for other in found]))[0]
        overlaps *= [other.class_id == own.class_id for other in found]
        errors = np.abs([other.score - own.score for other in found])
        best = (overlaps - errors).argmax()
        pairs.append((overlaps[best], errors[best]))
    return pairs
