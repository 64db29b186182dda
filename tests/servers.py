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
    try:
        return httpx.get(url).status_code == 200
    except httpx.TransportError:
        return False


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
            self.wait("ready")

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
