"""What each process of a server sets up as it starts."""

import ctypes
import platform
import sys

from houghnet.service.observability import configure_logs

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


def prepare_process() -> None:
    configure_logs()
    if sys.platform == "linux":
        import resource

        # The usual soft limit lets a thousand idle connections shut everybody else out.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # By default each thread has a heap, which keeps the largest image that it ever decoded.
    _mallopt(M_ARENA_MAX, 1)


def reuse_image_memory() -> None:
    """Memory that goes back to the system after each photo costs the next 400 page faults."""
    _mallopt(M_MMAP_THRESHOLD, 16 * 2**20)
    _mallopt(M_TRIM_THRESHOLD, 64 * 2**20)


def _mallopt(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
