"""`houghnet eval`: a data set through the same `Detector` that serves."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from houghnet.inference import Detector
from houghnet.inference.options import Options
from houghnet.inference.replies import Detection
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.models.errors import DataError, InputError
from houghnet.models.spec.card import TRAINING_IMAGES, Card
from houghnet.models.spec.names import Task
from houghnet.training.data.dataset import Dataset, Sample
from houghnet.training.data.fingerprints import fingerprint, read_table, twins
from houghnet.training.evaluation.metrics import Figures, Scores, rates_at, score
from houghnet.training.evaluation.metrics3d import mean_over, score3d

SEEN = {
    "train": "were in the model's training set, so these figures are too good",
    "val": "also chose the model's checkpoint and threshold, so these figures are optimistic",
}


@dataclass(frozen=True)
class Evaluation:
    data: Dataset
    found: dict[int, list[Detection]]
    scores: dict[Task, Scores]
    threshold: float
    warnings: list[str]
    in_3d: dict[str, Figures] | None = None
    """KITTI's figures, by class."""
    options: Options = field(default_factory=Options)
    model_labels: dict[int, str] = field(default_factory=dict)
    """What the model calls each of the data's classes that it has."""

    def summary(self) -> dict[str, Any]:
        return {task: overall | {"classes": by} for task, (overall, by) in self.figures().items()}

    def figures(self) -> dict[Task, tuple[Figures, dict[str, Figures]]]:
        """Each task's, overall and by class. Precision, recall and F1 are at `threshold`."""
        names = {category.id: category.name for category in self.data.categories}
        figures = {}
        for task, scores in self.scores.items():
            classes = {
                names[category]: scores.classes[names[category]]
                | rates_at([matches], self.threshold)
                for category, matches in scores.matches.items()
                if matches.objects
            }
            pooled = rates_at(scores.matches.values(), self.threshold)
            figures[task] = scores.overall | pooled | {"threshold": self.threshold}, classes
        if self.in_3d:
            figures["boxes3d"] = mean_over(self.in_3d), self.in_3d
        return figures


def evaluate(
    detector: Detector,
    data: Dataset,
    options: Options,
    track: Callable[[Iterable[Any]], Iterable[Any]] = iter,
) -> Evaluation:
    """Score every task that the model has and the data is labelled for. Classes match by name."""
    card = detector.card
    options.check(card)
    ids, warnings = _shared_classes(card, data)
    tasks = [task for task in data.tasks if task in card.tasks]
    joints = {len(skeleton.joints) for skeleton in (card.skeleton, data.skeleton) if skeleton}
    if "keypoints" in tasks and len(joints) > 1:
        tasks.remove("keypoints")
        warnings.append("keypoints are not scored: the model's skeleton is not the data's")
    wanted = {task: {sample.id for sample in data.labelled_for(task)} for task in tasks}
    for task, samples in wanted.items():
        if len(samples) < len(data.samples):
            warnings.append(
                f"{task} are scored on the {len(samples)} images that are fully labelled"
            )
    tasks = [task for task in tasks if wanted[task]]

    def detect(sample: Sample) -> tuple[list[Detection], str]:
        labelled = tuple(task for task in tasks if sample.id in wanted[task])
        fixed = {"tasks": labelled, "threshold": 0, "camera": sample.camera, "explain": False}
        try:
            result = detector.detect(sample.path, (), options.model_copy(update=fixed), Trace())
        except InputError as error:
            raise DataError(f"{sample.path}: {error}") from None
        known = [found for found in result.detections if found.class_id in ids]
        renumbered = [found.model_copy(update={"class_id": ids[found.class_id]}) for found in known]
        return renumbered, fingerprint(result.photo.pixels)

    outcomes = list(track(threaded_map(detect, data.samples, detector.runtime.capacity + 1)))
    found = {sample.id: rows for sample, (rows, _) in zip(data.samples, outcomes, strict=True)}
    table = read_table(detector.bundle.folder / TRAINING_IMAGES)
    for split, consequence in SEEN.items():
        seen = twins([mark for _, mark in outcomes], [row[0] for row in table if row[1] == split])
        if seen:
            warnings.append(f"{len(seen)} of the {len(found)} images {consequence}")
    scores: dict[Task, Scores] = {t: score(data, found, t) for t in tasks if t != "boxes3d"}
    in_3d = score3d(data, found) if "boxes3d" in tasks else None
    labels = {ids[c.id]: c.name for c in card.categories if c.id in ids}
    return Evaluation(data, found, scores, card.threshold, warnings, in_3d, options, labels)


def _shared_classes(card: Card, data: Dataset) -> tuple[dict[int, int], list[str]]:
    """The data's id for each of the model's, and a warning about the classes that it lacks."""
    theirs = {category.name.casefold(): category.id for category in data.categories}
    ids = {c.id: theirs[c.name.casefold()] for c in card.categories if c.name.casefold() in theirs}
    ids |= {c.id: c.id for c in set(card.categories) & set(data.categories)}
    used = {instance.category_id for sample in data.samples for instance in sample.instances}
    unknown = ", ".join(c.name for c in data.categories if c.id in used - set(ids.values()))
    if not ids:
        raise DataError(f"{card.name} knows none of the data's classes: {unknown}")
    return ids, [f"{card.name} lacks these classes, which score 0: {unknown}"] if unknown else []
