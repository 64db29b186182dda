"""An evaluation, as a folder to look through."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from houghnet.inference import Detector
from houghnet.inference.postprocess.tables import csv_bytes
from houghnet.inference.replies import Detection
from houghnet.inference.trace import Trace
from houghnet.models.errors import InputError
from houghnet.training.data.dataset import Sample
from houghnet.training.evaluation import pictures
from houghnet.training.evaluation.evaluate import Evaluation
from houghnet.training.evaluation.metrics import rates_at
from houghnet.training.evaluation.mistakes import Mistakes, find_mistakes

SAMPLES, WORST, EXPLAINED = 12, 8, 6
EXPLAINED_SIDE = 500
COLUMNS = ("precision", "recall", "f1", "ap", "ap50", "ap75", "lrp")


def write_report(evaluation: Evaluation, detector: Detector, folder: Path) -> None:
    """`detector` is the one that was evaluated. It runs again on a few images, for their votes."""
    data, threshold, boxes = evaluation.data, evaluation.threshold, evaluation.scores["boxes"]
    names = {category.id: category.name for category in data.categories}
    mistakes = find_mistakes(data, evaluation.found, boxes, threshold)
    labels, counts = mistakes.labels, mistakes.confusion.tolist()
    folder.mkdir(parents=True, exist_ok=True)

    figures = evaluation.summary()
    figures["boxes"]["confusion"] = {"labels": labels, "counts": counts}
    (folder / "metrics.json").write_text(
        json.dumps(figures | {"warnings": evaluation.warnings}, indent=1)
    )
    (folder / "classes.csv").write_bytes(csv_bytes(_class_table(evaluation, names)))
    rows = ([label, *row] for label, row in zip(labels, counts, strict=True))
    (folder / "confusion.csv").write_bytes(csv_bytes([["labelled \\ detected", *labels], *rows]))

    for task, scores in evaluation.scores.items():
        pictures.plot_precision_recall(scores, task, folder / f"precision_recall_{task}.png")
    pictures.plot_f1(boxes, names, threshold, folder / "f1.png")
    pictures.plot_confusion(mistakes.confusion, labels, threshold, folder / "confusion.png")
    _draw_images(evaluation, mistakes, folder)

    missed = [
        (s, pictures.labels_of(replace(s, instances=[i]), data)[0])
        for s, i in _varied(mistakes.misses)
    ]
    _explain(evaluation, detector, missed, "missed").save(folder / "misses.jpg")
    alarms = _varied(mistakes.false_alarms)
    _explain(evaluation, detector, alarms, "false alarm").save(folder / "false_alarms.jpg")


def _class_table(evaluation: Evaluation, names: dict[int, str]) -> list[list[object]]:
    table: list[list[object]] = [["task", "class", "objects", *COLUMNS]]
    for task, scores in evaluation.scores.items():
        for category, matches in scores.matches.items():
            row = rates_at([matches], evaluation.threshold)
            if matches.objects or row["precision"] is not None:
                row |= scores.classes[names[category]] if matches.objects else {}
                cells = (
                    "" if (value := row.get(key)) is None else round(value, 4) for key in COLUMNS
                )
                table.append([task, names[category], len(matches.objects), *cells])
    return table


def _draw_images(evaluation: Evaluation, mistakes: Mistakes, folder: Path) -> None:
    data = evaluation.data

    def shown(sample: Sample) -> list[Detection]:
        return [each for each in evaluation.found[sample.id] if each.score >= evaluation.threshold]

    spread = data.samples[:: max(1, len(data.samples) // SAMPLES)][:SAMPLES]
    tiles = [(sample, shown(sample), sample.path.name) for sample in spread]
    pictures.contact_sheet(data, tiles).save(folder / "samples.jpg")

    by_id, tiles = {sample.id: sample for sample in data.samples}, []
    for sample_id, count in mistakes.by_image().most_common(WORST):
        sample = by_id[sample_id]
        tiles.append((sample, pictures.labels_of(sample, data), f"{sample.path.name}: labels"))
        tiles.append((sample, shown(sample), f"detections: {count} missed or false"))
    pictures.contact_sheet(data, tiles).save(folder / "worst.jpg")


def _varied[T](worst_first: Sequence[tuple[Sample, T]]) -> list[tuple[Sample, T]]:
    """The worst few, each of another image while there are enough."""
    seen = Counter[int]()

    def rank_in_image(pair: tuple[Sample, T]) -> int:
        seen[pair[0].id] += 1
        return seen[pair[0].id]

    return sorted(worst_first, key=rank_in_image)[:EXPLAINED]


def _explain(
    evaluation: Evaluation, detector: Detector, wrong: list[tuple[Sample, Detection]], kind: str
) -> Image.Image:
    """Each mistake on its photo, beside the votes for its class at its box."""
    tiles, blank = [], Image.new("RGB", (1, 1), "white")
    for sample, mistake in wrong:
        photo = pictures.draw_tile(evaluation.data, sample, [mistake], EXPLAINED_SIDE)
        tiles.append((photo, f"{sample.path.name}: {kind}"))
        try:
            tiles.append((_vote_map(evaluation, detector, sample, mistake), "its votes"))
        except InputError as error:  # not every model votes
            tiles.append((blank, str(error)))
    return pictures.grid(tiles or [(blank, "none")], EXPLAINED_SIDE)


def _vote_map(
    evaluation: Evaluation, detector: Detector, sample: Sample, mistake: Detection
) -> Image.Image:
    if (label := evaluation.model_labels.get(mistake.class_id)) is None:
        raise InputError("the model has no such class")
    options = evaluation.options.model_copy(update={"tasks": ("boxes",), "explain": True})
    result = detector.detect(sample.path, (), options, Trace())
    for number, detection in enumerate(result.detections):
        if detection.label == label and np.allclose(detection.box, mistake.box, atol=0.1):
            return result.vote_map(number)
    return result.vote_map(label=label, box=mistake.box)
