from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from houghnet.inference import Stream
from houghnet.inference.forward_pass import sigmoid
from houghnet.inference.video import scenes
from houghnet.models.errors import InputError
from tests.support import ASTRONAUT, CAT, COFFEE, essence, panning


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


def test_frames_of_different_sizes_are_refused(detector):
    with pytest.raises(InputError, match="reference is 451x300 and an auxiliary is 600x400"):
        detector(CAT, [COFFEE])


def person_ids(detector, frames):
    stream = Stream(detector)
    results = [stream(frame, size=384, classes="person", explain=False) for frame in frames]
    return [result.detections[0].track_id if result.detections else None for result in results]


def test_a_white_frame_keeps_ids_and_a_cut_replaces_them(detector):
    photo = Image.open(ASTRONAUT)
    white, mirrored = Image.new("RGB", photo.size, "white"), ImageOps.mirror(photo)
    first, _, after_white, after_cut = person_ids(detector, [photo, white, photo, mirrored])
    assert first == after_white == 1
    assert after_cut > 1


def test_a_passer_by_or_a_pan_is_no_cut_and_a_shared_caption_does_not_hide_one():
    def thumbnails(*photos):
        for photo in photos:
            ImageDraw.Draw(photo).text((8, 4), "2027-01-04 12:00:03 DOOR", font_size=22)
        return [scenes.thumbnail(np.asarray(photo)) for photo in photos]

    astronaut, cat, coffee = (Image.open(p).resize((480, 360)) for p in (ASTRONAUT, CAT, COFFEE))
    passed = astronaut.copy()
    passed.paste(cat.crop((0, 0, 290, 360)), (190, 0))
    assert scenes.share_background(*thumbnails(astronaut, passed))
    left, right = (astronaut.crop((x, 0, x + 380, 360)) for x in (0, 100))
    assert scenes.share_background(*thumbnails(left, right))
    for pair in combinations((astronaut, cat, coffee, Image.new("RGB", cat.size)), 2):
        assert not scenes.share_background(*thumbnails(*pair))


@pytest.mark.parametrize("size", [(1, 1), (3000, 20), (20, 20)])
def test_frames_of_extreme_shapes_are_tracked(detector, size):
    stream = Stream(detector)
    for photo in (CAT, COFFEE):
        result = stream(Image.open(photo).resize(size), size=384, threshold=0)
        assert all(detection.track_id for detection in result.detections)


def test_votes_are_those_of_the_detections_that_a_stream_returns(detector):
    result = Stream(detector)(COFFEE, size=384, threshold=0.02)
    assert len(result.detections) < len(detector(COFFEE, size=384, threshold=0.02).detections)
    for number, detection in enumerate(result.detections):
        assert sigmoid(result.votes(number).logit) == pytest.approx(detection.score, abs=1e-3)
