import csv
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image

from houghnet.inference.options import Options
from houghnet.inference.predict.formats import choose_formats, image_ids
from houghnet.inference.predict.output import output_folders
from houghnet.inference.predict.run import Run
from houghnet.inference.predict.sources import find_sources
from houghnet.models.errors import InputError, OutputError
from tests.support import ASTRONAUT, CAT, COFFEE, clip, houghnet, panning


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def folder(path, **photos):
    path.mkdir(parents=True, exist_ok=True)
    for stem, photo in photos.items():
        shutil.copy(photo, path / f"{stem}.jpg")
    return path


def best_labels(results):
    return {name: row["detections"][0]["label"] for name, row in results.items()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(detector, out):
    """Run into `out`, and return all its rows by name."""

    def run(source, formats="", crops=False, **options):
        options = Options(size=384, explain=False, **options)
        run = Run(find_sources([source], output_folders(out)), out)
        assert not run.detect(detector, options, choose_formats([formats], options), crops=crops)
        return {row["file"]: row for row in rows(out / "results.jsonl")}

    return run


@pytest.mark.usefixtures("detector")
def test_the_command_lists_what_it_cannot_read_and_does_the_rest(tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out"
    (photos / "deep").mkdir(parents=True)
    shutil.copy(CAT, photos / "17.jpg")
    shutil.copy(COFFEE, photos / "deep" / "[red] café.JPG")
    (photos / "broken.png").write_text("not a picture")
    (photos / "pan.mp4").write_bytes(clip(panning(ASTRONAUT, 3)))

    run = houghnet(
        "predict", photos, "--out", out, "--size", 384, "--votes", "--format", "coco,csv"
    )
    assert run.returncode == 1
    assert "broken.png: the file is not an image" in run.stderr
    assert [row["file"] for row in rows(out / "failures.jsonl")] == ["broken.png"]
    done = {row["file"]: row for row in rows(out / "results.jsonl")}
    assert list(done) == ["17.jpg", "deep/[red] café.JPG", "pan.mp4"]
    frames = rows(out / done["pan.mp4"]["results"])
    assert [frame["detections"][0]["track_id"] for frame in frames] == [1, 1, 1]
    with av.open(out / "drawn" / "pan.mp4.mp4") as drawn:
        assert len(list(drawn.decode())) == 3
    assert {"17.jpg.jpg", "17.jpg.votes0.jpg"} <= {file.name for file in (out / "drawn").iterdir()}
    first = json.loads((out / "coco.json").read_text())[0]
    assert (first["image_id"], first["category_id"]) == (17, 17)
    table = next(csv.DictReader((out / "detections.csv").open()))
    assert (table["file"], table["label"]) == ("17.jpg", "cat")
    assert float(table["x2"]) == done["17.jpg"]["detections"][0]["box"][2]


def test_a_rerun_does_only_what_is_cut_short_or_changed(predict, tmp_path, out):
    before = predict(folder(tmp_path, a=CAT, b=CAT, c=CAT), "yolo", crops=True)
    results = out / "results.jsonl"
    results.write_text(results.read_text()[:-20])
    shutil.copy(ASTRONAUT, tmp_path / "b.jpg")
    (out / "labels" / "a.txt").write_text("corrected")
    after = predict(tmp_path, "yolo", crops=True)
    assert [name for name in after if after[name]["id"] != before[name]["id"]] == ["b.jpg", "c.jpg"]
    assert best_labels(after)["b.jpg"] == "person"
    assert not list(out.glob("crops/cat/b.*"))
    assert (out / "labels" / "b.txt").read_text().startswith("0 ")
    assert (out / "labels" / "a.txt").read_text() == "corrected"
    with pytest.raises(InputError, match="other options"):
        predict(tmp_path, crops=True, threshold=0.9)


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    sources = find_sources([folder(tmp_path / name, one=CAT) for name in "aba"])
    assert [source.name for source in sources] == ["a/one.jpg", "b/one.jpg"]


def test_a_later_run_keeps_the_results_of_other_files_of_the_same_name(predict, tmp_path, out):
    first = predict(folder(tmp_path / "day1", one=CAT))
    drawing = (out / "drawn" / "one.jpg.jpg").read_bytes()
    predict(folder(tmp_path / "day2", one=ASTRONAUT))
    results = predict(folder(tmp_path / "other" / "day2", one=CAT))
    labels = {"one.jpg": "cat", "day2/one.jpg": "person", "day2-2/one.jpg": "cat"}
    assert best_labels(results) == labels
    assert results["one.jpg"] == first["one.jpg"]
    assert (out / "drawn" / "one.jpg.jpg").read_bytes() == drawing
    assert predict(tmp_path / "day2") == results
    moved = predict((tmp_path / "day1").rename(tmp_path / "archive"))
    assert [row["id"] for row in moved.values()] == [row["id"] for row in results.values()]


def test_a_later_run_keeps_the_list_of_earlier_failures(detector, tmp_path, out):
    for name in ("a.jpg", "b.jpg", "a.jpg"):
        (tmp_path / name).write_text("not a picture")
        Run(find_sources([tmp_path / name]), out).detect(detector, Options())
    assert [row["file"] for row in rows(out / "failures.jsonl")] == ["b.jpg", "a.jpg"]


def test_overlapping_runs_lose_no_row(predict, tmp_path, out):
    sources = [folder(tmp_path / name, one=CAT) for name in "abc"]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(predict, sources))
    results = rows(out / "results.jsonl")
    assert sorted(row["source"] for row in results) == [str(path / "one.jpg") for path in sources]
    assert len({row["file"] for row in results}) == 3


@pytest.mark.parametrize(
    "name",
    ["coco.json", "detections.csv", "results.jsonl", "predict.json", "labels/a.txt", "drawn/a.jpg"],
)
def test_a_file_of_the_users_is_never_overwritten(predict, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(OutputError, match=name.partition("/")[0]):
        predict(CAT, "coco,csv,yolo")
    assert (out / name).read_text() == "{}"


def test_its_own_coco_file_is_replaced_until_the_user_edits_it(predict, out):
    predict(CAT, "coco")
    predict(COFFEE, "coco")
    ids = {row["image_id"] for row in json.loads((out / "coco.json").read_text())}
    assert ids == {"cat.jpg", "coffee.jpg"}
    (out / "coco.json").write_text("[]")
    with pytest.raises(OutputError, match="would be overwritten"):
        predict(CAT, "coco")


def test_no_two_photos_share_an_image_id():
    ids = image_ids(["1.jpg", "0001.jpg", "02.jpg", "a/2.jpg"])
    assert list(ids.values()) == ["1.jpg", "0001.jpg", 2, "a/2.jpg"]


def test_any_name_that_a_file_can_have_gets_its_outputs(predict, tmp_path, out):
    stems = ["é" * 125 + "a", "é" * 125 + "b", os.fsdecode(b"caf\xe9")]
    photos = folder(tmp_path / "photos", **dict.fromkeys(stems, CAT))
    assert len(predict(photos, "coco,csv,yolo", crops=True)) == 3
    for kind in ("drawn", "labels", "crops/cat"):
        assert len(list((out / kind).iterdir())) == 3


@pytest.mark.parametrize("line", [b'{"file": "cat.j\0\xff', b"[]", b'{"file": 1}'])
def test_a_damaged_line_is_set_aside(predict, out, line):
    before = predict(CAT)
    (out / "results.jsonl").write_bytes(line + b"\n" + (out / "results.jsonl").read_bytes())
    assert predict(CAT, "coco") == before
    assert (out / "damaged.jsonl").read_bytes() == line + b"\n"


def test_yolo_text_and_crops_are_of_the_full_size_photo(predict, tmp_path, out):
    Image.open(ASTRONAUT).resize((1344, 1536)).save(tmp_path / "large.jpg")
    (row,) = predict(tmp_path / "large.jpg", "yolo", crops=True).values()
    x1, y1, x2, y2 = row["detections"][0]["box"]
    number, *box = np.loadtxt(out / "labels" / "large.txt", ndmin=2)[0] * [1, *2 * (1344, 1536)]
    assert (out / "classes.txt").read_text().splitlines()[int(number)] == "person"
    assert box == pytest.approx([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], abs=0.01)
    crop = Image.open(out / "crops" / "person" / "large.jpg.0.jpg")
    assert crop.size == pytest.approx((x2 - x1, y2 - y1), abs=2)
