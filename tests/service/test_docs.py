"""The docs' examples run, and their table of settings is whole."""

import re
import subprocess

import pytest

from houghnet.service.settings import Settings
from tests.support import ROOT


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "export").symlink_to(ROOT / "export")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("checkout")
def test_the_readmes_curl(server):
    (command,) = (
        line
        for block in blocks("README.md", "sh")
        for line in block.splitlines()
        if "/detect" in line
    )
    reply = subprocess.getoutput(command.replace("localhost:8000", f"127.0.0.1:{server.port}"))
    assert '"label":"person"' in reply


@pytest.mark.usefixtures("checkout")
def test_the_python_examples(server, capsys):
    names = {}
    for block in blocks("docs/api.md", "python") + blocks("docs/python.md", "python"):
        exec(block.replace("localhost:8000", f"127.0.0.1:{server.port}"), names)
    assert capsys.readouterr().out.count("person") == 2


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "serving.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in page] == []
