"""The server's own work: what is left to feed a GPU."""

from pathlib import Path

import psutil

from benchmarks.common import post_all
from houghnet.inference.preprocess.images import find_files, upright_size
from tests.servers import Server


def overhead(images: Path, workers: int = 2, count: int = 600, batch_ms: float = 1) -> None:
    """CPU time for a 640x480 JPEG in the engine process and in the workers.

    The engine is a stand-in that sleeps for `batch_ms`. A slow one shows what a queue costs.
    """
    photos = [file.read_bytes() for file in find_files(images) if upright_size(file) == (640, 480)]
    settings = {"device": "cpu", "workers": workers, "stand_in_ms": batch_ms}
    with Server(module="tests.stand_in", **settings) as server:
        engine = psutil.Process(server.process.pid)

        def milliseconds(processes: list[psutil.Process]) -> float:
            return 1000 * sum(sum(process.cpu_times()[:2]) for process in processes)

        for query in ("", "?explain=false"):
            requests = [
                (f"{server.url}/detect{query}", photos[i % len(photos)]) for i in range(count)
            ]
            post_all(requests, 64)  # which also fills the vote store
            for clients in (1, 8, 64):
                groups = [engine], engine.children()
                before = [milliseconds(group) for group in groups]
                replies, seconds = post_all(requests, clients)
                assert {reply.status for reply in replies} == {200}
                inside, outside = (
                    (milliseconds(group) - start) / count
                    for group, start in zip(groups, before, strict=True)
                )
                print(
                    f"/detect{query:<15} {clients:>2} clients: {inside:.2f} ms of CPU in the engine"
                    f" process, {outside:.2f} ms in workers, {count / seconds:.0f} images/s"
                )
