"""What follows one request through the detector: its clock, and a way to call it off."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Trace:
    check: Callable[[], None] = lambda: None
    """Called before each costly step. It raises if nobody wants the result any more."""
    started: float = field(default_factory=time.perf_counter)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.check()
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def milliseconds(self) -> dict[str, float]:
        spent = {name: self.seconds[name] for name in ("decode", "queue", "infer")}
        spent["total"] = time.perf_counter() - self.started
        return {name: round(1000 * seconds, 2) for name, seconds in spent.items()}
