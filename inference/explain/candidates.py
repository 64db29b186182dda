"""Targets that were not reported: another label for a detection, and an object that was missed."""

from collections.abc import Iterator

import numpy as np

from houghnet.inference.explain.explanation import WHOLE, Explanation, Query, Target
from houghnet.inference.explain.recording import QUERY_IOU, locate, target_of
from houghnet.inference.explain.voters import head_maps, log_odds
from houghnet.inference.forward_pass import MIN_LOGIT, ForwardPass, sigmoid
from houghnet.inference.preprocess.geometry import Floats, iou
from houghnet.models.errors import InputError

SAME_OBJECT, SAME_BOX = 0.5, 0.995
AS_GOOD = 0.85
"""Cells or queries with this share of the best IoU fit equally well, and the best score wins."""
CELLS = 32
"""At most so many cells' votes are counted to find a miss."""


def contrast(explanation: Explanation, target: Target, channel: int) -> Target:
    """The target less another label, at the same cell and the same query."""
    if channel == target.channel:
        raise InputError(f"against must be another label than {target.label!r}")
    votes = _sum_of_votes(explanation, target.model_copy(update={"channel": channel}))
    logit = _reported_logit(explanation, target, channel)
    if logit is None:  # all else that the prior holds is taken to be the same for both labels
        ours, theirs = (_class_terms(explanation, target, c) for c in (target.channel, channel))
        logit = target.prior - ours + theirs + votes
    difference = {"logit": target.logit - logit, "prior": target.prior - (logit - votes)}
    return target.model_copy(update=difference | {"against": channel, "note": ""})


def _reported_logit(explanation: Explanation, target: Target, channel: int) -> float | None:
    """Of the graph's candidate with the target's query or cell and this label, if it has one."""
    if target.row is None:
        return None
    outputs = explanation.outputs(target.view)
    places = outputs["queries" if target.query else "cells"][0]
    twins = (places == places[target.row]) & (outputs["labels"][0] == channel)
    logit = (outputs["priors"][0] + outputs["votes"][0])[twins].max(initial=MIN_LOGIT)
    return float(logit) if logit > MIN_LOGIT else None


def miss(explanation: Explanation, channel: int, box: Floats) -> Target:
    """One of the graph's own candidates, if any fits. Otherwise the nearest cell and query."""
    index, detections = explanation.index, explanation.index.targets
    rows = {target.row for target in detections if target.view == WHOLE}
    others = [
        target_of(raw, WHOLE, index.categories)
        for raw in ForwardPass(index.resize, explanation.outputs(WHOLE)).detections(0)
        if raw.label == channel and raw.row not in rows
    ]
    candidates = [target for target in detections if target.channel == channel] + others
    fits = iou(box[None], np.reshape([target.box for target in candidates], (-1, 4)))[0]
    if fits.max(initial=0) >= SAME_BOX:
        candidates = [candidates[fits.argmax()]]
    elif fits.max(initial=0) >= SAME_OBJECT:  # a weak duplicate may fit better, but is no answer
        candidates = [candidates[number] for number in np.flatnonzero(fits >= SAME_OBJECT)]
    else:
        candidates = list(_cell_candidates(explanation, channel, box))
    target = max(candidates, key=lambda candidate: candidate.logit)

    if sigmoid(np.array(target.logit)) < index.threshold:
        verdict = f"That is below the model's threshold of {index.threshold:.2f}."
    elif target in detections:
        verdict = "It was detected."
    elif iou(box[None], np.array([target.box])).item() < SAME_OBJECT:
        verdict = "Its box is not the one asked about."
    else:
        verdict = "It was left out as a duplicate, or by the request's options."
    return target.model_copy(update={"note": f"{verdict} {target.note}".strip()})


def _cell_candidates(explanation: Explanation, channel: int, box: Floats) -> Iterator[Target]:
    """No rescorer has seen these. Their logit is the head's, averaged with the decoder's."""
    outputs, gain = explanation.outputs(WHOLE), _table(explanation, "gain").item()
    boxes = _cell_boxes(explanation, box)
    objectness = np.zeros(len(boxes))
    if "objectness" in outputs:
        objectness = explanation.unpacked(WHOLE, "objectness")[0]
    query = _nearest_query(explanation, channel, box) if "queries" in outputs else None
    scale = 1 / (gain + (query.weight if query else 0))
    for number in _best_fitting(iou(box[None], boxes)[0])[:CELLS]:
        level, cell = locate(outputs, number)
        target = Target(
            label=explanation.index.categories[channel].name,
            channel=channel,
            box=boxes[number].tolist(),
            logit=0,
            prior=0,
            view=WHOLE,
            level=level,
            cell=cell,
            query=query,
            scale=scale,
            note="" if gain == 1 else "The score is an estimate.",
        )
        prior = _class_terms(explanation, target, channel) + scale * gain * float(
            objectness[number]
        )
        logit = prior + _sum_of_votes(explanation, target)
        yield target.model_copy(update={"logit": logit, "prior": prior})


def _cell_boxes(explanation: Explanation, box: Floats) -> Floats:
    """Each cell's own box. If the graph gives none, `box` as if it were centred on each cell."""
    outputs, resize = explanation.outputs(WHOLE), explanation.index.resize
    if "dense_boxes" in outputs:
        return resize.boxes_to_original(explanation.unpacked(WHOLE, "dense_boxes")[0])
    shape = outputs["hidden"].shape[2:]
    cells = np.indices(shape)[::-1].reshape(2, -1).T + 0.5
    centres = resize.points_to_original(cells / shape[::-1] * resize.canvas)
    return np.hstack([centres - (box[2:] - box[:2]) / 2, centres + (box[2:] - box[:2]) / 2])


def _nearest_query(explanation: Explanation, channel: int, box: Floats) -> Query | None:
    outputs = explanation.outputs(WHOLE)
    fits = iou(box[None], explanation.index.resize.boxes_to_original(outputs["query_boxes"][0]))[0]
    if fits.max() < QUERY_IOU:
        return None
    number = max(_best_fitting(fits), key=lambda q: log_odds(explanation, WHOLE, q, channel)[0])
    return Query(number=number, weight=outputs["query_weights"][0, 0])


def _best_fitting(fits: Floats) -> list[int]:
    """The best first."""
    order = np.argsort(-fits, kind="stable")
    return order[fits[order] >= AS_GOOD * fits.max()].tolist()


def _class_terms(explanation: Explanation, target: Target, channel: int) -> float:
    """The part of a prior that depends on the label: its constant and the decoder's log-odds."""
    terms = _table(explanation, "gain").item() * float(_table(explanation, "prior")[channel])
    if query := target.query:
        terms += query.weight * log_odds(explanation, target.view, query.number, channel)[0]
    return float(target.scale * terms)


def _sum_of_votes(explanation: Explanation, target: Target) -> float:
    return sum(float(vote_map.votes.sum()) for vote_map in head_maps(explanation, target))


def _table(explanation: Explanation, name: str) -> Floats:
    if f"spatial.{name}" not in explanation.arrays:
        raise InputError(
            "this bundle is of an earlier release, and can explain only what it detected:"
            " export its checkpoint again to ask about other labels and misses"
        )
    return explanation.arrays[f"spatial.{name}"]
