"""Keeps a long-running server's memory flat."""

import ctypes
import platform

M_ARENA_MAX = -8


def share_heap() -> None:
    """glibc gives each thread a heap of its own, which keeps the largest image it ever decoded."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
