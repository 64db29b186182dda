"""Whether a vote map points at pixels that matter."""

from pathlib import Path

import numpy as np

from houghnet.inference import Detector, Result
from houghnet.inference.preprocess.geometry import iou
from houghnet.inference.preprocess.images import find_files, read
from houghnet.inference.threads import threaded_map
from houghnet.models.spec.names import DEFAULT_MODEL

CELL = 16


def voters(images: Path, model: str = DEFAULT_MODEL, count: int = 120, top: int = 10) -> None:
    """Grey out the best detection's `top` voters, or the same cells turned about its centre.

    A turn by a random angle keeps their number, their layout and each one's distance.
    """
    detector = Detector(model, "cpu")

    def sum_of_votes(result: Result, number: int) -> float:
        votes = result.votes(number)
        return votes.logit - votes.prior

    def drops(file: Path) -> list[float]:
        pixels = read(file).pixels
        result = detector(pixels)
        if not result.detections:
            return []
        best, half = result.detections[0], CELL / 2 * max(pixels.shape) / detector.card.size
        strongest = sorted(result.votes(0).voters, key=lambda voter: -voter.vote)[:top]
        centre = complex(*np.reshape(best.box, (2, 2)).mean(axis=0))
        points = np.array([complex(voter.x, voter.y) for voter in strongest])
        turn = np.exp(2j * np.pi * np.random.default_rng(list(file.name.encode())).random())

        def drop(places: np.ndarray) -> float:
            hidden = pixels.copy()
            for place in places:
                x1, y1, x2, y2 = (
                    max(round(v + s), 0) for s in (-half, half) for v in (place.real, place.imag)
                )
                hidden[y1:y2, x1:x2] = 128
            after = detector(hidden, threshold=0, classes=[best.label])
            overlap = iou(
                np.array([best.box]), np.reshape([d.box for d in after.detections], (-1, 4))
            )[0]
            survivors = np.flatnonzero(overlap > 0.5)  # with none, all its votes are gone
            return sum_of_votes(result, 0) - (
                sum_of_votes(after, survivors[0]) if len(survivors) else 0
            )

        return [drop(points), drop(centre + (points - centre) * turn)]

    files = find_files(images)[:count]
    pairs = np.array(
        [pair for pair in threaded_map(drops, files, detector.runtime.capacity) if pair]
    )
    differences = pairs[:, 0] - pairs[:, 1]
    means = np.random.default_rng(0).choice(differences, (2000, len(differences))).mean(axis=1)
    low, high = np.quantile(means, [0.025, 0.975])
    strongest, turned = pairs.mean(axis=0)
    print(f"the votes of {len(pairs)} detections fall by {strongest:.3f}, at random {turned:.3f}:")
    print(f"{strongest - turned:+.3f} (95% interval {low:+.3f} to {high:+.3f})")
