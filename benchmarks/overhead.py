"""The server's own work: what would be left to feed a GPU."""

from pathlib import Path

import psutil

from benchmarks.common import post_all
from houghnet.inference.preprocess.images import find_files, upright_size
from tests.servers import Server


def overhead(images: Path, count: int = 600) -> None:
    """CPU time for a 640x480 JPEG, with an engine that takes none."""
    photos = [file.read_bytes() for file in find_files(images) if upright_size(file) == (640, 480)]
    with Server("--device", "cpu", module="benchmarks.instant_server") as server:
        process = psutil.Process(server.process.pid)
        for query in ("", "?explain=false"):
            requests = [
                (f"{server.url}/detect{query}", photos[i % len(photos)]) for i in range(count)
            ]
            post_all(requests[:100], 8)
            for clients in (1, 8):
                before = sum(process.cpu_times()[:2])
                replies, seconds = post_all(requests, clients)
                assert {reply.status for reply in replies} == {200}
                used = sum(process.cpu_times()[:2]) - before
                print(
                    f"/detect{query:<15} {clients} clients: {1000 * used / count:.1f} ms of CPU,"
                    f" {count / seconds:.0f} images/s, on {used / seconds:.2f} cores"
                )
