"""Video files as they really are: turned, squeezed, damaged, cut short and joined."""

import io
import json
import re
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from houghnet.inference.options import Options
from houghnet.inference.predict.formats import choose_formats
from houghnet.inference.predict.run import Run
from houghnet.inference.predict.sources import find_sources
from houghnet.inference.video.clips import Clip
from houghnet.inference.video.writer import ClipWriter
from houghnet.models.errors import InputError, UnsupportedMediaError
from tests.support import ASTRONAUT, CAT, COFFEE, ROOT, clip, encoded, panning

SMALL = Image.open(CAT).resize((96, 64))
MOVING = [SMALL.rotate(3 * number) for number in range(30)]
CONTAINERS = [
    ("mp4", "libx264"),
    ("matroska", "libx264"),
    ("webm", "libvpx"),
    ("avi", "mpeg4"),
    ("avi", "libx264"),
    ("flv", "flv"),
]


def read(data, every=1):
    return list(Clip(io.BytesIO(data)).frames(384, every))


def with_damaged_packet(data, number):
    with av.open(io.BytesIO(data)) as file:
        start = next(p.pos for p in file.demux() if p.pts * p.time_base * 10 == number)
    return data[:start] + b"\xff" * 8 + data[start + 8 :]


def test_a_tag_that_is_not_utf_8_does_no_harm():
    data = clip(MOVING)
    assert (
        len(read(tagged := data.replace(b"VideoHandler", "Vidéo, d'été".encode("latin-1")))) == 30
    )
    assert tagged != data


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_every_display_matrix_is_honoured(turns, mirrored):
    stored = SMALL.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else SMALL
    stored = stored.rotate(-90 * turns, expand=True)
    (frame,) = read(clip([stored], rotation=90 * turns, mirrored=mirrored))
    assert (frame.photo.width, frame.photo.height) == SMALL.size
    assert np.abs(frame.photo.pixels - np.asarray(SMALL, float)).mean() < 8


@pytest.mark.parametrize(
    ("size", "aspect", "turns"), [((48, 64), 2, 0), ((96, 32), 0.5, 0), ((32, 96), 2, 1)]
)
def test_pixels_become_square(size, aspect, turns):
    stored = SMALL.rotate(-90 * turns, expand=True).resize(size)
    (frame,) = read(clip([stored], rotation=90 * turns, pixel_aspect=Fraction(aspect)))
    assert (frame.photo.width, frame.photo.height) == SMALL.size
    assert np.abs(frame.photo.pixels - np.asarray(SMALL, float)).mean() < 9


@pytest.mark.parametrize("number", [1, 8, 14])
def test_a_damaged_packet_costs_one_frame(number):
    damaged = Clip(io.BytesIO(with_damaged_packet(clip(MOVING), number)))
    frames = [(frame.number, round(frame.time * 10)) for frame in damaged.frames(384)]
    assert frames == [(n, n) for n in range(30) if n != number]
    assert damaged.warning == "1 damaged frame was skipped"


@pytest.mark.parametrize(("container", "codec"), CONTAINERS)
@pytest.mark.parametrize("share", [0.6, 0.8])
def test_a_file_that_ends_early_gives_its_frames_and_says_so(container, codec, share):
    data = clip(MOVING, container=container, codec=codec, streamable=True)
    frames = Clip(io.BytesIO(data[: int(share * len(data))])).frames(384)
    assert next(frames).number == 0
    with pytest.raises(InputError, match="ends early"):
        list(frames)


@pytest.mark.parametrize("container", ["mp4", "matroska", "flv"])
def test_sound_that_outlasts_the_picture_is_no_early_end(container):
    assert len(read(clip(MOVING[:5], container=container, silence=3))) == 5


@pytest.mark.parametrize("second_start", [0, 50, 1000])
def test_times_go_on_evenly_in_joined_streams(second_start):
    parts = [clip(MOVING[:6], container="mpegts", start=s) for s in (100, second_start, 100)]
    assert [frame.time for frame in read(b"".join(parts))] == pytest.approx(np.arange(18) / 10)


@pytest.mark.parametrize(
    ("container", "codec"),
    [*CONTAINERS, ("mpegts", "mpeg2video"), ("3gp", "mpeg4")],
)
def test_ordinary_containers_open_and_every_skips_frames(container, codec):
    data = clip(MOVING[:7], container=container, codec=codec)
    frames = [(frame.number, round(frame.time, 4)) for frame in read(data, every=3)]
    assert frames == [(0, 0), (3, 0.3), (6, 0.6)]


def test_a_playlist_cannot_make_the_decoder_read_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(clip(panning(COFFEE, 2), container="mpegts"))
    playlists = [
        "ffconcat version 1.0\nfile private.ts\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/private.ts\n#EXT-X-ENDLIST\n",
    ]
    for playlist in playlists:
        with pytest.raises(UnsupportedMediaError):
            Clip(io.BytesIO(playlist.encode()))


