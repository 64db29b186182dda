"""One run of `houghnet predict`: each source that is not done yet, into an output folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from houghnet.inference.detector import Detector
from houghnet.inference.explain.questions import check_question
from houghnet.inference.options import Options
from houghnet.inference.postprocess.drawing import encode
from houghnet.inference.predict.clips import ClipPredictor
from houghnet.inference.predict.formats import Format
from houghnet.inference.predict.output import Json, OutputFolder, run_settings
from houghnet.inference.predict.photos import PhotoPredictor
from houghnet.inference.predict.sources import Source
from houghnet.inference.result import Question
from houghnet.inference.threads import threaded_map
from houghnet.inference.translator import Translator
from houghnet.models.errors import InputError
from houghnet.models.files import write_atomically

Failures = dict[Source, str]
"""Each file that could not be read, and why."""
Predictor = Callable[[Source], Json]
"""Writes a source's outputs, and returns its row."""


@dataclass
class Run:
    sources: list[Source]
    out: Path
    say: Callable[[str], None] = lambda message: None
    advance: Callable[[Source, float], None] = lambda source, share: None
    """Is told what share of a source is done."""

    def detect(
        self,
        detector: Detector,
        options: Options,
        formats: Sequence[Format] = (),
        *,
        draw: bool = True,
        crops: bool = False,
        every: int = 1,
        question: Question | None = None,
    ) -> Failures:
        options.check(detector.card)
        settings = run_settings(detector, options, draw, every) | ({"crops": True} if crops else {})
        if question:  # refuse a bad one once, not for each photo
            check_question(detector.card.categories, **question)
            settings["question"] = question
        with OutputFolder.open(self.out, settings, self.say) as folder:
            for chosen in formats:  # refuse before the work, not after it
                for name in chosen.files:
                    folder.check_file(name)
                for name in chosen.folders:
                    folder.claim_folder(name)
            failures = self._predict(
                folder,
                PhotoPredictor(detector, options, folder, draw, crops, question or {}),
                ClipPredictor(detector, options, folder, draw, every, self.advance, self.say),
                threads=2 * detector.runtime.capacity,
            )
            for chosen in formats:
                chosen.write(folder, detector.card, options)
        return failures

    def translate(self, translator: Translator) -> Failures:
        """A generator's photo of each label map."""
        settings = {"model": translator.name.model_dump()}
        with OutputFolder.open(self.out, settings, self.say) as folder:

            def save_photo(source: Source) -> Json:
                photo = encode(translator(source.path), "PNG")
                write_atomically(folder.path("drawn", source, ".png"), photo)
                return {}

            return self._predict(folder, save_photo, save_photo, threads=1)

    def _predict(
        self, folder: OutputFolder, photo: Predictor, clip: Predictor, threads: int
    ) -> Failures:
        def attempt(source: Source) -> tuple[Source, str, Json | InputError]:
            stamp = source.stamp
            try:
                return source, stamp, (clip if source.is_clip else photo)(source)
            except InputError as error:
                return source, stamp, error

        pending, failures = folder.resume(self.sources), {}
        paths = {source.path for source in pending}
        for source in self.sources:
            if source.path not in paths:
                self.advance(source, 1)
        photos = threaded_map(attempt, (s for s in pending if not s.is_clip), threads)
        clips = map(attempt, (s for s in pending if s.is_clip))
        for source, stamp, row in chain(photos, clips):
            if isinstance(row, InputError):
                failures[source] = str(row)
            else:
                folder.add_row(source, stamp, row)
            self.advance(source, 1)
        folder.list_failures(self.sources, failures)
        return failures
