import os
import signal

import httpx
import pytest
import ray
from ray import serve

from houghnet.models.errors import HoughNetError
from houghnet.service.ray_serve import build
from tests.servers import free_port, needs_redis, redis_server, wait_for
from tests.support import CAT, slow


def test_replicas_need_redis():
    with pytest.raises(HoughNetError, match="HOUGHNET_REDIS_URL"):
        build({"max_replicas": 2})


@needs_redis
@slow
def test_two_replicas_share_votes_and_survive_the_loss_of_one(detector, monkeypatch, tmp_path):
    # Without a cluster file, Ray asks cloud metadata addresses where it is, statistics on or off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    port = free_port()
    with (
        redis_server() as (url, _),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        monkeypatch.setenv("HOUGHNET_REDIS_URL", url)
        ray.init(
            num_cpus=2,
            include_dashboard=False,
            object_store_memory=200_000_000,
            _node_ip_address="127.0.0.1",
        )
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            serve.run(build({"min_replicas": 2, "max_replicas": 2, "gpus": 0, "cpus": 0.5}))

            def detect():
                return client.post("/detect?size=384", content=CAT.read_bytes())

            votes = detect().json()["detections"][0]["votes_url"]
            # Requests are spread at random, so both replicas answer some of these.
            assert {client.get(f"{votes}?format=json").status_code for _ in range(30)} == {200}
            assert client.post("/video?stream=a", content=CAT.read_bytes()).status_code == 409

            actors = ray._private.state.actors().values()
            victim, _ = (
                actor["Pid"] for actor in actors if "ServeReplica" in actor["ActorClassName"]
            )
            os.kill(victim, signal.SIGKILL)
            wait_for(lambda: detect().status_code == 200)
            assert {client.get(f"{votes}?format=json").status_code for _ in range(10)} == {200}
        finally:
            serve.shutdown()
            ray.shutdown()
