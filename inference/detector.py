"""Images in, detections out. The service and every command go through this class."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from houghnet.inference.explain.explanation import EXPLAINING, explain
from houghnet.inference.forward_pass import ForwardPass, RawDetection
from houghnet.inference.options import Options
from houghnet.inference.postprocess.augmenting import average_mirrored, other_scales, soft_nms
from houghnet.inference.preprocess.geometry import Floats, Resize
from houghnet.inference.preprocess.images import ImageLike, Photo, Pixels, read
from houghnet.inference.preprocess.tiling import MAX_TILED_SIDE, merge, tiles
from houghnet.inference.replies import ImageSize, ModelName
from houghnet.inference.result import Result, to_detection
from houghnet.inference.runtime.batching import Batcher
from houghnet.inference.runtime.bundle import open_bundle
from houghnet.inference.runtime.devices import choose_device, default_precision, open_runtime
from houghnet.inference.runtime.reference import check_reference
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.inference.video.scenes import outline, same_scene
from houghnet.models.errors import InputError, ModelError
from houghnet.models.spec.names import DEFAULT_MODEL, Device, Precision

MAX_AUXILIARIES = 2
INSTANCES_A_RUN = 16


@dataclass(eq=False)
class Frame:
    """A photo that has passed the network."""

    photo: Photo
    look: ForwardPass
    version: str
    temporal_output: str | None
    """The output that temporal votes need of it."""

    @cached_property
    def memory(self) -> "FrameFeatures":
        kept = (
            self.look.outputs[self.temporal_output]
            if self.temporal_output
            else np.empty(0, np.float32)
        )
        size = (self.photo.width, self.photo.height)
        return FrameFeatures(self.version, size, kept.copy(), outline(self.photo.pixels))


@dataclass(frozen=True)
class FrameFeatures:
    """What a frame leaves behind, to be another's auxiliary."""

    version: str
    size: tuple[int, int]
    hidden: Floats
    outline: Floats

    def continues(self, other: "FrameFeatures") -> bool:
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
        if not self.card.tasks:
            raise ModelError(f"{model} makes photos and detects nothing: use `houghnet predict`")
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
        if auxiliary:
            options.check_video()
        photo, *others = (self.read(each, options, trace) for each in (image, *auxiliary))
        for other in others:
            if (other.width, other.height) != (photo.width, photo.height):
                raise InputError(
                    f"frames must have one size, but the reference is {photo.width}x{photo.height}"
                    f" and an auxiliary is {other.width}x{other.height}"
                )
        frame = self.forward(photo, options, trace)
        others = others if frame.temporal_output else []
        memories = (self.forward(other, options, trace).memory for other in others)
        kept = [memory for memory in memories if memory.continues(frame.memory)]
        return self.postprocess(frame, kept, options, trace)

    def read(self, image: ImageLike, options: Options, trace: Trace) -> Photo:
        size = max(self.card.sizes) if options.augment == "multiscale" else self.size(options)
        with trace.stage("decode"):
            return read(image, MAX_TILED_SIDE if options.tile else size)

    def size(self, options: Options) -> int:
        return options.size or self.card.size

    def forward(self, photo: Photo, options: Options, trace: Trace) -> Frame:
        """The costly half of detection, which needs no other frame."""
        fit = Resize.plan(photo.width, photo.height, self.size(options), self.card.padding)
        look = self._look(fit, photo.pixels, trace)
        return Frame(photo, look, self.name.version, self.card.architecture.temporal_output)

    def postprocess(
        self, frame: Frame, memories: Sequence[FrameFeatures], options: Options, trace: Trace
    ) -> Result:
        """The cheap half: temporal votes, the threshold, then masks and poses of what is kept.

        `memories` are of frames that this one continues.
        """
        photo, look = frame.photo, frame.look
        if frame.temporal_output and (hidden := [memory.hidden for memory in memories]):
            with trace.stage("infer"):
                inputs = look.outputs | {"auxiliary": np.stack(hidden, axis=1)}
                look = ForwardPass(
                    look.fit, look.outputs | self.runtime.sessions["temporal"](inputs)
                )
        findings = self._select(self._findings(look, photo, options, trace), options, trace)
        if options.tile:
            for fit, pixels in tiles(photo, self.size(options), self.card.padding):
                tile = self._look(fit, pixels, trace)
                findings += self._select(tile.findings(self._threshold(options)), options, trace)
                # The other maps are megabytes, which many tiles should not pile up.
                tile.outputs = {k: v for k, v in tile.outputs.items() if k in EXPLAINING}
            findings = merge(findings, photo)[: options.max_detections]

        reply_id = secrets.token_hex(16)
        limits = photo.width, photo.height
        detections = [
            to_detection(f"{reply_id}-{number}", finding, self.card, limits, options.camera)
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

    def _look(self, fit: Resize, pixels: Pixels, trace: Trace) -> ForwardPass:
        with trace.stage("decode"):
            image = fit.apply(pixels)
        return ForwardPass(fit, self.batcher(image, trace))

    def _threshold(self, options: Options) -> float:
        return self.card.threshold if options.threshold is None else options.threshold

    def _findings(
        self, look: ForwardPass, photo: Photo, options: Options, trace: Trace
    ) -> list[RawDetection]:
        if options.augment == "none":
            return look.findings(self._threshold(options))
        if options.augment == "flip":
            mirrored = self._look(look.fit, np.ascontiguousarray(photo.pixels[:, ::-1]), trace)
            merged = average_mirrored(look.findings(0), mirrored.findings(0), photo.width)
        else:
            looks = [self._look(f, photo.pixels, trace) for f in other_scales(self.card, look.fit)]
            merged = soft_nms(look.findings(0), [f for own in looks for f in own.findings(0)])
        return [finding for finding in merged if finding.score >= self._threshold(options)]

    def _select(
        self, findings: list[RawDetection], options: Options, trace: Trace
    ) -> list[RawDetection]:
        """The findings that the caller wants, with their masks, poses and 3D boxes."""
        categories, skeleton = self.card.categories, self.card.skeleton
        findings = [
            finding
            for finding in findings
            if not options.classes or categories[finding.label].name in options.classes
        ][: options.max_detections]
        runs = []
        for task in set(options.tasks) - {"boxes"}:
            wanted = findings
            if task == "keypoints" and skeleton:
                wanted = [f for f in findings if categories[f.label].id == skeleton.category_id]
            for look in {finding.look for finding in wanted}:
                runs.append((task, look, [f for f in wanted if f.look is look]))
        if runs:  # these graphs are too small to keep the cores busy one at a time
            with trace.stage("infer"):
                list(threaded_map(lambda run: self._add_part(*run), runs, len(runs)))
        return findings

    def _add_part(self, task: str, look: ForwardPass, findings: list[RawDetection]) -> None:
        for start in range(0, len(findings), INSTANCES_A_RUN):
            group = findings[start : start + INSTANCES_A_RUN]
            boxes, cells = (look.outputs[k][0, [f.row for f in group]] for k in ("boxes", "cells"))
            kept = {"kept": look.fit.clip(boxes), "kept_cells": cells}
            outputs = self.runtime.sessions[task](look.outputs | kept)
            for row, finding in enumerate(group):
                # A bottom-up head has one heat map for all, not one each.
                finding.parts[task] = {k: v[row % len(v)] for k, v in outputs.items()}
