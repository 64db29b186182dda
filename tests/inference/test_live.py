"""Live sources, against a real server on loopback."""

import csv
import json
import signal
import subprocess
import sys
import time
import traceback
from contextlib import closing

import av
import cv2
import pytest
from PIL import Image

from houghnet import track
from houghnet.inference.predict.live import find_live
from houghnet.inference.video.live import LiveSource, public_name
from houghnet.models.errors import InputError
from tests.cameras import PASSWORD, Camera, shown_number
from tests.support import ASTRONAUT, clip

PICTURES = [Image.open(ASTRONAUT).resize((240, 240))]


def wait_for(condition):
    while not condition():
        time.sleep(0.02)


@pytest.mark.parametrize("path", ["mjpeg", "mpegts"])
def test_a_slow_reader_gets_the_newest_frame_and_a_restart_is_survived(path):
    said = []
    with (camera := Camera(PICTURES)):
        source = LiveSource(camera.address(path), said.append)
        frames = source.frames(384)
        first = next(frames)
        wait_for(lambda: source._waiting and source._waiting[-1].number > first.number + 20)
        assert len(source._waiting) <= (1 if path == "mjpeg" else camera.rate // 2)
        second = next(frames)
        shown = [shown_number(frame.photo.pixels) for frame in (first, second)]
        assert shown[1] - shown[0] == second.number - first.number > 20
    wait_for(lambda: said)
    restart = camera.newest()
    with camera, closing(frames):
        third = next(frames)
    assert shown_number(third.photo.pixels) >= restart
    assert third.number > second.number
    assert third.time > second.time
    name = f"http://127.0.0.1:{camera.port}"
    assert said[0].startswith(f"{name} was lost")
    assert said[1] == f"{name} is back"


def test_track_follows_a_live_source(detector):
    with Camera(PICTURES) as camera, closing(track(detector, camera.address(), size=384)) as live:
        assert [next(live)[1].detections[0].track_id for _ in range(2)] == [1, 1]


def test_a_source_that_never_worked_is_refused_without_its_password():
    def refusal(address):
        with pytest.raises(InputError) as raised:
            next(LiveSource(address, print).frames(384))
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))
        return str(raised.value)

    with Camera(PICTURES) as camera:
        assert "401 Unauthorized" in refusal(camera.address(password=f"{PASSWORD}-not"))
        assert "not an RTSP or MJPEG stream" in refusal(camera.address("index.html"))
    assert "Connection refused" in refusal(camera.address().replace("http", "RTSP"))
    assert "an address starts with" in refusal(camera.address().replace("http", "rtps"))


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://admin:pw@cam.local:554/a", "rtsp://cam.local:554"),
        ("rtsp://admin:p@w/x#y@[::1]/a", "rtsp://[::1]"),
        ("rtsp://cam/user=admin_password=pw_channel=1", "rtsp://cam"),
        ("http://cam?user=admin&pwd=pw", "http://cam"),
        ("http://cam/video?user=admin&pwd=p@w", "http://..."),
        ("rtsp://admin:pw", "rtsp://..."),
        (0, "camera 0"),
    ],
)
def test_only_the_host_is_ever_shown(address, name):
    assert public_name(address) == name


def test_a_number_is_a_camera_unless_it_is_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    assert find_live(["1"], print) is None
    with pytest.raises(InputError, match="alone"):
        find_live(["1", "0"], print)
    (tmp_path / "0.mp4").write_bytes(clip([Image.new("RGB", (64, 48), "red")] * 100))
    capture = cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda number: capture(f"{number}.mp4"))
    with closing(find_live(["0"], print).frames(384)) as frames:
        assert next(frames).photo.pixels[0, 0].tolist() == pytest.approx([255, 0, 0], abs=5)
    with pytest.raises(InputError, match="camera 2 cannot be read: there is no such camera"):
        next(find_live(["2"], print).frames(384))


@pytest.mark.usefixtures("detector")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_command_leaves_whole_files_and_no_password(tmp_path, stop):
    def lines():
        return [line for f in tmp_path.glob("clips/*") for line in f.read_text().splitlines()]

    with Camera(PICTURES) as camera:
        command = [sys.executable, "-m", "houghnet.cli", "predict", camera.address(), "--out"]
        command += [tmp_path, "--size", "384", "--device", "cpu", "--format", "mot,csv"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
            wait_for(lambda: len(lines()) >= 3 or run.poll() is not None)
            run.send_signal(stop)
            _, printed = run.communicate()
    assert run.returncode == 0, printed
    frames = [json.loads(line) for line in lines()]
    assert json.loads((tmp_path / "results.jsonl").read_text())["frames"] == len(frames)
    (drawn,), (mot,), (table,) = (tmp_path.glob(f"{kind}/*") for kind in ("drawn", "mot", "csv"))
    with av.open(drawn) as video:
        times = [frame.time for frame in video.decode()]
    assert times == pytest.approx([frame["time"] for frame in frames], abs=1e-3)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert (
        len(rows) == len(mot.read_text().splitlines()) == sum(len(f["detections"]) for f in frames)
    )
    assert (rows[0]["label"], rows[0]["track_id"]) == ("person", "1")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert PASSWORD not in printed + "".join(f"{path}{path.read_bytes()}" for path in files)
