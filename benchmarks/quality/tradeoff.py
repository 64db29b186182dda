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
    for size in sorted({size for detector in detectors for size in detector.card.sizes}):
        able = {each.card.name: each for each in detectors if size in each.card.sizes}
        found, times = ({name: {} for name in able} for _ in range(2))
        for sample in dataset.samples:
            for name, detector in able.items():
                result = detector(sample.path, size=size, threshold=0, explain=False)
                found[name][sample.id] = result.detections
                times[name][sample.id] = result.timing_ms["total"]
        for name in able:
            figures = score(dataset, found[name], "boxes").overall
            ms, ap = float(np.median(list(times[name].values()))), 100 * figures["ap"]
            points[name].append((ms, ap, size))
            by_area = (f"{k} {100 * figures[f'ap_{k}']:.1f}" for k in ("small", "medium", "large"))
            print(f"{name:<14}{size}  {ms:4.0f} ms  AP {ap:.1f}", *by_area, flush=True)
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
