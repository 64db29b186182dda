"""Calls between a server's processes, with large arrays in shared memory.

A process that answers calls reads a mailbox: one end of a socket pair. A caller posts a channel
there for each call that it has in flight at once, and a thread answers on that channel from then
on. Nothing has an address, so no other program can connect, and a crash leaves nothing behind.
"""

import mmap
import os
import pickle
import socket
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException

from houghnet.models.errors import HoughNetError
from houghnet.service.problems import client_left, retry_later

SHARED_BYTES = 8 * 2**20
"""For each direction of a channel. What does not fit goes through the socket."""
LEAST_SHARED = 2**15
ALIGNMENT = 64
CHECK_SECONDS = 0.05
GRACE_SECONDS = 10
"""An abandoned call's answer is still taken, as it may name things that have to be released."""

_answering = threading.local()


class Channel:
    def __init__(self, connection: int, memory: int, *, caller: bool) -> None:
        self.connection = Connection(connection)
        shared = np.frombuffer(mmap.mmap(memory, 0), np.uint8)
        os.close(memory)
        self._outgoing, self._incoming = shared[:-1].reshape(2, -1)[:: 1 if caller else -1]
        self.abandoned = shared[-1:]

    def check(self) -> None:
        if self.abandoned[0]:
            raise client_left()

    def send(self, message: object) -> None:
        spans: list[tuple[int, int]] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            start = -(-spans[-1][1] // ALIGNMENT) * ALIGNMENT if spans else 0
            if not LEAST_SHARED <= len(data) <= SHARED_BYTES - start:
                return True
            self._outgoing[start : start + len(data)] = np.frombuffer(data, np.uint8)
            spans.append((start, start + len(data)))
            return False

        pickled = pickle.dumps(message, 5, buffer_callback=stays_in_pickle)
        self.connection.send_bytes(pickle.dumps((pickled, spans)))

    def receive(self, *, copy: bool) -> Any:
        """Without `copy`, large arrays are views that the next message overwrites."""
        pickled, spans = pickle.loads(self.connection.recv_bytes())
        buffers = [np.array(self._incoming[start:end], copy=copy) for start, end in spans]
        return pickle.loads(pickled, buffers=buffers)


class Client[Target]:
    """Calls the methods of the object that another process serves. Threads may share one."""

    def __init__(self, mailbox: socket.socket) -> None:
        self._mailbox = mailbox
        self._idle: deque[Channel] = deque()

    def call[*Arguments, Out](
        self, method: Callable[[Target, *Arguments], Out], *arguments: *Arguments
    ) -> Out:
        """The method must copy any array that it keeps."""
        return self.call_while(lambda: None, method, *arguments)

    def call_while[*Arguments, Out](
        self,
        check: Callable[[], None],
        method: Callable[[Target, *Arguments], Out],
        *arguments: *Arguments,
    ) -> Out:
        """Once `check` raises, so does the method's `caller_check()`."""
        channel = self._send((method, arguments))
        try:
            while not channel.connection.poll(CHECK_SECONDS):
                check()
        except HTTPException:
            channel.abandoned[0] = True
            if not channel.connection.poll(GRACE_SECONDS):
                raise
        try:
            result, error = channel.receive(copy=True)
        except EOFError, OSError:
            raise retry_later(503, "the process that had this request has stopped") from None
        channel.abandoned[0] = False
        self._idle.append(channel)
        if error is None:
            return result
        check()
        try:
            raise error
        finally:
            del error  # or this frame and its traceback would keep each other alive

    def _send(self, message: object) -> Channel:
        with suppress(IndexError):
            while channel := self._idle.pop():
                with suppress(ConnectionError):  # it led to a process that has been replaced
                    channel.send(message)
                    return channel
        ours, theirs = socket.socketpair()
        with theirs, TemporaryFile() as memory:  # some builds of Python have no memfd_create
            memory.truncate(2 * SHARED_BYTES + 1)
            socket.send_fds(self._mailbox, [b"+"], [theirs.fileno(), memory.fileno()])
            channel = Channel(ours.detach(), os.dup(memory.fileno()), caller=True)
        channel.send(message)
        return channel


def caller_check() -> Callable[[], None]:
    """For the call that this thread is answering: a check that raises once it is abandoned."""
    return _answering.channel.check


def answer_calls(mailbox: socket.socket, target: object) -> None:
    """In the background, until the mailbox's other end is closed."""

    def accept() -> None:
        with mailbox:
            while descriptors := socket.recv_fds(mailbox, 1, 2)[1]:
                channel = Channel(*descriptors, caller=False)
                threading.Thread(target=answer, args=[channel], daemon=True).start()

    def answer(channel: Channel) -> None:
        _answering.channel = channel
        with channel.connection, suppress(EOFError, OSError):
            while True:
                channel.send(outcome(*channel.receive(copy=False)))

    def outcome(method: Any, arguments: Any) -> tuple[object, Exception | None]:
        try:
            return method(target, *arguments), None
        except (HTTPException, HoughNetError) as error:
            return None, error.with_traceback(None)  # its frames would keep a batch's maps alive
        except Exception:  # a fault of ours, which the caller logs under its request's id
            return None, RuntimeError(traceback.format_exc())

    threading.Thread(target=accept, daemon=True).start()
