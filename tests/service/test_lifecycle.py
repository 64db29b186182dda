import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from houghnet.models.spec.names import DEFAULT_MODEL
from tests.servers import Server, in_process, needs_redis, redis_server, wait_for
from tests.support import CAT, houghnet, needs_no_gpu, rehash


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_reload_rollback_and_sigterm_lose_no_request(detector, tmp_path):
    bundle = shutil.copytree(detector.bundle.folder, tmp_path / "bundle")
    edit(bundle / "card.json", name="mine", size=384)
    rehash(bundle)
    with Server("--model", bundle, "--model", DEFAULT_MODEL, api_key="k", wait=False) as server:
        server.wait("live")
        assert server.get("/health/ready").status_code == server.detect(CAT).status_code == 503
        server.wait("ready")
        assert [model["name"] for model in server.get("/models").json()] == ["mine", DEFAULT_MODEL]
        first = server.detect(CAT).json()

        edit(bundle / "bundle.json", version="second")
        with ThreadPoolExecutor(3) as pool:
            reloading = pool.submit(server.post, "/models/mine/reload")

            def hammer(_):
                statuses = set()
                while not reloading.done():
                    statuses.add(server.detect(CAT, explain=False).status_code)
                return statuses

            assert list(pool.map(hammer, range(2))) == [{200}, {200}]
        assert server.detect(CAT).json()["model"] == {"name": "mine", "version": "second"}
        assert server.get(first["detections"][0]["votes_url"]).status_code == 200

        (bundle / "detect.onnx").write_bytes(b"damaged")
        assert (
            "detect.onnx is missing or damaged"
            in server.post("/models/mine/reload").json()["detail"]
        )
        assert server.detect(CAT).json()["model"]["version"] == "second"
        assert server.post("/models/mine/rollback").json()["version"] == first["model"]["version"]

        with ThreadPoolExecutor(10) as pool:
            replies = [pool.submit(server.detect, CAT, size=512) for _ in range(10)]
            wait_for(
                lambda: server.metric("houghnet_queue_depth") + sum(r.done() for r in replies) >= 10
            )
            server.process.terminate()
        assert {reply.result().status_code for reply in replies} == {200}
        assert server.process.wait(30) == -signal.SIGTERM


def test_without_a_key_nobody_can_reload(server):
    assert server.post(f"/models/{DEFAULT_MODEL}/reload").status_code == 403


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "nowhere"], "neither a shipped model"),
        (["--port", "70000"], "bad setting: port"),
        pytest.param(["--device", "cuda"], "cannot use the device cuda", marks=needs_no_gpu),
        pytest.param(
            ["--device", "tensorrt"], "cannot use the device tensorrt", marks=needs_no_gpu
        ),
    ],
)
def test_a_bad_start_gives_its_cause_and_no_traceback(arguments, cause):
    run = houghnet("serve", "--port", 0, *arguments, timeout=60)
    assert (run.returncode, cause in run.stderr, "Traceback" in run.stderr) == (1, True, False)


@needs_redis
def test_detection_answers_when_redis_is_down(detector):
    with redis_server() as (url, redis), in_process(detector, redis_url=url) as app:

        def best():
            return app.post("/detect?size=384", content=CAT.read_bytes()).json()["detections"][0]

        votes = best()["votes_url"]
        assert app.get(votes).status_code == 200
        redis.kill()
        redis.wait()
        assert "votes_url" not in best()
        assert app.get(votes).status_code == 503
        assert "houghnet_vote_store_errors_total 1.0" in app.get("/metrics").text
