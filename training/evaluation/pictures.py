"""Contact sheets and plots."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from PIL import Image, ImageDraw

from houghnet.inference.postprocess.cuboids import camera_of, describe
from houghnet.inference.postprocess.drawing import draw_detections
from houghnet.inference.postprocess.fonts import CJK, font
from houghnet.inference.preprocess.geometry import shrink
from houghnet.inference.preprocess.images import Photo, read
from houghnet.inference.replies import Detection, Keypoint, Rle
from houghnet.training.data.dataset import Dataset, Sample
from houghnet.training.evaluation.metrics import Scores, rates

TILE, CAPTION, COLUMNS = 400, 20, 4
NAMED_CURVES, CONFUSED_CLASSES, SHOWN_CLASSES = 10, 30, 80

matplotlib.rcParams["text.parse_math"] = False  # a class may be called "$5 note"
fontManager.addfont(CJK)
matplotlib.rcParams["font.family"] = ["DejaVu Sans", "Noto Sans CJK JP"]


def labels_of(sample: Sample, data: Dataset) -> list[Detection]:
    """A sample's labels, in the form that gets drawn."""
    names = {category.id: category.name for category in data.categories}
    drawn = []
    for instance in sample.instances:
        label = names[instance.category_id] + " (crowd)" * instance.crowd
        detection = Detection(
            id="", label=label, class_id=instance.category_id, score=1, box=instance.box
        )
        if instance.segmentation is not None:
            detection.mask = Rle(**sample.rle(instance))
        if instance.keypoints is not None:
            detection.keypoints = [
                Keypoint(name="", x=x, y=y, score=v) for x, y, v in instance.keypoints
            ]
        if instance.cuboid and sample.camera:
            detection.box3d = describe(*instance.cuboid[:4], camera_of(sample.camera))
        drawn.append(detection)
    return drawn


def contact_sheet(
    data: Dataset, tiles: Sequence[tuple[Sample, Sequence[Detection], str]]
) -> Image.Image:
    """A grid of (sample, what to draw on it, caption)."""
    return grid([(draw_tile(data, sample, drawn), caption) for sample, drawn, caption in tiles])


def draw_tile(
    data: Dataset, sample: Sample, detections: Sequence[Detection], side: int = TILE
) -> Image.Image:
    photo = read(sample.path, side)
    small = Photo(shrink(photo.pixels, side - 4), photo.width, photo.height)
    return draw_detections(small, detections, data.skeleton)


