"""What each cell gave a target: as maps, as a list and as a sentence."""

from itertools import product
from typing import NamedTuple

import numpy as np

from houghnet.inference.explain.explanation import HIDDEN_OF, Explanation, Rectangle, Target
from houghnet.inference.forward_pass import sigmoid
from houghnet.inference.preprocess.geometry import Floats
from houghnet.inference.replies import Voter, Votes


class VoteMap(NamedTuple):
    source: str
    frame: Rectangle
    votes: Floats
    """[H, W]: what each cell gave the target."""

    def points(self) -> Floats:
        """[H, W, 2]: each cell's centre, in the original's pixels."""
        cells = np.indices(self.votes.shape)[::-1].transpose(1, 2, 0) + 0.5
        size = np.subtract(self.frame[2:], self.frame[:2]) / self.votes.shape[::-1]
        return np.asarray(self.frame[:2] + cells * size)


def vote_maps(explanation: Explanation, target: Target) -> list[VoteMap]:
    """The head's, then the decoder's."""
    return head_maps(explanation, target) + decoder_maps(explanation, target)


def head_sources(explanation: Explanation, target: Target) -> list[str]:
    """Empty, if the head does not vote."""
    kept = explanation.index.views[target.view].steps
    return [source for source, name in HIDDEN_OF.items() if name + target.level in kept]


def head_maps(explanation: Explanation, target: Target) -> list[VoteMap]:
    maps, frame = [], explanation.index.views[target.view].frame
    for source in head_sources(explanation, target):
        votes = _head_votes(explanation, target, source, target.channel)
        if target.against is not None:
            votes -= _head_votes(explanation, target, source, target.against)
        maps.append(VoteMap(source.replace("joints", "spatial"), frame, target.scale * votes))
    return maps


def _head_votes(explanation: Explanation, target: Target, source: str, channel: int) -> Floats:
    name, arrays = HIDDEN_OF[source] + target.level, explanation.arrays
    hidden = arrays[f"{target.view}/{name}"][0]
    weights, regions = arrays[f"{source}.weights"], arrays[f"{source}.regions"]
    weights = weights if f"{source}.mix" in arrays else weights[channel]
    weights = weights * np.float32(explanation.index.views[target.view].steps[name])
    row, column = divmod(target.cell, hidden.shape[2])
    if f"{source}.mix" not in arrays:
        return _received(hidden, regions, weights, row, column)
    # Where its ReLUs are open, the scalable head is linear in the shared maps of 3x3 cells.
    is_open = np.pad(arrays[f"{target.view}/shared"][0] > 0, ((0, 0), (1, 1), (1, 1)))
    mix = arrays[f"{source}.mix"][channel] * is_open[:, row : row + 3, column : column + 3]
    cells = product(range(row - 1, row + 2), range(column - 1, column + 2))
    each = zip(np.tensordot(mix.reshape(-1, 9).T, weights, 1), cells, strict=True)
    return np.asarray(np.sum([_received(hidden, regions, w, *cell) for w, cell in each], axis=0))


def _received(hidden: Floats, regions: Floats, weights: Floats, row: int, column: int) -> Floats:
    """Algorithm 1 backwards: each cell's evidence for the region that (row, column) lies in."""
    dy, dx = np.nonzero(regions >= 0)
    y, x = row - dy + len(regions) // 2, column - dx + len(regions) // 2
    seen = (y >= 0) & (y < hidden.shape[1]) & (x >= 0) & (x < hidden.shape[2])
    y, x, region = y[seen], x[seen], regions[dy, dx][seen]
    votes = np.zeros(hidden.shape[1:], np.float32)
    votes[y, x] = (weights[region] * hidden[:, y, x].T).sum(axis=1)
    return votes


def decoder_maps(explanation: Explanation, target: Target) -> list[VoteMap]:
    """One, for a target that the decoder had a say in. It runs the decoder again."""
    view, query = explanation.index.views[target.view], target.query
    if query is None or explanation.tracer is None or "memory" not in view.steps:
        return []
    weights = np.zeros_like(explanation.arrays[f"{target.view}/query_logits"], np.float32)
    for sign, channel in ((1, target.channel), (-1, target.against)):
        if channel is not None:
            gradient = log_odds(explanation, target.view, query.number, channel)[1]
            weights[0, query.number] += sign * target.scale * query.weight * gradient
    inputs = {"memory": explanation.unpacked(target.view, "memory"), "logit_weights": weights}
    return [VoteMap("decoder", view.frame, np.asarray(explanation.tracer(inputs)["terms"])[0])]


def log_odds(explanation: Explanation, view: int, query: int, channel: int) -> tuple[float, Floats]:
    """A query's log-odds for a class, and their gradient by its logits."""
    logits = explanation.arrays[f"{view}/query_logits"][0, query].astype(float)
    is_class = np.arange(len(logits)) == explanation.index.categories[channel].id
    others = np.logaddexp.reduce(logits[~is_class])
    return logits[is_class].item() - others, np.where(is_class, 1, -np.exp(logits - others))


def list_votes(explanation: Explanation, target: Target) -> Votes:
    """Strongest first."""
    maps, voters = vote_maps(explanation, target), []
    limits = explanation.index.width, explanation.index.height
    for vote_map in maps:
        cast = vote_map.votes != 0
        # A cell over padding, or beyond the border, is listed at the border.
        points = vote_map.points()[cast].clip(0, limits).round(2).tolist()
        votes = vote_map.votes[cast].astype(float).round(7).tolist()
        voters += [
            Voter(x=x, y=y, vote=vote, source=vote_map.source)
            for (x, y), vote in zip(points, votes, strict=True)
        ]
    return Votes(
        label=target.label,
        against=rival(explanation, target),
        box=np.round(target.box, 2).tolist(),
        summary=summary(explanation, target, maps),
        logit=target.logit,
        prior=_untraced_prior(target, maps),
        voters=sorted(voters, key=lambda voter: -abs(voter.vote)),
    )


def rival(explanation: Explanation, target: Target) -> str | None:
    return None if target.against is None else explanation.index.categories[target.against].name


def summary(explanation: Explanation, target: Target, maps: list[VoteMap]) -> str:
    """What spoke for it, what against, and how that makes the score."""
    if not maps:
        return "This model does not detect by voting."
    votes = np.concatenate([vote_map.votes.ravel() for vote_map in maps])
    points = np.concatenate([vote_map.points().reshape(-1, 2) for vote_map in maps])
    support, other = votes.clip(min=0), rival(explanation, target)
    inside = ((points >= target.box[:2]) & (points <= target.box[2:])).all(axis=1)
    share = support[inside].sum() / max(support.sum(), 1e-9)
    where = "" if target.point else f", {share:.0%} of it inside the box"
    if other is None:
        opposed = "against"
        outcome = f"{target.logit:+.1f}, a score of {sigmoid(np.array(target.logit)):.2f}"
    else:
        opposed = f"for {other}"
        outcome = f"a lead of {abs(target.logit):.1f} for {(other, target.label)[target.logit > 0]}"
    return (
        f"Orange spoke for {target.label} ({support.sum():+.1f}{where}),"
        f" and blue {opposed} ({votes.clip(max=0).sum():+.1f})."
        f" With a prior of {_untraced_prior(target, maps):+.1f}, that makes {outcome}."
        f" {target.note}"
    ).strip()


def _untraced_prior(target: Target, maps: list[VoteMap]) -> float:
    return target.prior - sum(float(m.votes.sum()) for m in maps if m.source == "decoder")
