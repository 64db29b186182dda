import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from houghnet.models.spec.names import DEFAULT_MODEL
from tests.support import (
    ASTRONAUT,
    CAT,
    COFFEE,
    SHARED,
    clip,
    encoded,
    essence,
    needs_shared,
    panning,
)


def test_http_gives_what_python_gives(server, detector):
    reply = server.detect(ASTRONAUT, size=384, tasks="boxes,masks,keypoints").json()
    assert list(reply) == ["id", "model", "image", "detections", "timing_ms"]
    assert reply["image"] == {"width": 448, "height": 512}
    assert list(reply["timing_ms"]) == ["decode", "queue", "infer", "total"]
    expected = detector(ASTRONAUT, size=384, tasks="boxes,masks,keypoints").detections
    assert essence(reply["detections"]) == essence(expected) != []


def test_a_raw_body_and_form_fields_work_too(server):
    raw = server.post("/detect?size=384&classes=cup", content=COFFEE.read_bytes())
    form = server.post(
        "/detect", data={"size": 384, "classes": "cup"}, files={"image": COFFEE.read_bytes()}
    )
    assert essence(raw.json()["detections"]) == essence(form.json()["detections"]) != []


def test_vote_maps_as_json_and_as_pictures(server):
    reply = server.detect(ASTRONAUT, size=384, tasks="keypoints").json()
    url = reply["detections"][0]["votes_url"]
    for options in ({}, {"keypoint": "left_elbow"}, {"against": "dog"}):
        votes = server.get(url, params=options | {"format": "json"}).json()
        total = votes["prior"] + sum(voter["vote"] for voter in votes["voters"])
        assert total == pytest.approx(votes["logit"], abs=1e-3)
    pictures = [server.get(path) for path in (url, f"{url}?keypoint=nose", f"/votes/{reply['id']}")]
    assert [Image.open(io.BytesIO(picture.content)).format for picture in pictures] == ["PNG"] * 3
    assert len({picture.content for picture in pictures}) == 3
    assert "left_elbow" in server.get(url, params={"keypoint": "tail"}).json()["detail"]
    assert server.get(f"/votes/{reply['id']}-99").status_code == 404


def test_a_miss_is_explained_though_nothing_was_detected(server):
    reply = server.detect(CAT, size=384, threshold=1).json()
    url, miss = f"/votes/{reply['id']}", {"label": "cat", "box": "0,0,400,300"}
    votes = server.get(url, params=miss | {"format": "json"}).json()
    total = votes["prior"] + sum(voter["vote"] for voter in votes["voters"])
    assert (reply["detections"], total) == ([], pytest.approx(votes["logit"], abs=1e-3))
    assert votes["logit"] > 0
    assert server.get(url, params=miss).headers["content-type"] == "image/png"
    for bad in ({"label": "cat"}, miss | {"box": "1,2"}, miss | {"view": "parts"}):
        assert server.get(url, params=bad).status_code == 422


def test_explain_false_keeps_nothing(server):
    reply = server.detect(CAT, size=384, explain=False).json()
    assert "votes_url" not in reply["detections"][0]
    assert server.get(f"/votes/{reply['id']}").status_code == 404


@pytest.mark.parametrize("name", ["png", "jpeg"])
def test_the_drawn_picture(server, name):
    picture = Image.open(
        io.BytesIO(server.detect(CAT, size=384, format=name, tasks="masks").content)
    )
    assert (picture.format.lower(), picture.size) == (name, (451, 300))


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"treshold": 0.5}, 422, "treshold: unknown name"),
        ({"threshold": "nan"}, 422, "threshold"),
        ({"size": 100}, 422, "384, 448, 480, 512, 576, 640, 704, 800"),
        ({"classes": "unicorn"}, 422, "no class 'unicorn'"),
        ({"tasks": "depth"}, 422, "tasks"),
        ({"image": "http://127.0.0.1/photo.jpg"}, 422, "not text or a URL"),
        ({"model": "other"}, 404, f"only {DEFAULT_MODEL}"),
    ],
)
def test_a_bad_option_is_named(server, options, status, cause):
    reply = server.detect(CAT, **options)
    assert (reply.status_code, reply.headers["content-type"]) == (
        status,
        "application/problem+json",
    )
    assert cause in reply.json()["detail"]