def test_a_drawn_clip_keeps_times_and_has_its_name_only_when_whole(tmp_path):
    def write(name, interrupt):
        with ClipWriter(tmp_path / name, Fraction(10)) as writer:
            for time in (0, 0.1, 0.5):
                writer.add(SMALL.resize((95, 63)), time)
            assert not (tmp_path / name).exists()
            if interrupt:
                raise KeyboardInterrupt

    write("whole.mp4", interrupt=False)
    with pytest.raises(KeyboardInterrupt):
        write("interrupted.mp4", interrupt=True)
    assert [file.name for file in tmp_path.iterdir()] == ["whole.mp4"]
    assert [frame.time for frame in read((tmp_path / "whole.mp4").read_bytes())] == [0, 0.1, 0.5]


def test_a_live_recording_outlasts_an_error_and_an_outage_of_days(tmp_path):
    with suppress(OSError), ClipWriter(tmp_path / "live.mp4", Fraction(10), live=True) as writer:
        for time in (0, 1.5, 200_000, 200_002):
            writer.add(SMALL, time)
        raise OSError
    times = [frame.time for frame in read((tmp_path / "live.mp4").read_bytes())]
    assert times == [0, 1.5, 3601.5, 3603.5]


def test_a_clip_is_known_by_its_content_if_its_suffix_says_nothing(tmp_path):
    (tmp_path / "camera.dat").write_bytes(clip(MOVING[:2], container="mpegts"))
    (tmp_path / "photo.dat").write_bytes(encoded(SMALL, "AVIF"))  # which FFmpeg opens too
    (tmp_path / "text.dat").write_text("neither")
    sources = find_sources(sorted(tmp_path.iterdir()))
    assert [source.is_clip for source in sources] == [True, False, False]


def test_predict_writes_mot_and_csv_and_keeps_the_frames_of_a_short_file(detector, tmp_path):
    frames, out = [frame.resize((128, 256)) for frame in panning(ASTRONAUT, 3)], tmp_path / "out"
    (tmp_path / "wide.3gp").write_bytes(clip(frames, pixel_aspect=Fraction(2)))
    short = clip(MOVING, container="matroska")
    (tmp_path / "short.mkv").write_bytes(short[: len(short) * 2 // 3])
    options = Options(size=384, classes=("person",))
    run = Run(find_sources([tmp_path / "wide.3gp"]), out)
    assert not run.detect(detector, options, choose_formats(["mot,csv"], options), every=2)
    lines = (out / "clips" / "wide.3gp.jsonl").read_text().splitlines()
    x1, y1, x2, y2 = (found := json.loads(lines[1])["detections"][0])["box"]
    mot = np.loadtxt(out / "mot" / "wide.txt", delimiter=",")
    assert mot[0, :2].tolist() == [1, 1]
    expected = [3, 1, x1, y1, x2 - x1, y2 - y1, found["score"], -1, -1, -1]
    assert mot[mot[:, 0] == 3][0] == pytest.approx(expected, abs=0.01)
    assert "\nwide.3gp,2,0.2,1,person,1," in (out / "detections.csv").read_text()
    assert read((out / "drawn" / "wide.3gp.mp4").read_bytes())[0].photo.pixels.shape == (
        256,
        256,
        3,
    )

    out = tmp_path / "short"
    (cause,) = (
        Run(find_sources([tmp_path / "short.mkv"]), out)
        .detect(detector, options, every=99)
        .values()
    )
    assert "ends early" in cause
    assert len(read((out / "drawn" / "short.mkv.mp4").read_bytes())) == 1


def test_the_documented_examples_run(tmp_path, monkeypatch, capsys, detector):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/video.md").read_text(), re.DOTALL)
    (tmp_path / "export").symlink_to(ROOT / "export")
    (tmp_path / "clip.mp4").write_bytes(clip(panning(ASTRONAUT, 2)))
    monkeypatch.chdir(tmp_path)
    exec(example.replace("Detector()", "detector"), {"detector": detector})
    assert capsys.readouterr().out.startswith("0 0.0 [1")


def test_the_last_line_of_a_reply_says_what_was_lost(server):
    def last_line(data):
        reply = server.post("/video/clip?size=384&every=99", content=data)
        return json.loads(reply.text.splitlines()[-1])

    warning = {"skipped_frames": 1, "warning": "1 damaged frame was skipped"}
    assert last_line(with_damaged_packet(clip(MOVING), 8)) == {"done": True} | warning
    whole = clip(MOVING, container="matroska")
    assert list(last_line(whole[: len(whole) * 2 // 3])) == ["error"]
