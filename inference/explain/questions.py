"""From a question to its target: why this detection, why not that label, why was this missed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from houghnet.inference.explain.candidates import contrast, miss
from houghnet.inference.explain.explanation import Explanation, Target
from houghnet.inference.explain.voters import head_sources
from houghnet.inference.preprocess.geometry import Floats
from houghnet.models.errors import InputError
from houghnet.models.spec.card import Category


class UnknownDetectionError(IndexError):
    """The reply has no detection of that number."""


def ask(
    explanation: Explanation,
    number: int | None = None,
    keypoint: str | None = None,
    against: str | None = None,
    label: str | None = None,
    box: ArrayLike | None = None,
) -> Target:
    """A detection's `number`, or the `label` and `box` of a miss. The target has voters."""
    index = explanation.index
    if number is not None and (label is not None or box is not None):
        raise InputError("label and box ask about a miss: use them without a detection")
    if keypoint is not None and (number is None or against is not None):
        raise InputError("keypoint needs a detection, and cannot be used with against")
    check_question(index.categories, against, label, box)
    if number is not None:
        target = reported(explanation, number, keypoint)
        if not head_sources(explanation, target):
            raise InputError(f"this model does not find the {target.label} by voting")
    elif label is None or box is None:
        raise InputError("name a detection, or give the label and the box of a miss")
    elif not explanation.voted:
        raise InputError("this model does not detect by voting")
    else:
        inside = _parse_box(box).clip(0, 2 * (index.width, index.height))
        if (inside[2:] == inside[:2]).any():
            raise InputError(f"the box lies outside the photo of {index.width}x{index.height}")
        target = miss(explanation, _channel(index.categories, label), inside)
    if against is None:
        return target
    return contrast(explanation, target, _channel(index.categories, against))


def check_question(
    categories: Sequence[Category],
    against: str | None = None,
    label: str | None = None,
    box: ArrayLike | None = None,
) -> None:
    """Refuse what is wrong for any photo."""
    if (label is None) != (box is None):
        raise InputError("a miss needs both label and box")
    if box is not None:
        _parse_box(box)
    for name in (label, against):
        if name is not None:
            _channel(categories, name)


def reported(explanation: Explanation, number: int, keypoint: str | None = None) -> Target:
    """A detection, or one of its joints."""
    index = explanation.index
    if not 0 <= number < len(index.targets):
        raise UnknownDetectionError(f"there is no detection {number}")
    if keypoint is None:
        return index.targets[number]
    pose = index.poses.get(number)
    if pose is None or keypoint not in index.joints:
        hint = (
            f"It has: {', '.join(index.joints)}" if pose else "It has no pose: use tasks=keypoints"
        )
        raise InputError(f"this detection has no keypoint {keypoint!r}. {hint}")
    joint = index.joints.index(keypoint)
    return Target(
        label=keypoint,
        channel=joint,
        box=index.targets[number].box,
        point=pose.points[joint],
        logit=pose.priors[joint] + pose.votes[joint],
        prior=pose.priors[joint],
        view=pose.view,
        cell=pose.cells[joint],
    )


def united(explanation: Explanation, number: int) -> Target:
    """A detection that has parts."""
    if not (target := reported(explanation, number)).parts:
        raise InputError("only a detection of a UoI model has parts")
    return target


def _channel(categories: Sequence[Category], label: str) -> int:
    names = [category.name for category in categories]
    if label not in names:
        raise InputError(f"the model has no class {label!r}. It has: {', '.join(names)}")
    return names.index(label)


def _parse_box(box: ArrayLike) -> Floats:
    try:
        sides = np.array(box.split(",") if isinstance(box, str) else box, float).reshape(4)
    except TypeError, ValueError:
        raise InputError(f"box must be four numbers, x1,y1,x2,y2, not {box!r}") from None
    if not (np.isfinite(sides).all() and (sides[2:] > sides[:2]).all()):
        raise InputError(f"box must be finite, with x1 < x2 and y1 < y2, not {box!r}")
    return sides
