"""Images in, detections out. The service and every command go through this class."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from houghnet.inference.batching import Batcher
from houghnet.inference.bundle import open_bundle
from houghnet.inference.explanation import explain
from houghnet.inference.geometry import Fit, Floats
from houghnet.inference.images import ImageLike, Photo, Pixels, read
from houghnet.inference.looks import Finding, Look
from houghnet.inference.options import Options
from houghnet.inference.reference import check_reference
from houghnet.inference.replies import ImageSize, ModelName
from houghnet.inference.result import Result, describe_finding
from houghnet.inference.runtime import choose_device, default_precision, open_runtime
from houghnet.inference.scenes import outline, same_scene
from houghnet.inference.tiling import MAX_TILED_SIDE, merge, tiles
from houghnet.inference.trace import Trace
from houghnet.models.errors import InputError
from houghnet.models.names import DEFAULT_MODEL, Device, Precision

MAX_AUXILIARIES = 2
INSTANCES_A_RUN = 16


@dataclass(eq=False)
class Frame:
    """A photo that has passed the network."""

    photo: Photo
    look: Look
    version: str

    @cached_property
    def memory(self) -> "Memory":
        size = (self.photo.width, self.photo.height)
        return Memory(
            self.version, size, self.look.outputs["hidden"].copy(), outline(self.photo.pixels)
        )


@dataclass(frozen=True)
class Memory:
    """What a frame leaves behind, to be another's auxiliary."""

    version: str
    size: tuple[int, int]
    hidden: Floats
    outline: Floats

    def continues(self, other: "Memory") -> bool:
        ours, theirs = ((m.version, m.size, m.hidden.shape) for m in (self, other))
        return ours == theirs and same_scene(self.outline, other.outline)


class Detector:
    """A model, ready to run. Threads may share one, and their images are then batched.

    >>> result = Detector("coco-hybrid")("street.jpg", tasks="boxes,masks")
    >>> result.vote_map(0).save("why.png")
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        device: Device = "auto",
        precision: Precision | None = None,
    ) -> None:
        """`model` is a shipped name, a checkpoint or a bundle, which keeps its own precision."""
        device = choose_device(device)
        self.bundle = open_bundle(model, precision or default_precision(model, device))
        self.card = self.bundle.card
        self.name = ModelName(name=self.card.name, version=self.bundle.manifest.version)
        self.runtime = open_runtime(self.bundle, device)
        check_reference(self.bundle, self.runtime.sessions)
        session = self.runtime.sessions["detect"]
        self.batcher = Batcher(session, self.runtime.workers, self.runtime.max_batch)

    def __call__(
        self, image: ImageLike, auxiliary: Sequence[ImageLike] = (), **options: Any
    ) -> Result:
        """Detect in `image`, helped by up to two nearby frames. See `Options` for the rest."""
        return self.detect(image, auxiliary, Options.parse(options), Trace())

    def detect(
        self, image: ImageLike, auxiliary: Sequence[ImageLike], options: Options, trace: Trace
    ) -> Result:
        options.check(self.card)
        if len(auxiliary) > MAX_AUXILIARIES:
            raise InputError(f"at most {MAX_AUXILIARIES} auxiliary frames, not {len(auxiliary)}")
        if auxiliary and options.tile:
            raise InputError("tile cannot be used with auxiliary frames")
        photo, *others = (self.read(each, options, trace) for each in (image, *auxiliary))
        for other in others:
            if (other.width, other.height) != (photo.width, photo.height):
                raise InputError(
                    f"frames must have one size, but the reference is {photo.width}x{photo.height}"
                    f" and an auxiliary is {other.width}x{other.height}"
                )
        frame = self.observe(photo, options, trace)
        others = others if self.card.architecture.temporal else []
        memories = [self.observe(other, options, trace).memory for other in others]
        return self.conclude(frame, memories, options, trace)

    def read(self, image: ImageLike, options: Options, trace: Trace) -> Photo:
        with trace.stage("decode"):
            return read(image, MAX_TILED_SIDE if options.tile else self.size(options))

    def size(self, options: Options) -> int:
        return options.size or self.card.size

    def observe(self, photo: Photo, options: Options, trace: Trace) -> Frame:
        """The costly half of detection, which needs no other frame."""
        fit = Fit.plan(photo.width, photo.height, self.size(options))
        return Frame(photo, self._look(fit, photo.pixels, trace), self.name.version)

    def conclude(
        self, frame: Frame, memories: Sequence[Memory], options: Options, trace: Trace
    ) -> Result:
        """The cheap half: temporal votes, the threshold, then masks and poses of what is kept."""
        photo, look = frame.photo, frame.look
        hidden = [memory.hidden for memory in memories if memory.continues(frame.memory)]
        if hidden and self.card.architecture.temporal:
            with trace.stage("infer"):
                inputs = look.outputs | {"auxiliary": np.stack(hidden, axis=1)}
                look = Look(look.fit, look.outputs | self.runtime.sessions["temporal"](inputs))
        findings = self._select(look, options, trace)
        if options.tile:
            for fit, pixels in tiles(photo, self.size(options)):
                tile = self._look(fit, pixels, trace)
                findings += self._select(tile, options, trace)
                # The other maps are megabytes, which many tiles should not pile up.
                tile.outputs = {k: tile.outputs[k] for k in ("priors", "votes", "cells", "hidden")}
            findings = merge(findings, photo)[: options.max_detections]

        reply_id = secrets.token_hex(16)
        detections = [
            describe_finding(
                f"{reply_id}-{number}", finding, self.card, (photo.width, photo.height)
            )
            for number, finding in enumerate(findings)
        ]
        explanation = explain(self.bundle, photo, look, findings) if options.explain else None
        return Result(
            id=reply_id,
            model=self.name,
            image=ImageSize(width=photo.width, height=photo.height),
            detections=detections,
            timing_ms=trace.milliseconds(),
            photo=photo,
            skeleton=self.card.skeleton,
            explanation=explanation,
        )

    def _look(self, fit: Fit, pixels: Pixels, trace: Trace) -> Look:
        with trace.stage("decode"):
            image = fit.apply(pixels)
        return Look(fit, self.batcher(image, trace))

    def _select(self, look: Look, options: Options, trace: Trace) -> list[Finding]:
        """The findings that the caller wants, with their masks and poses."""
        categories, skeleton = self.card.categories, self.card.skeleton
        threshold = self.card.threshold if options.threshold is None else options.threshold
        findings = [
            finding
            for finding in look.findings(threshold)
            if not options.classes or categories[finding.label].name in options.classes
        ][: options.max_detections]
        if "masks" in options.tasks:
            self._add_part("masks", look, findings, trace)
        if "keypoints" in options.tasks and skeleton:
            jointed = [f for f in findings if categories[f.label].id == skeleton.category_id]
            self._add_part("keypoints", look, jointed, trace)
        return findings

    def _add_part(self, task: str, look: Look, findings: list[Finding], trace: Trace) -> None:
        for start in range(0, len(findings), INSTANCES_A_RUN):
            group = findings[start : start + INSTANCES_A_RUN]
            boxes = look.fit.clip(look.outputs["boxes"][0, [finding.row for finding in group]])
            with trace.stage("infer"):
                outputs = self.runtime.sessions[task](look.outputs | {"kept": boxes})
            for row, finding in enumerate(group):
                # A bottom-up head has one heat map for all, not one each.
                finding.parts[task] = {k: v[row % len(v)] for k, v in outputs.items()}
