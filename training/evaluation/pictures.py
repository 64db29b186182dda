"""Contact sheets and plots."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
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
from houghnet.training.evaluation.metrics import Scores

TILE, CAPTION, COLUMNS = 400, 20, 4
NAMED_CURVES, SHOWN_CLASSES = 10, 80

matplotlib.rcParams["text.parse_math"] = False  # a class may be called "$5 note"
fontManager.addfont(CJK)
matplotlib.rcParams["font.family"] = ["DejaVu Sans", "Noto Sans CJK JP"]


def labels_of(sample: Sample, data: Dataset) -> list[Detection]:
    """A sample's labels, in the form that gets drawn."""
    names = {category.id: category.name for category in data.categories}
    drawn = []
    for instance in sample.instances:
        label = names[instance.category_id] + " (crowd)" * instance.crowd
        own = Detection(
            id="", label=label, class_id=instance.category_id, score=1, box=instance.box
        )
        if instance.segmentation is not None:
            own.mask = Rle(**sample.rle(instance))
        if instance.keypoints is not None:
            own.keypoints = [Keypoint(name="", x=x, y=y, score=v) for x, y, v in instance.keypoints]
        if instance.cuboid and sample.camera:
            own.box3d = describe(*instance.cuboid[:4], camera_of(sample.camera))
        drawn.append(own)
    return drawn


def contact_sheet(
    data: Dataset, tiles: Sequence[tuple[Sample, Sequence[Detection], str]]
) -> Image.Image:
    """A grid of (sample, what to draw on it, caption)."""
    rows = max(1, math.ceil(len(tiles) / COLUMNS))
    sheet = Image.new("RGB", (COLUMNS * TILE, rows * (TILE + CAPTION)), "white")
    for number, (sample, detections, caption) in enumerate(tiles):
        photo = read(sample.path, TILE)
        small = Photo(shrink(photo.pixels, TILE - 4), photo.width, photo.height)
        x, y = number % COLUMNS * TILE + 2, number // COLUMNS * (TILE + CAPTION)
        sheet.paste(draw_detections(small, detections, data.skeleton), (x, y + CAPTION))
        ImageDraw.Draw(sheet).text((x, y + 3), caption[-56:], "black", font(13, caption))
    return sheet


def plot_precision_recall(scores: Scores, title: str, file: Path) -> None:
    """The mean, and each class. Only the worst few are named."""
    figure = Figure((7, 4.5), layout="constrained")
    axes, recall = figure.subplots(), np.linspace(0, 1, 101)
    for rank, (name, curve) in enumerate(
        sorted(scores.curves.items(), key=lambda item: item[1].mean())
    ):
        if rank < NAMED_CURVES:
            axes.plot(recall, curve, linewidth=1.2, label=f"{curve.mean():.2f} {name}")
        else:
            axes.plot(recall, curve, "0.85", linewidth=0.6, zorder=0)
    mean = np.mean([*scores.curves.values()] or [0 * recall], axis=0)
    axes.plot(recall, mean, "black", linewidth=2.5, label=f"{mean.mean():.2f} mean")
    axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    figure.legend(loc="outside right upper", title="AP50", frameon=False)
    figure.savefig(file, dpi=120)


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
