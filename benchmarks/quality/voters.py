"""Whether vote maps point at the pixels that matter, and whether they add up."""

from pathlib import Path

import numpy as np

from houghnet.inference import Detector
from houghnet.inference.preprocess.geometry import MULTIPLE, Resize, iou
from houghnet.inference.preprocess.images import find_files, read
from houghnet.models.spec.names import DEFAULT_MODEL

LARGE = 96**2
"""As COCO has it, in pixels of the original."""


def voters(images: Path, model: str = DEFAULT_MODEL, count: int = 150, share: float = 0.2) -> None:
    """Grey out a large detection's strongest voters, or as many random cells of its box.

    Their number is `share` of the box's cells, which are 32 input pixels wide, whatever voted.
    Each photo gives its best large detection.
    """
    detector, falls, errors = Detector(model, "cpu"), [], []
    for file in find_files(images):
        if len(falls) == count:
            break
        if trial := _trial(detector, file, share):
            falls.append(trial[:2])
            errors.append(trial[2])
    draws = np.random.default_rng(0).choice(falls, (2000, len(falls))).mean(axis=1)
    low, high = np.quantile(draws[:, 0] / draws[:, 1], [0.025, 0.975])
    strongest, anywhere = np.mean(falls, axis=0)
    print(f"{model}: {len(falls)} scores fall by {strongest:.3f}, and at random by {anywhere:.3f}")
    print(f"{strongest / anywhere:.2f} times as much (paired 95% interval {low:.2f} to {high:.2f})")
    print(f"prior + votes is within {max(errors):.1e} of the logit, also for contrasts and misses")


def _trial(detector: Detector, file: Path, share: float) -> tuple[float, float, float] | None:
    """The two falls in score, and the largest error of a sum."""
    pixels, rng = read(file).pixels, np.random.default_rng(list(file.name.encode()))
    result, (height, width) = detector(pixels), pixels.shape[:2]
    large = np.flatnonzero((result.boxes[:, 2:] - result.boxes[:, :2]).prod(axis=1) >= LARGE)
    if not len(large):
        return None
    best, votes = result[large[0]], result.votes(large[0])

    side = MULTIPLE / Resize.plan(width, height, detector.card.size).scale
    xs, ys = (np.arange(0, end + s / 2, s) for end, s in zip((width, height), side, strict=True))
    x, y, vote = np.transpose([(voter.x, voter.y, voter.vote) for voter in votes.voters])
    sums = np.histogram2d(x, y, (xs, ys), weights=vote)[0]
    cells = np.argwhere(np.ones_like(sums))
    centres = (cells + 0.5) * side
    inside = cells[((centres >= best.box[:2]) & (centres <= best.box[2:])).all(axis=1)]

    def fall(ranked: np.ndarray) -> float:
        hidden = pixels.copy()
        for cell in ranked[: max(1, round(share * len(inside)))]:
            x1, y1, x2, y2 = np.rint([*cell * side, *(cell + 1) * side]).astype(int)
            hidden[y1:y2, x1:x2] = 128
        after = detector(hidden, threshold=0, classes=[best.label], explain=False)
        same = iou(np.array([best.box]), after.boxes)[0] > 0.5
        return best.score - after.scores[same].max(initial=0)

    other = rng.choice([c.name for c in detector.card.categories if c.name != best.label])
    asked = votes, result.votes(large[0], against=other), result.votes(label=other, box=best.box)
    error = max(abs(v.prior + sum(voter.vote for voter in v.voters) - v.logit) for v in asked)
    return fall(cells[np.argsort(-sums[*cells.T])]), fall(rng.permutation(inside)), error
