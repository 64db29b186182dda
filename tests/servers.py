"""Real processes on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import httpx
import pytest
from fastapi.testclient import TestClient

from houghnet.service.app import create_app
from houghnet.service.settings import Settings
from houghnet.service.state import Service

needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return outcome


def answers(url):
    """Without `verify=False`, each poll would spend 20 ms on loading certificates."""
    try:
        return httpx.get(url, verify=False).status_code == 200
    except httpx.TransportError:
        return False


def start_request(server, path, length, body=b"", headers=""):
    """A connection that has sent its headers, and perhaps less than the whole body."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer k\r\n"
    head += f"Content-Length: {length}\r\n{headers}\r\n"
    connection.sendall(head.encode() + body)
    return connection


def status_of(connection):
    with connection:
        return int(connection.recv(4096).split()[1])


def in_process(detector, **settings):
    """The app on a detector that is open already, which spares a server's start."""
    service = Service(Settings(**settings))
    service.models._swap({detector.name.name: detector})
    return TestClient(create_app(service))


class Server(httpx.Client):
    """`houghnet serve`, with `settings` as its HOUGHNET_ variables."""

    def __init__(self, *arguments, wait=True, module="houghnet.cli", **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        key = {"Authorization": f"Bearer {settings['api_key']}"} if "api_key" in settings else {}
        super().__init__(base_url=self.url, timeout=120, headers=key)
        variables = {f"HOUGHNET_{name.upper()}": str(value) for name, value in settings.items()}
        command = [sys.executable, "-m", module, "serve", "--port", self.port, *arguments]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)), env=os.environ | variables, stderr=self._log
        )
        if wait:
            try:
                self.wait("ready")
            except BaseException:
                self.process.kill()
                raise

    def wait(self, state):
        wait_for(
            lambda: self.process.poll() is not None or answers(f"{self.url}/health/{state}"), 600
        )
        assert self.process.poll() is None, self.log

    @property
    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def detect(self, image, /, **options):
        data = image if isinstance(image, bytes) else image.read_bytes()
        return self.post("/detect", params=options, files={"image": ("photo", data)})

    def metric(self, name):
        """The sum over all labels."""
        lines = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics").text, re.MULTILINE)
        return sum(map(float, lines))

    def __exit__(self, *details):
        super().__exit__(*details)
        self.process.kill()
        self.process.wait()
        self._log.close()

    def __enter__(self):
        return self


@contextmanager
def redis_server():
    port = free_port()
    command = ["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept" in line for line in process.stdout)
            yield f"redis://127.0.0.1:{port}", process
        finally:
            process.kill()
