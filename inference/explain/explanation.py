"""All that is needed to list any detection's voters later, with no model at hand.

Evidence is linear in the hidden features, so those are kept instead of classes x regions maps,
and a detection's votes are worked out only when somebody asks.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from safetensors.numpy import load, save

from houghnet.inference.forward_pass import ForwardPass, RawDetection
from houghnet.inference.preprocess.geometry import Floats, shrink
from houghnet.inference.preprocess.images import Photo, Pixels
from houghnet.inference.replies import Voter, Votes
from houghnet.inference.runtime.bundle import Arrays, Bundle
from houghnet.models.errors import InputError
from houghnet.models.spec.record import Record

Rectangle = tuple[float, float, float, float]
PICTURE_SIDE = 1280
SHARED = -1
"""The channel of a target that listens to all of the scalable head's maps."""
HIDDEN_OF = {"spatial": "hidden", "temporal": "motion"}
LEVELS = ("", "8", "16", "32")
"""What follows those names: nothing for a head with one map, or else each level's stride."""
EXPLAINING = ("priors", "votes", "cells", "shared", "parts")
"""The outputs of a forward pass that its detections are explained from."""
EXPLAINING += tuple(name + level for name in HIDDEN_OF.values() for level in LEVELS)


class VoterFeatures(Record):
    """One map of hidden features, stored as `hidden.<number>` in multiples of `step`."""

    source: str
    frame: Rectangle
    step: float


class Target(Record):
    """A detection or a joint."""

    title: str
    box: Rectangle
    point: tuple[float, float] | None = None
    logit: float
    prior: float
    channel: int
    cell: int
    feature_maps: tuple[int, ...]
    """Empty, if the head does not vote."""
    mix: list[list[float]] | None = None
    """For scalable voting: what each shared map counts for in each of the 3x3 cells around."""
    parts: list[Rectangle] | None = None
    """For a UoI model: the intersections that were united."""


class Index(Record):
    width: int
    height: int
    presence_frame: Rectangle
    feature_maps: list[VoterFeatures]
    targets: dict[str, Target]
    """By detection number, and by `<number>/<joint>`."""


class VoteMap(NamedTuple):
    source: str
    frame: Rectangle
    votes: Floats
    """[H, W]: what each cell gave the target."""


@dataclass(frozen=True)
class Explanation:
    index: Index
    arrays: Arrays

    def to_bytes(self) -> bytes:
        index = np.frombuffer(self.index.model_dump_json().encode(), np.uint8)
        return save(self.arrays | {"index": index})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Explanation":
        arrays = load(data)
        return cls(Index.model_validate_json(arrays.pop("index").tobytes()), arrays)

    @property
    def voted(self) -> bool:
        """Whether the detections have voters: a model may have only parts, or votes for joints."""
        return "spatial.regions" in self.arrays

    def picture(self) -> Pixels:
        return np.asarray(cv2.imdecode(self.arrays["picture"], cv2.IMREAD_COLOR_RGB), np.uint8)

    def target(self, number: int, keypoint: str | None = None, *, parts: bool = False) -> Target:
        """One that has voters or, with `parts`, was united."""
        key = str(number) if keypoint is None else f"{number}/{keypoint}"
        if target := self.index.targets.get(key):
            if parts and not target.parts:
                raise InputError("only a detection of a UoI model has parts")
            if not parts and not target.feature_maps:
                raise InputError(f"this model does not find the {target.title} by voting")
            return target
        if str(number) not in self.index.targets:
            raise IndexError(f"there is no detection {number}")
        joints = [k.partition("/")[2] for k in self.index.targets if k.startswith(f"{number}/")]
        hint = f"It has: {', '.join(joints)}" if joints else "It has no pose: use tasks=keypoints"
        raise InputError(f"this detection has no keypoint {keypoint!r}. {hint}")

    def vote_maps(self, target: Target) -> list[VoteMap]:
        """Algorithm 1 backwards: each cell's evidence for the region that the target lies in."""
        vote_maps = []
        for number in target.feature_maps:
            feature_map, hidden = self.index.feature_maps[number], self.arrays[f"hidden.{number}"]
            weights = self.arrays[f"{feature_map.source}.weights.{target.channel}"]
            regions = self.arrays[f"{feature_map.source}.regions"]
            row, column = divmod(target.cell, hidden.shape[2])
            if target.mix is None:
                votes = _received(hidden, regions, weights, row, column)
            else:  # where its ReLUs are open, the scalable head is linear too
                cells = product(range(row - 1, row + 2), range(column - 1, column + 2))
                each = zip(np.tensordot(target.mix, weights, 1), cells, strict=True)
                votes = np.sum([_received(hidden, regions, own, *cell) for own, cell in each], 0)
            votes *= feature_map.step
            source = "temporal" if feature_map.source == "temporal" else "spatial"
            vote_maps.append(VoteMap(source, feature_map.frame, votes))
        return vote_maps

    def votes(self, target: Target) -> Votes:
        """Strongest first."""
        voters = []
        for source, (x1, y1, x2, y2), votes in self.vote_maps(target):
            for row, column in zip(*np.nonzero(votes), strict=True):
                # A cell over padding, or beyond the border, is listed at the border.
                x = min(max(x1 + (column + 0.5) * (x2 - x1) / votes.shape[1], 0), self.index.width)
                y = min(max(y1 + (row + 0.5) * (y2 - y1) / votes.shape[0], 0), self.index.height)
                vote = round(float(votes[row, column]), 7)
                voters.append(Voter(x=round(x, 2), y=round(y, 2), vote=vote, source=source))
        voters.sort(key=lambda voter: -abs(voter.vote))
        return Votes(logit=target.logit, prior=target.prior, voters=voters)


