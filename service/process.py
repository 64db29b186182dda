"""What each process of a server sets up as it starts."""

import ctypes
import platform
import sys

from houghnet.service.observability import configure_logs

M_ARENA_MAX = -8


def prepare_process() -> None:
    configure_logs()
    if sys.platform == "linux":
        import resource

        # The usual soft limit lets a thousand idle connections shut everybody else out.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if platform.libc_ver()[0] == "glibc":
        # By default each thread has a heap, which keeps the largest image that it ever decoded.
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
