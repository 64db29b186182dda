"""`--format`: all the results in an output folder, in the forms that other tools read."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from houghnet.inference.options import Options
from houghnet.inference.postprocess.coco import coco_results
from houghnet.inference.postprocess.tables import csv_bytes
from houghnet.inference.postprocess.yolo import check_tasks, class_list, label_stems, yolo_lines
from houghnet.inference.predict.output import OutputFolder, shortened
from houghnet.inference.replies import Detection, FrameReply
from houghnet.inference.video.rows import mot_lines
from houghnet.models.errors import InputError
from houghnet.models.spec.card import Card

COCO, CSV, CLASSES, LABELS = "coco.json", "detections.csv", "classes.txt", "labels"
MOT = "mot"
LIVE = "live"
"""The stamp of a live source's row."""
CSV_COLUMNS = "file,frame,time,track_id,label,class_id,score,x1,y1,x2,y2"


def write_coco(folder: OutputFolder, card: Card, options: Options) -> None:
    ids = image_ids([row.file for row in folder.rows() if row.image])
    photos = (row for row in folder.rows() if row.image)
    results = [result for row in photos for result in coco_results(ids[row.file], row.detections)]
    folder.write_files({COCO: json.dumps(results).encode()})


def image_ids(names: Sequence[str]) -> dict[str, int | str]:
    """A file's number, as in COCO, if it has one that no other file has. Otherwise its name."""
    stems = {name: PurePosixPath(name).stem for name in names if "/" not in name}
    numbers = {name: int(stem) for name, stem in stems.items() if stem.isdecimal()}
    uses = Counter(numbers.values())
    return {n: numbers[n] if n in numbers and uses[numbers[n]] == 1 else n for n in names}


def write_csv(folder: OutputFolder, card: Card, options: Options) -> None:
    def lines() -> Iterator[Sequence[object]]:
        yield CSV_COLUMNS.split(",")
        for row in folder.rows():
            yield from ((row.file, None, None, *_cells(found)) for found in row.detections)
        for name, path in _clips(folder).items():
            for reply in _frames(path):
                yield from csv_rows(name, reply)

    folder.write_files({CSV: csv_bytes(lines())})


def csv_rows(name: str, reply: FrameReply) -> list[Sequence[object]]:
    return [(name, reply.frame, reply.time, *_cells(found)) for found in reply.detections]


def _cells(found: Detection) -> Sequence[object]:
    return found.track_id, found.label, found.class_id, round(found.score, 4), *found.box


def write_mot(folder: OutputFolder, card: Card, options: Options) -> None:
    clips = _clips(folder)
    for name, stem in label_stems(list(clips)).items():
        lines = "".join(map(mot_lines, _frames(clips[name])))
        folder.write_files({f"{MOT}/{shortened(stem, '.txt')}": lines.encode()})


def _clips(folder: OutputFolder) -> dict[str, Path]:
    """Each clip's lines, even if it ended early. A live source has written its own tables."""
    rows = (row for row in chain(folder.rows(), folder.failures()) if row.stamp != LIVE)
    paths = {
        r.file: folder.root / "clips" / shortened(r.file, ".jsonl") for r in rows if not r.image
    }
    return {name: path for name, path in paths.items() if path.exists()}


def _frames(path: Path) -> Iterator[FrameReply]:
    with path.open("rb") as file:
        yield from map(FrameReply.model_validate_json, file)


def write_yolo(folder: OutputFolder, card: Card, options: Options) -> None:
    joints = len(card.skeleton.joints) if card.skeleton and "keypoints" in options.tasks else 0
    stems = label_stems([row.file for row in folder.rows() if row.image])
    files = {CLASSES: class_list(card.categories)}
    for row in folder.rows():
        if row.image:
            lines = yolo_lines(row.detections, row.image, card.categories, joints)
            files[f"{LABELS}/{shortened(stems[row.file], '.txt')}"] = lines.encode()
    folder.write_files(files)


class Format(NamedTuple):
    write: Callable[[OutputFolder, Card, Options], None]
    files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()


FORMATS = {
    "jsonl": Format(lambda *_: None),  # always written
    "coco": Format(write_coco, (COCO,)),
    "csv": Format(write_csv, (CSV,)),
    "mot": Format(write_mot, (), (MOT,)),
    "yolo": Format(write_yolo, (CLASSES,), (LABELS,)),
}


def choose_formats(names: Sequence[str], options: Options) -> list[Format]:
    """Each of `names` may be a comma list."""
    names = [name.strip() for name in ",".join(names).split(",") if name.strip()]
    for name in names:
        if name not in FORMATS:
            raise InputError(f"there is no format {name!r}. The formats are {', '.join(FORMATS)}")
    if "yolo" in names:
        check_tasks(options.tasks)
    return [FORMATS[name] for name in names]
