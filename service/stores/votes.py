"""Where a reply's explanation waits until somebody asks for a vote map."""

import sys
import threading
from typing import NamedTuple, Protocol

from cachetools import TTLCache

from houghnet.inference.explain.explanation import completed
from houghnet.inference.runtime.bundle import Arrays
from houghnet.models.errors import HoughNetError
from houghnet.service.settings import MEGABYTE, Settings


class VoteStoreError(HoughNetError):
    """The store cannot be reached, or has no room. Detection goes on without it."""


class VoteStore(Protocol):
    def put(self, reply_id: str, explanation: bytes, deferred: Arrays) -> None: ...

    def get(self, reply_id: str) -> bytes | None: ...

    def expire(self) -> None: ...


class _Entry(NamedTuple):
    explanation: bytes
    deferred: Arrays

    def size(self) -> int:
        return sys.getsizeof(self.explanation) + sum(x.nbytes for x in self.deferred.values())


class MemoryStore:
    """Maps that are on a GPU stay there, within the same budget, as few are ever asked for."""

    def __init__(self, seconds: float, budget: int) -> None:
        self._entries: TTLCache[str, _Entry] = TTLCache(budget, seconds, getsizeof=_Entry.size)
        self._lock = threading.Lock()

    def put(self, reply_id: str, explanation: bytes, deferred: Arrays) -> None:
        # A slice would keep its whole batch alive.
        entry = _Entry(explanation, {name: values.copy() for name, values in deferred.items()})
        if entry.size() > self._entries.maxsize:
            raise VoteStoreError("one reply's votes are larger than votes_mb")
        with self._lock:
            self._entries[reply_id] = entry

    def get(self, reply_id: str) -> bytes | None:
        with self._lock:
            entry = self._entries.get(reply_id)
        return None if entry is None else completed(*entry)

    def expire(self) -> None:
        with self._lock:
            self._entries.expire()


def open_vote_store(settings: Settings) -> VoteStore:
    if settings.redis_url is None:
        return MemoryStore(settings.votes_seconds, settings.votes_mb * MEGABYTE)
    try:
        from houghnet.service.stores.redis import RedisStore

        return RedisStore(settings.redis_url.get_secret_value(), settings.votes_seconds)
    except ImportError:
        raise HoughNetError("redis_url needs the `redis` extra: pip install '.[redis]'") from None
    except ValueError as error:
        raise HoughNetError(f"redis_url: {error}") from None
