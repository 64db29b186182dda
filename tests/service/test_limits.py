"""One server with every limit set low."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from houghnet.models.spec.names import DEFAULT_MODEL
from tests.servers import Server, in_process, start_request, status_of, wait_for
from tests.support import ASTRONAUT, CAT, clip, panning


@pytest.fixture(scope="module")
def tight(detector):
    limits = {"max_image_mb": 1, "max_clip_mb": 50, "upload_mb": 60, "upload_seconds": 2}
    with Server(
        max_requests=8, max_clips=1, votes_seconds=2, votes_mb=5, api_key="k", **limits
    ) as running:
        yield running


def test_a_large_upload_is_refused_before_it_is_sent_or_as_it_arrives(tight):
    assert status_of(start_request(tight, "/detect", 5_000_000)) == 413
    chunked = tight.post("/detect", content=(bytes(100_000) for _ in range(30)))
    assert (chunked.status_code, "limit of 1 MB" in chunked.json()["detail"]) == (413, True)


def test_a_stalled_upload_is_cut_off_and_takes_no_room(tight):
    stalled = [start_request(tight, "/detect", 1000, bytes(10)) for _ in range(500)]
    assert tight.detect(CAT, size=384).status_code == 200
    assert {status_of(connection) for connection in stalled} == {408}


def test_a_connection_whose_headers_do_not_come_is_closed(tight):
    silent, halfway, reused = (
        socket.create_connection(("127.0.0.1", tight.port), timeout=20) for _ in range(3)
    )
    with silent, halfway, reused, start_request(tight, "/detect", 5_000_000) as refused:
        reused.sendall(b"GET /health/live HTTP/1.1\r\nHost: test\r\n\r\n")
        assert b" 200 " in reused.recv(4096)
        assert b" 413 " in refused.recv(4096)
        for connection in (halfway, reused, refused):
            connection.sendall(b"POST /detect HTTP/1.1\r\nHo")
        for connection in (silent, halfway, reused, refused):
            while connection.recv(4096):  # which raises if the server leaves it open
                pass


def test_uploads_share_one_disk_budget(tight):
    with start_request(tight, "/video/clip", 49_000_000, bytes(45_000_000)):
        assert status_of(start_request(tight, "/video/clip", 30_000_000)) == 429
    wait_for(lambda: tight.post("/video/clip", content=bytes(30_000_000)).status_code == 415)


def test_a_flood_gets_answers_or_a_time_to_retry_while_health_answers(tight):
    with ThreadPoolExecutor(30) as pool:
        replies = [pool.submit(tight.detect, CAT, size=384) for _ in range(30)]
        wait_for(lambda: tight.metric("houghnet_queue_depth") > 0)
        assert tight.get("/health/live").status_code == 200
    outcomes = {(r.result().status_code, "retry-after" in r.result().headers) for r in replies}
    assert outcomes == {(200, False), (429, True)}


def test_clients_that_leave_cost_no_inference(tight):
    before, data = tight.metric("houghnet_batch_size_sum"), CAT.read_bytes()
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(start_request(tight, "/detect", len(data), data))
        wait_for(lambda: tight.metric("houghnet_queue_depth") > 0)
    wait_for(lambda: tight.metric("houghnet_queue_depth") == 0)
    assert tight.metric("houghnet_batch_size_sum") - before < 8


def test_a_long_clip_starves_nobody_and_ends_when_its_client_leaves(tight):
    video = clip(panning(ASTRONAUT, 1) * 600)
    with tight.stream("POST", "/video/clip?size=384", content=video) as reply:
        lines = reply.iter_lines()
        assert '"frame":0' in next(lines)
        assert tight.detect(CAT, size=384).status_code == 200
        assert tight.post("/video/clip", content=video).status_code == 429
    wait_for(lambda: tight.post("/video/clip", content=b"x").status_code == 415, 20)


def test_votes_go_when_the_budget_or_their_time_runs_out(tight):
    old, new = (tight.detect(ASTRONAUT).json()["detections"][0]["votes_url"] for _ in range(2))
    assert [tight.get(url).status_code for url in (old, new)] == [404, 200]
    time.sleep(2.1)
    assert "has expired" in tight.get(new).json()["detail"]


def test_the_key_guards_images_and_results_but_not_health(tight):
    with httpx.Client(base_url=tight.url, headers={"Authorization": "Bearer wrong"}) as stranger:
        paths = [
            "/detect",
            "/video",
            "/video/clip",
            "/v1/vision/detection",
            f"/models/{DEFAULT_MODEL}/reload",
        ]
        for path in [*paths, f"/v2/models/{DEFAULT_MODEL}/infer"]:
            assert stranger.post(path, content=CAT.read_bytes()).status_code == 401
        assert stranger.get("/votes/" + "0" * 32).status_code == 401
        assert {stranger.get(path).status_code for path in ("/", "/health/ready", "/metrics")} == {
            200
        }


def test_a_request_past_its_deadline_is_told_so(detector):
    reply = in_process(detector, deadline_seconds=0.01).post(
        "/detect?size=384&tasks=masks", content=CAT.read_bytes()
    )
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert "deadline" in reply.json()["detail"]