def test_one_bad_image_does_not_harm_seven_good_ones(server):
    files = [CAT.read_bytes()] * 3 + [b"not an image"] + [CAT.read_bytes()] * 4
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda data: server.detect(data, size=384), files))
    assert [reply.status_code for reply in replies] == [200] * 3 + [415] + [200] * 4
    assert "not an image" in replies[3].json()["detail"]


@pytest.mark.parametrize("size", [(1, 1), (30_000, 20), (20, 30_000)])
def test_extreme_shapes_get_an_answer_and_a_vote_map(server, size):
    image = encoded(Image.open(CAT).resize(size))
    reply = server.detect(
        image, size=384, threshold=0, max_detections=3, tasks="masks,keypoints"
    ).json()
    assert tuple(reply["image"].values()) == size
    for path in [f"/votes/{reply['id']}", *(found["votes_url"] for found in reply["detections"])]:
        assert server.get(path).status_code == 200
    assert server.detect(image, size=384, threshold=0, format="png").status_code == 200


@needs_shared
def test_every_ordinary_file_is_accepted(server):
    files = [f for f in (SHARED / "data" / "formats").glob("*/*") if "LICENSE" not in f.name]
    files = [file for file in files if file.suffix != ".README"]
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda file: server.detect(file, size=384, explain=False), files)
        refused = {
            f.name: r.text for f, r in zip(files, replies, strict=True) if r.status_code != 200
        }
    assert len(files) > 60
    assert not refused


def test_frame_pairs_and_streams(server):
    a, b, c = (encoded(frame) for frame in panning(ASTRONAUT, 3))
    files = [("reference", b), ("auxiliary", a), ("auxiliary", c)]
    best = server.post("/video?size=384", files=files).json()["detections"][0]
    voters = server.get(best["votes_url"], params={"format": "json"}).json()["voters"]
    assert {voter["source"] for voter in voters} == {"spatial", "temporal", "decoder"}

    live = [
        server.post("/video?size=384&stream=door", files={"reference": f}).json() for f in (a, b)
    ]
    assert [reply["detections"][0]["track_id"] for reply in live] == [1, 1]
    assert server.post("/video", files={"reference": a}).status_code == 422
    assert (
        server.post("/video", files={"reference": a, "auxiliary": CAT.read_bytes()}).status_code
        == 422
    )


def test_a_clip_streams_a_line_a_frame_and_each_frame_passes_once(server):
    passes = server.metric("houghnet_batch_size_sum")
    reply = server.post(
        "/video/clip?size=384&every=2", files={"video": clip(panning(ASTRONAUT, 5))}
    )
    *frames, last = map(json.loads, reply.iter_lines())
    assert last == {"done": True}
    assert [(frame["frame"], frame["time"]) for frame in frames] == [(0, 0), (2, 0.2), (4, 0.4)]
    assert [frame["detections"][0]["track_id"] for frame in frames] == [1, 1, 1]
    assert "votes_url" not in frames[0]["detections"][0]
    assert server.metric("houghnet_batch_size_sum") == passes + 3
    assert server.post("/video/clip", content=CAT.read_bytes()).status_code == 415


def test_logs_have_request_ids_and_nothing_of_the_image(server):
    headers, files = {"X-Request-ID": "mine-1"}, {"image": ("secret.jpg", CAT.read_bytes())}
    reply = server.post("/detect?size=384", files=files, headers=headers)
    server.get(reply.json()["detections"][0]["votes_url"])
    assert reply.headers["x-request-id"] == "mine-1"
    (line,) = (json.loads(line) for line in server.log.splitlines() if "mine-1" in line)
    assert (line["route"], line["status"]) == ("/detect", 200)
    assert "secret" not in server.log
    assert reply.json()["id"] not in server.log
