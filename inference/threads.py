"""A threaded map that keeps order and reads only a little ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def threaded_map[In, Out](
    function: Callable[[In], Out], items: Iterable[In], threads: int
) -> Iterator[Out]:
    """If `items` fails, the results of the items before the failure still come first."""
    pending: deque[Future[Out]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for future in _submitted(pool, function, items):
            pending.append(future)
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _submitted[In, Out](
    pool: ThreadPoolExecutor, function: Callable[[In], Out], items: Iterable[In]
) -> Iterator[Future[Out]]:
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[Out] = Future()
        failed.set_exception(error)
        yield failed
