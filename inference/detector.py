"""Images in, detections out. The service and every command go through this class."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Unpack, overload

import numpy as np

from houghnet.inference.explain.recording import EXPLAINING, explain
from houghnet.inference.forward_pass import ForwardPass, RawDetection
from houghnet.inference.frame import Frame, FrameFeatures
from houghnet.inference.instances import run_tasks
from houghnet.inference.options import OptionArguments, Options
from houghnet.inference.postprocess.augmenting import average_mirrored, other_scales, soft_nms
from houghnet.inference.postprocess.nms import demote_duplicates
from houghnet.inference.preprocess.arguments import as_batch, as_image
from houghnet.inference.preprocess.geometry import Resize
from houghnet.inference.preprocess.images import ImageLike, Photo, Pixels, read
from houghnet.inference.preprocess.tiling import MAX_TILED_SIDE, is_cut, merge, tiles
from houghnet.inference.replies import ImageSize, ModelName
from houghnet.inference.result import Result, to_detection
from houghnet.inference.runtime.batching import Batcher
from houghnet.inference.runtime.bundle import Bundle
from houghnet.inference.runtime.cache import open_bundle
from houghnet.inference.runtime.devices import (
    Runtime,
    choose_device,
    default_precision,
    open_runtime,
)
from houghnet.inference.runtime.reference import check_reference
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.models.errors import InputError, ModelError
from houghnet.models.spec.names import DEFAULT_MODEL, Device, Precision

MAX_AUXILIARIES = 2


class Detector:
    """A model, ready to run. Threads may share one, and their images are then batched.

    >>> result = Detector()("street.jpg", tasks="boxes,masks")
    >>> result.vote_map(0).save("why.png")
    """

    defers_maps = False
    """The service sets this. Its vote store fetches a reply's maps if somebody asks for them."""

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        device: Device = "auto",
        precision: Precision | None = None,
    ) -> None:
        """`model` is a shipped name, a checkpoint or a bundle, which keeps its own precision."""
        device = choose_device(device)
        bundle = open_bundle(model, precision or default_precision(model, device))
        if not bundle.card.tasks:
            raise ModelError(f"{model} makes photos and detects nothing: use `houghnet predict`")
        runtime = open_runtime(bundle, device)
        check_reference(bundle, runtime.sessions)
        batcher = Batcher(runtime.sessions["detect"], runtime.workers, runtime.max_batch)
        self._attach(bundle, runtime, batcher)

    @classmethod
    def from_runtime(cls, bundle: Bundle, runtime: Runtime, batcher: Batcher) -> Detector:
        """On a runtime that is already open and checked, such as another process's."""
        detector = cls.__new__(cls)
        detector._attach(bundle, runtime, batcher)
        return detector

    def _attach(self, bundle: Bundle, runtime: Runtime, batcher: Batcher) -> None:
        self.bundle, self.card, self.runtime, self.batcher = bundle, bundle.card, runtime, batcher
        self.name = ModelName(name=bundle.card.name, version=bundle.manifest.version)

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        image: ImageLike,
        auxiliary: Sequence[ImageLike] = (),
        *,
        bgr: bool = False,
        **options: Unpack[OptionArguments],
    ) -> Result: ...
    @overload
    def __call__(
        self, image: Iterable[ImageLike], *, bgr: bool = False, **options: Unpack[OptionArguments]
    ) -> list[Result]: ...
    def __call__(
        self,
        image: ImageLike | Iterable[ImageLike],
        auxiliary: Sequence[ImageLike] = (),
        *,
        bgr: bool = False,
        **options: Unpack[OptionArguments],
    ) -> Result | list[Result]:
        """Detect in one image, helped by up to two nearby frames, or in each image of a list.

        Arrays are RGB, or with `bgr` as OpenCV gives them. See `Options` for the rest.
        """
        parsed = Options.parse(options)
        parsed.check(self.card)
        if (images := as_batch(image)) is None:
            first, *others = (as_image(each, bgr) for each in (image, *auxiliary))
            return self.detect(first, others, parsed, Trace())
        if auxiliary:
            raise InputError("auxiliary frames go with one image, not with a list")

        def detect(numbered: tuple[int, object]) -> Result:
            try:
                return self.detect(as_image(numbered[1], bgr), (), parsed, Trace())
            except InputError as error:
                raise type(error)(f"image {numbered[0]} of the list: {error}") from None

        # With more images waiting, more of them share a shape and so a batch.
        return list(threaded_map(detect, enumerate(images), max(16, 2 * self.runtime.capacity)))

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
        others = others if frame.temporal_inputs else []
        auxiliaries = (self.forward(other, options, trace).features for other in others)
        kept = [other for other in auxiliaries if other.continues(frame.features)]
        return self.postprocess(frame, kept, options, trace)

    def read(self, image: ImageLike, options: Options, trace: Trace) -> Photo:
        size = max(self.card.sizes) if options.augment == "multiscale" else self.size(options)
        with trace.stage("decode"):
            return read(image, MAX_TILED_SIDE if options.tile else size)

    def size(self, options: Options) -> int:
        return options.size or self.card.size

    def forward(self, photo: Photo, options: Options, trace: Trace) -> Frame:
        """The costly half of detection, which needs no other frame."""
        resize = Resize.plan(photo.width, photo.height, self.size(options), self.card.padding)
        forward_pass = self._run(resize, photo.pixels, trace)
        return Frame(photo, forward_pass, self.name.version, self.card.architecture.temporal_inputs)

    def postprocess(
        self,
        frame: Frame,
        auxiliaries: Sequence[FrameFeatures],
        options: Options,
        trace: Trace,
        keep: Callable[[list[RawDetection]], list[RawDetection]] = list,
    ) -> Result:
        """The cheap half: temporal votes, the threshold, then masks and poses of what is kept.

        `auxiliaries` are of frames that this one continues. `keep` is a last filter, for a tracker.
        """
        photo, forward_pass = frame.photo, frame.forward_pass
        if frame.temporal_inputs and auxiliaries:
            with trace.stage("infer"):
                inputs = forward_pass.outputs | {
                    name: np.stack([other.hidden[name] for other in auxiliaries], axis=1)
                    for name in frame.temporal_inputs
                }
                forward_pass = ForwardPass(
                    forward_pass.resize,
                    forward_pass.outputs | self.runtime.sessions["temporal"](inputs),
                )
        found = self._select(self._candidates(forward_pass, photo, options, trace), options)
        run_tasks(self.runtime, self.card, found, options, trace)
        if options.tile:
            with trace.stage("infer"):
                found += self._detect_in_tiles(photo, options, trace)
            found = self._select(merge(found), options)

        found = keep(found)
        reply_id = secrets.token_hex(16)
        limits = photo.width, photo.height
        detections = [
            to_detection(f"{reply_id}-{number}", raw, self.card, limits, options.camera)
            for number, raw in enumerate(found)
        ]
        explanation = None
        if options.explain:
            tracer = self.runtime.sessions.get("trace")
            explanation = explain(self.bundle, photo, forward_pass, found, tracer, self.defers_maps)
        return Result(
            id=reply_id,
            model=self.name,
            image=ImageSize(width=photo.width, height=photo.height),
            detections=detections,
            timing_ms=trace.milliseconds(),
            photo=photo,
            tasks=options.tasks,
            skeleton=self.card.skeleton,
            explanation=explanation,
        )

    def _run(self, resize: Resize, pixels: Pixels, trace: Trace) -> ForwardPass:
        with trace.stage("decode"):
            image = resize.apply(pixels)
        return ForwardPass(resize, self.batcher(image, trace))

    def _threshold(self, options: Options) -> float:
        return self.card.threshold if options.threshold is None else options.threshold

    def _candidates(
        self, plain: ForwardPass, photo: Photo, options: Options, trace: Trace
    ) -> list[RawDetection]:
        if options.augment == "flip":
            mirrored = self._run(plain.resize, np.ascontiguousarray(photo.pixels[:, ::-1]), trace)
            return average_mirrored(plain.detections(0), mirrored.detections(0), photo.width)
        if options.augment == "multiscale":
            resizes = other_scales(self.card, plain.resize)
            passes = (self._run(resize, photo.pixels, trace) for resize in resizes)
            return soft_nms(plain.detections(0), [raw for p in passes for raw in p.detections(0)])
        return plain.detections(self._threshold(options))

    def _detect_in_tiles(self, photo: Photo, options: Options, trace: Trace) -> list[RawDetection]:
        """The tiles are submitted together, so that they batch."""

        def detect(tile: tuple[Resize, Pixels]) -> list[RawDetection]:
            untimed = Trace(trace.check)
            forward_pass = self._run(*tile, untimed)
            candidates = self._candidates(forward_pass, photo, options, untimed)
            found = self._select([raw for raw in candidates if not is_cut(raw, photo)], options)
            run_tasks(self.runtime, self.card, found, options, untimed)
            # The other maps are megabytes, which many tiles should not pile up.
            outputs = forward_pass.outputs
            forward_pass.outputs = {k: outputs[k] for k in EXPLAINING if k in outputs}
            return found

        every = tiles(photo, self.size(options), self.card.padding)
        return list(chain.from_iterable(threaded_map(detect, every, 2 * self.runtime.capacity)))

    def _select(self, found: list[RawDetection], options: Options) -> list[RawDetection]:
        """The detections that the caller wants, best first."""
        categories, classes = self.card.categories, options.classes
        found = [raw for raw in found if not classes or categories[raw.label].name in classes]
        found, threshold = demote_duplicates(found, self.card.threshold), self._threshold(options)
        return [raw for raw in found if raw.score >= threshold][: options.max_detections]
