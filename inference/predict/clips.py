"""What a run writes for one clip: its row, a line for each frame, and the drawn video."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from houghnet.inference.detector import Detector
from houghnet.inference.options import Options
from houghnet.inference.predict.output import Json, OutputFolder
from houghnet.inference.predict.sources import Source
from houghnet.inference.preprocess.images import open_file
from houghnet.inference.trace import Trace
from houghnet.inference.video.clips import Clip
from houghnet.inference.video.pipeline import detect_clip
from houghnet.inference.video.rows import frame_reply, json_line
from houghnet.inference.video.writer import ClipWriter
from houghnet.models.errors import InputError
from houghnet.models.files import atomic_file


@dataclass(frozen=True)
class ClipPredictor:
    detector: Detector
    options: Options
    folder: OutputFolder
    draw: bool
    every: int
    advance: Callable[[Source, float], None]
    """Is told what share of a source is done."""
    say: Callable[[str], None]

    def __call__(self, source: Source) -> Json:
        """An interrupted clip leaves no file. One that ends early fails, but keeps its frames."""
        options = self.options.model_copy(update={"explain": False})
        frames, failure = 0, None
        with ExitStack() as stack:
            clip = Clip(stack.enter_context(open_file(source.path)))
            path, writer = self.folder.path("clips", source, ".jsonl"), None
            lines = stack.enter_context(atomic_file(path))
            if self.draw:
                drawn = self.folder.path("drawn", source, ".mp4")
                writer = stack.enter_context(ClipWriter(drawn, clip.rate / self.every))
            results = detect_clip(self.detector, clip, options, self.every, Trace())
            try:
                for frame, result in stack.enter_context(closing(results)):
                    lines.write(json_line(frame_reply(frame, result)).encode())
                    if writer:
                        writer.add(result.draw(), frame.time)
                    frames += 1
                    self.advance(source, min(frame.number / (clip.length or 1e9), 0.99))
            except InputError as error:
                if not frames:
                    raise
                failure = error
        name = path.relative_to(self.folder.root).as_posix()
        if failure:
            raise InputError(f"{failure}. The {frames} frames before that are in {name}")
        row: Json = {"frames": frames, "results": name}
        if clip.warning:
            self.say(f"{source.name}: {clip.warning}")
            row |= {"skipped_frames": clip.skipped, "warning": clip.warning}
        return row
