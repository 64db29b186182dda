import json
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support import ROOT


def test_the_dockerfile_passes_hadolint():
    hadolint = Path(sys.executable).with_name("hadolint")
    assert subprocess.run([hadolint, ROOT / "docker" / "Dockerfile"], check=False).returncode == 0


def test_compose_starts_the_gpu_service_and_publishes_on_loopback_only():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert [name for name, service in services.items() if "profiles" not in service] == ["gpu"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}
    stages = re.findall(
        r"^FROM \S+ AS (\S+)", (ROOT / "docker" / "Dockerfile").read_text(), re.MULTILINE
    )
    assert {s["build"]["target"] for s in services.values() if "build" in s} <= set(stages)


def test_the_dashboard_asks_only_for_metrics_that_exist(server):
    server.detect(ROOT / "export" / "astronaut.jpg", size=384)
    dashboard = json.loads((ROOT / "docker" / "monitoring" / "dashboard.json").read_text())
    queries = " ".join(
        target["expr"] for panel in dashboard["panels"] for target in panel["targets"]
    )
    asked = set(re.findall(r"houghnet_\w+", queries))
    assert (
        set()
        < asked
        <= set(re.findall(r"^houghnet_\w+", server.get("/metrics").text, re.MULTILINE))
    )
