"""What a run writes for one clip: its row, a line for each frame, and the drawn video."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from houghnet.inference.detector import Detector
from houghnet.inference.options import Options
from houghnet.inference.predict.output import Json, OutputFolder
from houghnet.inference.predict.sources import Source
from houghnet.inference.preprocess.images import open_file
from houghnet.inference.trace import Trace
from houghnet.inference.video.clips import Clip, ClipWriter, detect_clip, frame_line


@dataclass(frozen=True)
class ClipPredictor:
    detector: Detector
    options: Options
    folder: OutputFolder
    draw: bool
    every: int
    advance: Callable[[Source, float], None]
    """Is told what share of a source is done."""

    def __call__(self, source: Source) -> Json:
        lines, frames = self.folder.path("clips", source, ".jsonl"), 0
        options = self.options.model_copy(update={"explain": False})
        with ExitStack() as stack:
            clip = Clip(stack.enter_context(open_file(source.path)))
            results = stack.enter_context(lines.open("w", encoding="utf-8"))
            writer = None
            if self.draw:
                drawn = self.folder.path("drawn", source, ".mp4")
                writer = ClipWriter(drawn, clip.rate / self.every)
                stack.callback(writer.close)
            for frame, result in detect_clip(self.detector, clip, options, self.every, Trace()):
                results.write(frame_line(frame, result))
                if writer:
                    writer.add(result.draw())
                frames += 1
                self.advance(source, min(frame.number / (clip.length or 1e9), 0.99))
        return {"frames": frames, "results": lines.relative_to(self.folder.root).as_posix()}
