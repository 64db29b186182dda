"""What a run writes for one photo: its row, its drawing, vote maps and crops."""

import math
import re
from dataclasses import dataclass

from PIL import Image

from houghnet.inference.detector import Detector
from houghnet.inference.options import Options
from houghnet.inference.postprocess.drawing import encode
from houghnet.inference.predict.output import Json, OutputFolder
from houghnet.inference.predict.sources import Source
from houghnet.inference.preprocess.images import read
from houghnet.inference.result import Question, Result
from houghnet.inference.trace import Trace
from houghnet.models.files import write_atomically

VOTE_MAPS = 5


@dataclass(frozen=True)
class PhotoPredictor:
    detector: Detector
    options: Options
    folder: OutputFolder
    draw: bool
    crops: bool
    question: Question

    def __call__(self, source: Source) -> Json:
        result = self.detector.detect(source.path, (), self.options, Trace())
        if self.draw:
            self._save(result.draw(), "drawn", source, ".jpg")
        if result.explanation and result.explanation.voted:
            self._save_vote_maps(result, source)
        if self.crops and result.detections:
            self._save_crops(result, source)
        return result.model_dump(mode="json", exclude_none=True, exclude={"timing_ms"})

    def _save_vote_maps(self, result: Result, source: Source) -> None:
        if self.question.get("label") is not None:
            self._save(result.vote_map(**self.question), "drawn", source, ".miss.jpg")
            return
        for number, detection in enumerate(result.detections[:VOTE_MAPS]):
            question = {} if detection.label == self.question.get("against") else self.question
            self._save(result.vote_map(number, **question), "drawn", source, f".votes{number}.jpg")

    def _save_crops(self, result: Result, source: Source) -> None:
        """At full resolution, which the detector does not decode."""
        pixels = read(source.path).pixels
        for number, detection in enumerate(result.detections):
            x1, y1, x2, y2 = detection.box
            crop = pixels[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
            label = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|^$', "_", detection.label[:60])
            self._save(Image.fromarray(crop), f"crops/{label}", source, f".{number}.jpg")

    def _save(self, picture: Image.Image, kind: str, source: Source, suffix: str) -> None:
        write_atomically(self.folder.path(kind, source, suffix), encode(picture, "JPEG"))
