"""A load generator in several processes, for servers that one Python process cannot keep busy."""

import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import cycle
from typing import NamedTuple

HEADERS = {"Content-Type": "multipart/form-data; boundary=next-part"}
OPENING = b'--next-part\r\nContent-Disposition: form-data; name="image"; filename="image"\r\n\r\n'
CLIENTS_A_PROCESS = 32


class Load(NamedTuple):
    rate: float
    waits: list[float]
    """In seconds, sorted."""
    refused: int
    """Replies other than 200, which are in neither of those."""
    busy: float
    """The share of a core that the busiest process used. Near 1, it was the limit."""

    def __str__(self) -> str:
        p50, p99 = (1000 * (self.waits or [0])[int(len(self.waits) * q)] for q in (0.5, 0.99))
        return (
            f"{self.rate:7.1f} images/s  p50 {p50:4.0f} ms  p99 {p99:4.0f} ms"
            f"  {self.refused} refused  load generator {self.busy:.0%} busy"
        )


def press(
    port: int, path: str, photos: Sequence[bytes], clients: int, warm_up: float, seconds: float
) -> Load:
    """Each client posts as soon as it is answered. Replies count once `warm_up` has passed."""
    processes, start = -(-clients // CLIENTS_A_PROCESS), time.time() + warm_up
    arguments = port, path, photos, clients // processes, start, start + seconds
    with ProcessPoolExecutor(processes) as pool:
        running = [pool.submit(_press, *arguments) for _ in range(processes)]
    replies = [reply for each in running for reply in each.result()[0]]
    waits = sorted(wait for status, wait in replies if status == 200)
    busy = max(each.result()[1] for each in running) / (warm_up + seconds)
    return Load(len(waits) / seconds, waits, len(replies) - len(waits), busy)


def _press(
    port: int, path: str, photos: Sequence[bytes], clients: int, start: float, stop: float
) -> tuple[list[tuple[int, float]], float]:
    bodies = cycle([OPENING + photo + b"\r\n--next-part--\r\n" for photo in photos])
    replies = []

    def client(_: int) -> None:
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        while (sent := time.time()) < stop:
            connection.request("POST", path, next(bodies), HEADERS)
            with connection.getresponse() as reply:
                reply.read()
            if start <= (now := time.time()) < stop:
                replies.append((reply.status, now - sent))
        connection.close()

    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(client, range(clients)))
    return replies, time.process_time()
