"""A semaphore whose holders take different amounts."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

TRIFLE = 0.01


class Budget:
    """First come, first served. One that asks for more than there is runs alone.

    A trifling amount never waits, so thumbnails are not held up behind panoramas.
    """

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        if amount <= TRIFLE * self._total:
            yield
            return
        amount, ticket = min(amount, self._total), object()
        with self._changed:
            self._waiting.append(ticket)
            self._changed.wait_for(lambda: self._waiting[0] is ticket and self._free >= amount)
            self._waiting.popleft()
            self._free -= amount
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()
