"""Prometheus metrics."""

import os
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.multiprocess import MultiProcessCollector

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""In a process that starts with this variable, the client library counts in files there."""


class Metrics:
    """Of requests, summed over the workers."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        if SHARED_FOLDER in os.environ:
            self.registry = CollectorRegistry()
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        self.requests = Counter(
            "houghnet_requests", "Replies, errors too", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "houghnet_request_seconds",
            "Whole requests",
            ["route"],
            buckets=SECONDS,
            registry=registry,
        )
        self.stages = Histogram(
            "houghnet_stage_seconds",
            "An image's time in decode, queue and infer",
            ["model", "stage"],
            buckets=SECONDS,
            registry=registry,
        )
        self.vote_store_errors = Counter(
            "houghnet_vote_store_errors", "Replies whose votes could not be kept", registry=registry
        )


class EngineMetrics:
    """Of the process that runs the models."""

    def __init__(self, queue_depth: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.batches = Histogram(
            "houghnet_batch_size",
            "Images in each pass of the network",
            ["model"],
            buckets=(1, 2, 4, 8, 16, 32),
            registry=registry,
        )
        Gauge(
            "houghnet_queue_depth", "Requests admitted and not yet answered", registry=registry
        ).set_function(queue_depth)