def grid(tiles: Sequence[tuple[Image.Image, str]], side: int = TILE) -> Image.Image:
    """Pictures under their captions. Each is shrunk to fit a square of `side`."""
    rows = max(1, math.ceil(len(tiles) / COLUMNS))
    sheet = Image.new("RGB", (COLUMNS * side, rows * (side + CAPTION)), "white")
    for number, (picture, caption) in enumerate(tiles):
        x, y = number % COLUMNS * side + 2, number // COLUMNS * (side + CAPTION)
        picture.thumbnail((side - 4, side - 4))
        sheet.paste(picture, (x, y + CAPTION))
        ImageDraw.Draw(sheet).text((x, y + 1), caption[-side // 7 :], "black", font(13, caption))
    return sheet


def plot_precision_recall(scores: Scores, title: str, file: Path) -> None:
    """The mean, and each class."""
    figure = Figure((7, 4.5), layout="constrained")
    axes, recall = figure.subplots(), np.linspace(0, 1, 101)
    _plot_classes(axes, recall, scores.curves.items(), np.mean)
    mean = np.mean([*scores.curves.values()] or [0 * recall], axis=0)
    axes.plot(recall, mean, "black", linewidth=2.5, label=f"{mean.mean():.2f} mean")
    axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    figure.legend(loc="outside right upper", title="AP50", frameon=False)
    figure.savefig(file, dpi=120)


def plot_f1(scores: Scores, names: Mapping[int, str], threshold: float, file: Path) -> None:
    """F1, precision and recall against the threshold, and each class's F1."""
    figure = Figure((7.5, 4.5), layout="constrained")
    axes, thresholds = figure.subplots(), np.linspace(0, 1, 201)
    curves = [
        (names[category], rates([matches], thresholds)["f1"])
        for category, matches in scores.matches.items()
        if matches.objects
    ]
    _plot_classes(axes, thresholds, curves, np.max)
    pooled = rates(scores.matches.values(), thresholds)
    best = f"{np.nan_to_num(pooled['f1']).max():.2f} all, at {scores.best_threshold():.2f}"
    axes.plot(thresholds, pooled["f1"], "black", linewidth=2.5, label=best)
    axes.plot(thresholds, pooled["precision"], "k--", linewidth=1, label="precision")
    axes.plot(thresholds, pooled["recall"], "k:", linewidth=1, label="recall")
    axes.axvline(threshold, color="0.5", label=f"the model's threshold, {threshold:.2f}")
    axes.set(xlabel="threshold", ylabel="F1 at an IoU of 0.5", xlim=(0, 1), ylim=(0, 1.02))
    figure.legend(loc="outside right upper", title="best F1", frameon=False)
    figure.savefig(file, dpi=120)


def _plot_classes(
    axes: Axes,
    x: np.ndarray,
    curves: Iterable[tuple[str, np.ndarray]],
    summarise: Callable[[np.ndarray], float],
) -> None:
    """Only the worst few are named."""
    for rank, (name, curve) in enumerate(sorted(curves, key=lambda item: summarise(item[1]))):
        if rank < NAMED_CURVES:
            axes.plot(x, curve, linewidth=1.2, label=f"{summarise(curve):.2f} {_short(name)}")
        else:
            axes.plot(x, curve, "0.85", linewidth=0.6, zorder=0)


def _short(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:23]}…"


def plot_confusion(counts: np.ndarray, labels: Sequence[str], threshold: float, file: Path) -> None:
    """Coloured by each row's shares. Of many classes, those with the most mistakes are shown."""
    wrong = (counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal())[:-1]
    shown = [*np.sort(np.argsort(-wrong, kind="stable")[:CONFUSED_CLASSES]), len(labels) - 1]
    shares = (counts / counts.sum(axis=1, keepdims=True).clip(1))[np.ix_(shown, shown)]
    side = 3.5 + 0.27 * len(shown)
    figure = Figure((side, side), layout="constrained")
    axes, names = figure.subplots(), [_short(labels[index]) for index in shown]
    axes.imshow(shares, "Blues", norm=PowerNorm(0.5, 0, 1))
    for row, column in np.argwhere(shares):
        count, ink = counts[shown[row], shown[column]], "wk"[int(shares[row, column] < 0.35)]
        axes.text(column, row, str(count), color=ink, fontsize=8, ha="center", va="center")
    axes.set_xticks(range(len(shown)), names, rotation=90)
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel=f"detected, at a threshold of {threshold:.2f}", ylabel="labelled")
    figure.savefig(file, dpi=110)


def plot_curves(folder: Path, file: Path) -> None:
    """One panel for each stage's history in `folder`."""
    if not (stages := sorted(folder.glob("*.json"))):
        return
    figure = Figure((4.5 * len(stages), 3.5), layout="constrained")
    for axes, stage in zip(figure.subplots(1, len(stages), squeeze=False)[0], stages, strict=True):
        for name, curve in json.loads(stage.read_bytes()).items():
            axes.plot([float(epoch) for epoch in curve], list(curve.values()), ".-", label=name)
        axes.set(title=stage.stem, xlabel="epoch", ylim=(0, None))
        axes.legend(frameon=False)
    figure.savefig(file, dpi=120)


def plot_vote_matrix(
    matrix: np.ndarray, getters: Sequence[str], givers: Sequence[str], file: Path
) -> None:
    """Each row as shares of its votes, for the classes that got the most."""
    totals = matrix.sum(axis=1)
    rows = np.sort(np.argsort(-totals)[: min(np.count_nonzero(totals), SHOWN_CLASSES)])
    columns = [0, 1, *(rows + 2)]
    side = 3 + 0.14 * len(rows)
    figure = Figure((side + 1.5, side), layout="constrained")
    axes, shares = figure.subplots(), matrix[rows][:, columns] / totals[rows, None]
    shown = axes.imshow(shares, "magma", norm=PowerNorm(0.5, 0, 1))
    axes.set_xticks(range(len(columns)), [givers[i] for i in columns], rotation=90, fontsize=8)
    axes.set_yticks(range(len(rows)), [getters[i] for i in rows], fontsize=8)
    axes.set(xlabel="the voter stands on", ylabel="the detection")
    figure.colorbar(shown, label="share of the votes for it", shrink=0.6)
    figure.savefig(file, dpi=110)
