"""What a model gets wrong at one threshold: misses, false alarms and confused classes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from houghnet.inference.preprocess.geometry import iou
from houghnet.inference.replies import Detection
from houghnet.training.data.dataset import Dataset, Instance, Sample
from houghnet.training.evaluation.metrics import Scores

BACKGROUND = "(nothing)"


@dataclass(frozen=True)
class Mistakes:
    misses: list[tuple[Sample, Instance]]
    """The largest first, as a share of the image."""
    false_alarms: list[tuple[Sample, Detection]]
    """The most confident first."""
    labels: list[str]
    """The classes that are labelled or detected, then BACKGROUND."""
    confusion: NDArray[np.int64]
    """[labelled as, detected as]. The diagonal holds the hits that AP50 counts."""

    def by_image(self) -> Counter[int]:
        return Counter(sample.id for sample, _ in (*self.misses, *self.false_alarms))


def find_mistakes(
    data: Dataset, found: Mapping[int, Sequence[Detection]], boxes: Scores, threshold: float
) -> Mistakes:
    samples = {sample.id: sample for sample in data.samples}
    counts = Counter[tuple[int | None, int | None]]()
    misses, false_alarms = [], []
    for matches in boxes.matches.values():
        kept = [each for each in matches.detections if each.score >= threshold]
        hit = {(each.image, each.instance) for each in kept if each.instance is not None}
        counts[matches.category_id, matches.category_id] = len(hit)
        for image, index in matches.objects:
            if (image, index) not in hit:
                misses.append((samples[image], samples[image].instances[index]))
        for each in kept:
            if each.instance is None:
                false_alarms.append((samples[each.image], found[each.image][each.detection]))
    misses.sort(key=lambda pair: -pair[1].area / (pair[0].width * pair[0].height))
    false_alarms.sort(key=lambda pair: -pair[1].score)

    # A false alarm on a missed object of another class is one confusion, not two mistakes.
    unexplained: dict[int, list[Instance]] = defaultdict(list)
    for sample, instance in misses:
        unexplained[sample.id].append(instance)
    for sample, detection in false_alarms:
        left, labelled = unexplained[sample.id], None
        overlaps = iou(np.array([detection.box]), np.reshape([i.box for i in left], (-1, 4)))[0]
        overlaps *= [instance.category_id != detection.class_id for instance in left]
        if overlaps.max(initial=0) >= 0.5:
            labelled = left.pop(int(overlaps.argmax())).category_id
        counts[labelled, detection.class_id] += 1
    counts.update((i.category_id, None) for left in unexplained.values() for i in left)

    seen = {category_id for pair in +counts for category_id in pair}
    shown = [category for category in data.categories if category.id in seen]
    ids = [*(category.id for category in shown), None]
    confusion = np.array([[counts[row, column] for column in ids] for row in ids])
    return Mistakes(misses, false_alarms, [*(c.name for c in shown), BACKGROUND], confusion)
