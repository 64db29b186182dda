"""Where a reply's explanation waits until somebody asks for a vote map."""

import sys
import threading
from typing import Protocol

from cachetools import TTLCache

from houghnet.models.errors import HoughNetError
from houghnet.service.settings import MEGABYTE, Settings


class VoteStoreError(HoughNetError):
    """The store cannot be reached, or has no room. Detection goes on without it."""


class VoteStore(Protocol):
    def put(self, reply_id: str, explanation: bytes) -> None: ...

    def get(self, reply_id: str) -> bytes | None: ...

    def expire(self) -> None: ...


class MemoryStore:
    def __init__(self, seconds: float, budget: int) -> None:
        self._entries: TTLCache[str, bytes] = TTLCache(budget, seconds, getsizeof=sys.getsizeof)
        self._lock = threading.Lock()

    def put(self, reply_id: str, explanation: bytes) -> None:
        if sys.getsizeof(explanation) > self._entries.maxsize:
            raise VoteStoreError("one reply's votes are larger than votes_mb")
        with self._lock:
            self._entries[reply_id] = explanation

    def get(self, reply_id: str) -> bytes | None:
        with self._lock:
            return self._entries.get(reply_id)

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
