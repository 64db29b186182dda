"""What an auxiliary frame adds, on real video."""

from pathlib import Path

import cv2
import numpy as np

from benchmarks.quality.intervals import gain, resampled_ap
from houghnet.inference import Detector
from houghnet.inference.options import Options
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.replies import Detection
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.inference.video.clips import Clip
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.training.data.dataset import Dataset, Instance, Sample
from houghnet.training.data.formats.mot import PERSON

BLUR_SIGMA = 6


def labelled_frames(
    clip: Path, truth: Path, size: int, first: int, every: int
) -> tuple[list[Photo], Dataset]:
    """All of a clip's frames, and some as samples, whose ids are their numbers."""
    with clip.open("rb") as file:
        photos = [frame.photo for frame in Clip(file).frames(size)]
    rows, samples = np.loadtxt(truth, delimiter=","), []
    for number in range(first, len(photos), every):
        own = rows[rows[:, 0] == number + 1, 2:6]
        people = [Instance(PERSON.id, (x, y, x + w, y + h), w * h) for x, y, w, h in own]
        samples.append(Sample(number, clip, photos[0].width, photos[0].height, people))
    return photos, Dataset((PERSON,), samples)


def video(
    clip: Path, truth: Path, model: str = DEFAULT_MODEL, every: int = 5, gap: int = 2
) -> None:
    """Person AP on a clip with MOT labels, with and without the frame `gap` earlier."""
    detector = Detector(model, "cpu")
    options = Options(threshold=0, classes=("person",), explain=False)
    photos, data = labelled_frames(clip, truth, detector.card.size, gap, every)
    samples = data.samples

    def run(sample: Sample) -> dict[tuple[str, bool], list[Detection]]:
        memory = detector.forward(photos[sample.id - gap], options, Trace()).features
        found = {}
        for condition, pixels in _conditions(photos[sample.id].pixels, sample).items():
            frame = detector.forward(Photo(pixels, sample.width, sample.height), options, Trace())
            for helped in (True, False):
                memories = [memory] * (helped and memory.continues(frame.features))
                result = detector.postprocess(frame, memories, options, Trace())
                found[condition, helped] = result.detections
        return found

    outcomes = list(threaded_map(run, samples, detector.runtime.capacity))
    for condition in ("sharp", "blurred", "partly hidden"):
        alone, helped = (
            resampled_ap(
                data, {s.id: o[condition, h] for s, o in zip(samples, outcomes, strict=True)}
            )
            for h in (False, True)
        )
        print(f"{condition:<14} AP {alone[0]:.2f}, helped {helped[0]:.2f}: {gain(helped, alone)}")


def _conditions(pixels: np.ndarray, sample: Sample) -> dict[str, np.ndarray]:
    """In the last, grey covers the top, bottom, left or right half of each person."""
    hidden, chance = pixels.copy(), np.random.default_rng(sample.id)
    for person in sample.instances:
        box, side = np.array(person.box), chance.integers(4)
        box[side] = box[side % 2 :: 2].mean()
        x1, y1, x2, y2 = (box * pixels.shape[1] / sample.width).round().clip(0).astype(int)
        hidden[y1:y2, x1:x2] = 128
    return {
        "sharp": pixels,
        "blurred": cv2.GaussianBlur(pixels, (0, 0), BLUR_SIGMA),
        "partly hidden": hidden,
    }
