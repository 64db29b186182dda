"""Votes in Redis or Valkey, which any replica can read. The server's `maxmemory` is the budget."""

from typing import cast

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from houghnet.inference.explain.explanation import completed
from houghnet.inference.runtime.bundle import Arrays
from houghnet.service.stores.votes import VoteStoreError

TIMEOUT_SECONDS = 0.5


class RedisStore:
    def __init__(self, url: str, seconds: int) -> None:
        self._seconds = seconds
        self._redis = redis.Redis.from_url(
            url,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),  # once, for a stale connection
        )

    def put(self, reply_id: str, explanation: bytes, deferred: Arrays) -> None:
        explanation = completed(explanation, deferred)
        try:
            self._redis.set(f"houghnet:votes:{reply_id}", explanation, ex=self._seconds)
        except redis.RedisError as error:
            raise VoteStoreError(type(error).__name__) from error  # its text may quote the key

    def get(self, reply_id: str) -> bytes | None:
        try:
            return cast("bytes | None", self._redis.get(f"houghnet:votes:{reply_id}"))
        except redis.RedisError as error:
            raise VoteStoreError(type(error).__name__) from error

    def expire(self) -> None:
        """Redis does."""
