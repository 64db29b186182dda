"""Two workers and an engine that behaves as a GPU's. The tests share one server, in order."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from houghnet.models.errors import HoughNetError, InputError
from houghnet.service.connections import listen
from houghnet.service.server import default_workers
from houghnet.service.workers.rpc import SHARED_BYTES, Client, answer_calls
from tests.servers import Server, start_request, status_of, wait_for
from tests.support import ASTRONAUT, clip, encoded, essence, panning

PHOTO = ASTRONAUT.read_bytes()
FRAME = encoded(panning(ASTRONAUT, 1)[0].resize((224, 256)), "JPEG")
LIMIT = 12
STREAMS = "door", "yard"  # each worker keeps one


@pytest.fixture(scope="module")
def folder(detector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    shutil.copytree(detector.bundle.folder, folder / "bundle")
    return folder


@pytest.fixture(scope="module")
def farm(folder):
    settings = {"workers": 2, "api_key": "k", "max_requests": LIMIT, "upload_mb": 10}
    settings |= {"model": folder / "bundle", "stand_in_pause": folder / "pause"}
    with Server("--device", "cpu", module="tests.stand_in", **settings) as server:
        server.headers["Connection"] = "close"  # so each request may reach either worker
        yield server


@contextmanager
def paused(folder):
    (folder / "pause").touch()
    try:
        yield
    finally:
        (folder / "pause").unlink()


def workers(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def frame(server, stream):
    return server.post("/video", params={"size": 384, "stream": stream}, content=FRAME)


def queue(server, count, stack, path="/detect?size=384"):
    started = [start_request(server, path, len(PHOTO), PHOTO) for _ in range(count)]
    return [stack.enter_context(connection) for connection in started]


@pytest.mark.parametrize(
    ("device", "cores", "count"),
    [("cpu", 2, 1), ("cpu", 16, 1), ("cpu", 64, 4), ("cuda", 1, 1), ("cuda", 16, 12)],
)
def test_the_default_follows_the_device_and_the_cores(device, cores, count):
    assert default_workers(device, cores) == count


def echo(_, value):
    if isinstance(value, Exception):
        raise value
    return value


def test_arrays_of_any_size_and_errors_cross_whole():
    ours, theirs = socket.socketpair()
    answer_calls(theirs, None)
    rng, client, rounds = np.random.default_rng(0), Client(ours), []
    for sizes in np.exp(rng.uniform(0, np.log(1.2 * SHARED_BYTES), (20, 6))).astype(int):
        sent = [rng.integers(0, 256, size, np.uint8) for size in sizes]
        sent += [np.empty(0), sent[0][::2], rng.random((150, 70)).T]
        rounds.append((sent, client.call(echo, sent)))
    for sent, received in rounds:  # after later calls have used the same memory
        assert all(map(np.array_equal, sent, received, strict=True))
    with pytest.raises(InputError, match="theirs"):
        client.call(echo, InputError("theirs"))
    with pytest.raises(RuntimeError, match="KeyError: 'ours'"):
        client.call(echo, KeyError("ours"))
    ours.close()


def test_workers_give_what_python_gives_and_maps_stay_in_the_engine(farm, detector):
    options = {"size": 384, "tasks": "masks,keypoints"}
    expected = detector(ASTRONAUT, **options)
    reply = farm.detect(PHOTO, **options).json()
    assert essence(reply["detections"]) == essence(expected.detections) != []
    assert farm.metric(r"fetched_\w*") == 0
    url = reply["detections"][0]["votes_url"] + "?format=json"
    answers = [farm.get(url).json() for _ in range(16)]
    sums = [votes["prior"] + sum(voter["vote"] for voter in votes["voters"]) for votes in answers]
    assert sums == pytest.approx([expected.votes(0).logit] * 16, abs=1e-3)
    assert farm.metric(r"fetched_hidden\w*") > farm.metric(r"fetched_stride\w*") == 0
    wait_for(lambda: farm.metric("handles") == 0)


@pytest.mark.parametrize("query", ["tile=true&tasks=masks", "augment=flip", "format=jpeg"])
def test_other_kinds_of_request_run_in_workers(farm, query):
    assert farm.post(f"/detect?size=384&{query}", content=PHOTO).status_code == 200


def test_a_stream_has_one_history_whichever_worker_gets_its_frames(farm):
    for stream in STREAMS:
        # A new size starts new tracks. A worker that missed this frame would count from 1.
        farm.post("/video", params={"size": 384, "stream": stream}, content=PHOTO)
        (track,) = {frame(farm, stream).json()["detections"][0]["track_id"] for _ in range(12)}
        assert track > 1
        assert farm.post(f"/video?stream={stream}", content=b"junk").status_code == 415
    video = clip(panning(ASTRONAUT, 3))
    *lines, last = farm.post("/video/clip?size=384", content=video).iter_lines()
    assert (len(lines), json.loads(last)) == (3, {"done": True})


def test_limits_metrics_and_batches_span_the_workers(farm, folder):
    names = "request_seconds_count{route=./detect.}", "batch_size_sum", "batch_size_count"
    before = [farm.metric(f"houghnet_{name}") for name in names]
    with ExitStack() as stack:
        with paused(folder):
            admitted = queue(farm, LIMIT, stack)
            wait_for(lambda: farm.metric("houghnet_queue_depth") == LIMIT)
            assert {status_of(connection) for connection in queue(farm, 8, stack)} == {429}
        assert {status_of(connection) for connection in admitted} == {200}
    wait_for(lambda: farm.metric(f"houghnet_{names[0]}") == before[0] + LIMIT + 8)
    images, batches = (farm.metric(f"houghnet_{names[i]}") - before[i] for i in (1, 2))
    assert batches < images == LIMIT


def test_workers_share_the_room_for_uploads(farm):
    def ask():
        expect = "Expect: 100-continue\r\n"
        return status_of(start_request(farm, "/detect", 2_000_000, headers=expect))

    assert ask() == 100
    with start_request(farm, "/detect", 9_500_000, bytes(9_000_000)):
        wait_for(lambda: ask() == 429)
        assert {ask() for _ in range(12)} == {429}
    wait_for(lambda: ask() == 100)


def test_clients_that_leave_are_dropped_from_the_engines_queue(farm, folder):
    before = farm.metric("houghnet_batch_size_sum")
    with paused(folder):
        with ExitStack() as stack:
            queue(farm, 1, stack)
            wait_for(lambda: farm.metric("houghnet_batch_size_sum") == before + 1)
            queue(farm, 5, stack)
            wait_for(lambda: farm.metric("waiting") == 5)
        wait_for(lambda: farm.metric("abandoned") == 5)
    wait_for(lambda: farm.metric("houghnet_queue_depth") == farm.metric("handles") == 0)
    assert farm.metric("houghnet_batch_size_sum") == before + 1


def test_a_reload_and_a_rollback_reach_every_worker(farm, folder):
    def versions():
        return {farm.get("/models").json()[0]["version"] for _ in range(16)}

    (model,), manifest = farm.get("/models").json(), folder / "bundle" / "bundle.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": "second"}))
    assert farm.post(f"/models/{model['name']}/reload").json()["version"] == "second"
    assert versions() == {"second"}
    assert farm.detect(PHOTO, size=384).json()["model"]["version"] == "second"
    shutil.rmtree(folder / "bundle")  # a worker must need nothing from there
    assert farm.post(f"/models/{model['name']}/reload").status_code == 422
    assert farm.post(f"/models/{model['name']}/rollback").status_code == 200
    assert versions() == {model["version"]}
    wait_for(lambda: farm.metric("runtimes") == 1)


def test_a_dead_worker_is_replaced_and_what_it_held_is_freed(farm, folder):
    votes = farm.detect(PHOTO, size=384).json()["detections"][0]["votes_url"]
    with ExitStack() as stack, paused(folder):
        queue(farm, LIMIT, stack)
        wait_for(lambda: farm.metric("waiting") >= LIMIT // 2)
        workers(farm)[0].kill()
        wait_for(lambda: "replacing a worker" in farm.log)
    wait_for(lambda: farm.metric("houghnet_queue_depth") == farm.metric("handles") == 0)
    assert {frame(farm, stream).status_code for stream in STREAMS * 6} == {200}
    assert farm.get(votes).status_code == 200
    assert len(workers(farm)) == 2


def test_a_second_server_cannot_share_the_port(farm):
    with pytest.raises(HoughNetError, match="cannot listen"):
        listen("127.0.0.1", farm.port, 2)


def test_sigterm_answers_all_that_was_accepted_and_leaves_nothing(farm, folder):
    def refused():
        try:
            return not farm.get("/health/live")
        except httpx.TransportError as error:
            return isinstance(error, httpx.ConnectError)

    children = workers(farm)
    metrics = Path(children[0].environ()["PROMETHEUS_MULTIPROC_DIR"])
    with ThreadPoolExecutor(8) as pool, paused(folder):
        replies = [pool.submit(frame, farm, stream) for stream in STREAMS * 2]
        replies += [pool.submit(farm.detect, PHOTO, size=384) for _ in range(4)]
        wait_for(lambda: farm.metric("houghnet_queue_depth") == 8)
        farm.process.terminate()
        wait_for(refused)
    assert {reply.result().status_code for reply in replies} == {200}
    assert farm.process.wait(30) == -signal.SIGTERM
    assert not metrics.exists()
    assert not any(child.is_running() for child in children)
    assert "Traceback" not in farm.log
