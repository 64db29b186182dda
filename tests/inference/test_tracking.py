"""The tracker, on made-up detections. Each object has a colour of its own."""

from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from houghnet.inference.preprocess.images import Photo
from houghnet.inference.video.appearance import embed
from houghnet.inference.video.tracking import Observation, Tracker, TrackerConfig

PERSON, CAR, BUS, TRUCK = range(4)


def seen(x, colour=0, label=PERSON, score=0.9):
    return Observation(np.array([x, 0, x + 50, 100], np.float32), score, label, np.eye(9)[colour])


def run(frames, interval=0.1, confirm=False):
    """Each frame's (id, label), or None for a detection that is not reported."""
    tracker, results = Tracker(count(1), 0.3, TrackerConfig()), []
    for frame in frames:
        tracks = tracker.update(frame, interval, confirm)
        results.append(
            [(t.id, t.label) if (t := tracks.get(r)) else None for r in range(len(frame))]
        )
    return results


def test_two_who_change_places_while_hidden_keep_their_ids():
    *_, last = run([[seen(0), seen(70, 1)]] * 5 + [[]] * 15 + [[seen(70), seen(0, 1)]])
    assert last == [(1, PERSON), (2, PERSON)]


@pytest.mark.parametrize(("x", "colour", "gap"), [(0, 1, 15), (900, 0, 2), (0, 0, 100)])
def test_a_stranger_a_distant_twin_or_a_late_one_gets_a_new_id(x, colour, gap):
    *_, last = run([[seen(0)]] * 3 + [[]] * gap + [[seen(x, colour)]] * 5)
    assert last == [(2, PERSON)]


def test_at_a_low_frame_rate_boxes_need_not_overlap():
    assert run([[seen(60 * step)] for step in range(5)], interval=1) == [[(1, PERSON)]] * 5


def test_a_flickering_label_is_one_id_and_one_label_until_it_really_changes():
    labels = [TRUCK, TRUCK, BUS, TRUCK, BUS, CAR, TRUCK] + [BUS] * 30
    results = [row for (row,) in run([[seen(n, label=label)] for n, label in enumerate(labels)])]
    assert results[:8] == [(1, TRUCK)] * 8
    assert results[-1] == (1, BUS)
    assert sorted(results, reverse=True) == results


def test_one_box_is_not_both_a_car_and_a_truck():
    frames = [
        [seen(0, label=a), seen(1, label=b, score=0.8)] for a, b in [(CAR, TRUCK), (TRUCK, CAR)]
    ]
    assert run(frames * 4) == [[(1, CAR), None]] * 8


def test_another_class_nearby_does_not_take_a_lost_track():
    *_, last = run([[seen(0)]] * 3 + [[seen(25, label=CAR)]] * 5)
    assert last == [(2, CAR)]


def test_a_weak_detection_is_reported_if_it_stays_or_if_all_are_asked_for():
    weak = [[seen(0, score=0.4)]]
    assert run([[], *weak]) == [[], [None]]
    assert run([[], [seen(0, score=0.9)]]) == [[], [(1, PERSON)]]
    assert run([[], *weak * 30])[-1] == [(1, PERSON)]
    assert run([[], *weak], confirm=True) == run([[], *weak], interval=5) == [[], [(1, PERSON)]]


observations = st.builds(
    seen, st.integers(0, 200), st.integers(0, 2), st.integers(0, 2), st.floats(0, 1)
)


@given(st.lists(st.lists(observations, max_size=6), max_size=12), st.booleans())
def test_no_id_is_in_a_frame_twice(frames, confirm):
    for frame in run(frames, confirm=confirm):
        ids = [row[0] for row in frame if row]
        assert len(ids) == len(set(ids))


def test_embeddings_tell_a_red_coat_from_red_trousers_at_any_scale():
    pixels = np.zeros((100, 300, 3), np.uint8)
    pixels[:50, :100, 0] = pixels[50:, 100:200, 0] = 200
    pixels[:25, 200:, 0] = 190
    boxes = np.array(
        [[0, 0, 200, 200], [200, 0, 400, 200], [450, 0, 500, 98], [600, 200, 600, 200]]
    )
    coat, trousers, small_coat, _ = embeddings = embed(Photo(pixels, 600, 200), boxes)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-5)
    assert coat @ small_coat > 0.95 > 0.1 > coat @ trousers
