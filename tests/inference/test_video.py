import io

import numpy as np
import pytest
from PIL import Image, ImageFilter

from houghnet.inference import Stream
from houghnet.inference.replies import Detection
from houghnet.inference.video.clips import Clip
from houghnet.inference.video.streams import Tracks
from houghnet.models.errors import InputError, UnsupportedMediaError
from tests.support import ASTRONAUT, CAT, COFFEE, clip, essence, panning


def test_a_sharp_frame_votes_for_what_blur_has_hidden(detector):
    reference, auxiliary = panning(ASTRONAUT, 2)
    blurred = reference.filter(ImageFilter.GaussianBlur(14))
    options = {"size": 384, "threshold": 0, "classes": "person"}
    sharp, alone = (detector(frame, **options).detections[0] for frame in (reference, blurred))
    result = detector(blurred, [auxiliary], **options)
    assert alone.score < min(sharp.score, result.detections[0].score)
    votes = result.votes(0)
    assert sum(voter.vote for voter in votes.voters if voter.source == "temporal") > 0
    assert votes.prior + sum(v.vote for v in votes.voters) == pytest.approx(votes.logit, abs=1e-3)


def test_a_scene_cut_changes_nothing(detector):
    cat, other = Image.open(CAT), Image.open(COFFEE).resize(Image.open(CAT).size)
    alone, helped = (detector(cat, frames, size=384, threshold=0) for frames in ([], [other]))
    assert essence(helped.detections) == essence(alone.detections)


def test_interleaved_streams_give_what_each_gives_alone(detector):
    def run(stream, frame):
        return essence(stream(frame, size=384).detections)

    clips = panning(COFFEE, 3), panning(ASTRONAUT, 3)
    alone = [
        [run(stream, frame) for frame in frames]
        for frames in clips
        for stream in [Stream(detector)]
    ]
    a, b = Stream(detector), Stream(detector)
    together = [(run(a, x), run(b, y)) for x, y in zip(*clips, strict=True)]
    assert together == list(zip(*alone, strict=True))
    assert [frame[0]["track_id"] for frame in alone[1]] == [1, 1, 1]


def test_tracks_survive_a_gap_keep_to_their_class_and_are_never_reused():
    tracks = Tracks()

    def ids(*objects):
        found = [
            Detection(id="", label="", class_id=c, score=0.2, box=(x, 0, x + 50, 90))
            for c, x in objects
        ]
        tracks.label(found)
        return [each.track_id for each in found]

    assert ids((1, 0), (1, 200)) == [1, 2]
    assert ids() == []
    assert ids((1, 204), (2, 0), (1, 3)) == [2, 3, 1]
    tracks.restart()
    assert ids((1, 3)) == [4]


@pytest.mark.parametrize("turns", range(4))
def test_rotation_metadata_is_honoured(turns):
    upright = Image.open(CAT).resize((96, 64))
    data = clip([upright.rotate(-90 * turns, expand=True)], rotation=90 * turns)
    (frame,) = Clip(io.BytesIO(data)).frames(384)
    assert (frame.photo.width, frame.photo.height) == upright.size
    assert np.abs(frame.photo.pixels - np.asarray(upright, float)).mean() < 8


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("mpegts", "mpeg2video")],
)
def test_ordinary_containers_open_and_every_skips_frames(container, codec):
    data = clip([Image.open(CAT).resize((96, 64))] * 7, container=container, codec=codec)
    frames = [(frame.number, frame.time) for frame in Clip(io.BytesIO(data)).frames(384, every=3)]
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


def test_frames_of_different_sizes_are_refused(detector):
    with pytest.raises(InputError, match="reference is 451x300 and an auxiliary is 600x400"):
        detector(CAT, [COFFEE])
