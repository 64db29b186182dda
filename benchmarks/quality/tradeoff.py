"""Accuracy against latency, for each shipped model and size."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import load
from benchmarks.quality.intervals import gain, resampled_ap
from houghnet.inference import Detector
from houghnet.models.spec.card import shipped_names
from houghnet.training.evaluation.metrics import score


def tradeoff(data: Path, out: Path = Path("docs/tradeoff.png")) -> None:
    """One image at a time, from Python. The models take turns on each."""
    dataset, detectors = load(data), [Detector(name, "cpu") for name in shipped_names()]
    points: dict[str, list[tuple[float, float, int]]] = {each.card.name: [] for each in detectors}
    for size in detectors[0].card.sizes:
        found, times = ({name: {} for name in points} for _ in range(2))
        for sample in dataset.samples:
            for name, detector in zip(points, detectors, strict=True):
                result = detector(sample.path, size=size, threshold=0, explain=False)
                found[name][sample.id] = result.detections
                times[name][sample.id] = result.timing_ms["total"]
        for name, own in points.items():
            ap = 100 * score(dataset, found[name], "boxes").overall["ap"]
            own.append((float(np.median(list(times[name].values()))), ap, size))
            print(f"{name:<14}{size}  {own[-1][0]:4.0f} ms  AP {ap:.1f}", flush=True)
    better, worse = (resampled_ap(dataset, found[name]) for name in ("coco-uoi", "coco-votes"))
    print(f"at {size}, coco-uoi less coco-votes: {gain(better, worse)}")

    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, own in points.items():
        axes.plot(*np.transpose(own)[:2], "o-", label=name)
        for ms, ap, size in own:
            axes.annotate(str(size), (ms, ap), (5, -10), textcoords="offset points", fontsize=8)
    axes.set(xlabel="milliseconds an image, on two CPU cores", ylabel="box AP", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(out, dpi=110)
