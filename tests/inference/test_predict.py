import json
import shutil

import av
import pytest

from houghnet.inference.options import Options
from houghnet.inference.predict.folders import Prediction, find_sources
from houghnet.models.errors import InputError
from tests.support import ASTRONAUT, CAT, COFFEE, clip, houghnet, panning


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.usefixtures("detector")
def test_the_command_lists_what_it_cannot_read_and_does_the_rest(tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out"
    (photos / "deep").mkdir(parents=True)
    shutil.copy(CAT, photos / "17.jpg")
    shutil.copy(COFFEE, photos / "deep" / "[red] café.JPG")
    (photos / "broken.png").write_text("not a picture")
    (photos / "pan.mp4").write_bytes(clip(panning(ASTRONAUT, 3)))

    run = houghnet("predict", photos, "--out", out, "--size", 384, "--votes", "--format", "coco")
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


def test_a_rerun_does_only_what_is_missing_cut_short_or_changed(detector, tmp_path):
    def run(**options):
        prediction = Prediction(
            detector, Options(size=384, explain=False, **options), tmp_path / "out"
        )
        prediction.run(find_sources([tmp_path], prediction.out), lambda *_: None)
        return {row["file"]: row for row in rows(tmp_path / "out" / "results.jsonl")}

    for name in "abc":
        shutil.copy(CAT, tmp_path / f"{name}.jpg")
    before, results = run(), tmp_path / "out" / "results.jsonl"
    results.write_text(results.read_text()[:-20])
    shutil.copy(ASTRONAUT, tmp_path / "b.jpg")
    after = run()
    assert [after[name]["id"] == before[name]["id"] for name in sorted(after)] == [
        True,
        False,
        False,
    ]
    assert after["b.jpg"]["detections"][0]["label"] == "person"
    with pytest.raises(InputError, match="other options"):
        run(threshold=0.9)


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "1.jpg").touch()
    sources = find_sources([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    assert [source.name for source in sources] == ["a/1.jpg", "b/1.jpg"]
