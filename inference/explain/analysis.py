"""Which classes vote for which."""

import numpy as np
from numpy.typing import NDArray

from houghnet.inference.result import Result
from houghnet.models.spec.card import Card

ITSELF, BACKGROUND = "itself", "background"


def givers(card: Card) -> list[str]:
    return [ITSELF, BACKGROUND, *(category.name for category in card.categories)]


def votes_between(result: Result, card: Card) -> NDArray[np.float64]:
    """[classes, givers]: the votes for each class's detections, by where the voters stand.

    A voter stands on the smallest detected box that holds it. Votes against are left out.
    """
    rows = {category.id: row for row, category in enumerate(card.categories)}
    matrix = np.zeros((len(rows), len(rows) + 2))
    labels = np.array([rows[found.class_id] for found in result.detections], int)
    boxes = np.reshape([found.box for found in result.detections], (-1, 4))
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    for number, label in enumerate(labels):
        voters = np.reshape([(v.x, v.y, v.vote) for v in result.votes(number).voters], (-1, 1, 3))
        inside = ((voters[..., :2] >= boxes[:, :2]) & (voters[..., :2] <= boxes[:, 2:])).all(axis=2)
        host = np.where(inside, areas, np.inf).argmin(axis=1)
        column = np.where(np.any(inside, axis=1), np.where(host == number, 0, labels[host] + 2), 1)
        np.add.at(matrix[label], column, voters[:, 0, 2].clip(min=0))
    return matrix
