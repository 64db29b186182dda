"""An evaluation, as a folder to look through."""

import json
from pathlib import Path

from houghnet.inference.replies import Detection
from houghnet.training.data.dataset import Sample
from houghnet.training.evaluation.evaluate import Evaluation
from houghnet.training.evaluation.pictures import contact_sheet, labels_of, plot_precision_recall

SAMPLES, WORST = 12, 8


def write_report(evaluation: Evaluation, folder: Path) -> None:
    data = evaluation.data
    folder.mkdir(parents=True, exist_ok=True)
    figures = evaluation.summary() | {"warnings": evaluation.warnings}
    (folder / "metrics.json").write_text(json.dumps(figures, indent=1))
    for task, scores in evaluation.scores.items():
        plot_precision_recall(scores, task, folder / f"precision_recall_{task}.png")

    def shown(sample: Sample) -> list[Detection]:
        return [
            found for found in evaluation.found[sample.id] if found.score >= evaluation.threshold
        ]

    spread = data.samples[:: max(1, len(data.samples) // SAMPLES)][:SAMPLES]
    contact_sheet(data, [(s, shown(s), s.path.name) for s in spread]).save(folder / "samples.jpg")

    by_id, tiles = {sample.id: sample for sample in data.samples}, []
    for sample_id, count in (
        evaluation.scores["boxes"].mistakes(evaluation.threshold).most_common(WORST)
    ):
        sample = by_id[sample_id]
        tiles.append((sample, labels_of(sample, data), f"{sample.path.name}: labels"))
        tiles.append((sample, shown(sample), f"detections: {count} missed or false"))
    contact_sheet(data, tiles).save(folder / "worst.jpg")