def _received(hidden: Floats, regions: Floats, weights: Floats, row: int, column: int) -> Floats:
    dy, dx = np.nonzero(regions >= 0)
    y, x = row - dy + len(regions) // 2, column - dx + len(regions) // 2
    seen = (y >= 0) & (y < hidden.shape[1]) & (x >= 0) & (x < hidden.shape[2])
    y, x, region = y[seen], x[seen], regions[dy, dx][seen]
    votes = np.zeros(hidden.shape[1:], np.float32)
    votes[y, x] = (weights[region] * hidden[:, y, x].T).sum(axis=1)
    return votes


def explain(
    bundle: Bundle, photo: Photo, whole: ForwardPass, detections: list[RawDetection]
) -> Explanation | None:
    """None for a model that neither votes nor unites."""
    if not bundle.voters and "parts" not in whole.outputs:
        return None
    picture = cv2.cvtColor(shrink(photo.pixels, PICTURE_SIDE), cv2.COLOR_RGB2BGR)
    arrays: Arrays = {"picture": cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 85])[1]}
    if "presence" in whole.outputs:
        arrays["presence"] = whole.outputs["presence"][0].copy()
    feature_maps: list[VoterFeatures] = []
    numbers: dict[tuple[object, str], int] = {}
    targets: dict[str, Target] = {}

    def add_features(
        owner: object, source: str, hidden: Floats, frame: Floats, channel: int
    ) -> int:
        if (owner, source) not in numbers:
            numbers[owner, source] = number = len(feature_maps)
            step = max(float(hidden.max()), -float(hidden.min()), 1e-6) / 32767
            arrays[f"hidden.{number}"] = np.rint(hidden / step).astype(np.int16, order="C")
            arrays[f"{source}.regions"] = bundle.voters[f"{source}.regions"]
            feature_maps.append(VoterFeatures(source=source, frame=frame.tolist(), step=step))
        weights = bundle.voters[f"{source}.weights"]
        arrays[f"{source}.weights.{channel}"] = weights if channel == SHARED else weights[channel]
        return numbers[owner, source]

    for number, raw in enumerate(detections):
        forward_pass, outputs = raw.forward_pass, raw.forward_pass.outputs
        prior, votes, cell = (outputs[key][0, raw.row] for key in ("priors", "votes", "cells"))
        title, box = bundle.card.categories[raw.label].name, raw.box.tolist()
        channel = SHARED if "shared" in outputs else raw.label
        level, cell = _locate(outputs, cell)
        voting = tuple(
            add_features((forward_pass, level), source, hidden[0], forward_pass.frame, channel)
            for source, name in HIDDEN_OF.items()
            if (hidden := outputs.get(name + level)) is not None
        )
        targets[str(number)] = Target(
            title=title,
            box=box,
            logit=prior + raw.penalty + votes,
            prior=prior + raw.penalty,
            channel=channel,
            cell=cell,
            feature_maps=voting,
            mix=_mix(bundle, raw, cell) if channel == SHARED else None,
            parts=_parts(raw) if "parts" in outputs else None,
        )
        if bundle.card.skeleton and (pose := raw.task_outputs.get("keypoints")):
            points = forward_pass.resize.points_to_original(pose["points"]).tolist()
            for joint, name in enumerate(bundle.card.skeleton.joints):
                voting = ()
                if "hidden" in pose:
                    frame = forward_pass.resize.frames_to_original(pose["frames"])[0]
                    owner = forward_pass, frame.tobytes()
                    voting = (add_features(owner, "joints", pose["hidden"], frame, joint),)
                targets[f"{number}/{name}"] = Target(
                    title=name,
                    box=box,
                    point=points[joint],
                    logit=pose["priors"][joint] + pose["votes"][joint],
                    prior=pose["priors"][joint],
                    channel=joint,
                    cell=pose["cells"][joint],
                    feature_maps=voting,
                )
    index = Index(
        width=photo.width,
        height=photo.height,
        presence_frame=whole.frame.tolist(),
        feature_maps=feature_maps,
        targets=targets,
    )
    return Explanation(index, arrays)


def _locate(outputs: Arrays, cell: int) -> tuple[str, int]:
    """The level of a cell that is counted over all levels, and its number within that level."""
    for level in LEVELS:
        if (hidden := outputs.get(f"hidden{level}")) is not None:
            if cell < (count := hidden.shape[2] * hidden.shape[3]):
                return level, cell
            cell -= count
    return "", cell


def _mix(bundle: Bundle, raw: RawDetection, cell: int) -> list[list[float]]:
    shared = raw.forward_pass.outputs["shared"][0]
    row, column = divmod(cell, shared.shape[2])
    lit = np.pad(shared > 0, ((0, 0), (1, 1), (1, 1)))[:, row : row + 3, column : column + 3]
    return (bundle.voters["spatial.mix"][raw.label] * lit).reshape(-1, 9).T.tolist()


def _parts(raw: RawDetection) -> list[Rectangle]:
    """A small group repeats its leader."""
    parts = raw.forward_pass.resize.boxes_to_original(raw.forward_pass.outputs["parts"][0, raw.row])
    return list(dict.fromkeys(map(tuple, parts.astype(float).round(2).tolist())))
