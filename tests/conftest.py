import os

import pytest
from hypothesis import settings

from houghnet.inference import Detector
from tests.servers import Server

# Ray reads these as it is imported. The second keeps its cluster on loopback.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Bundles are built afresh, so export is tested too. Set HOUGHNET_CACHE to reuse them."""
    os.environ.setdefault("HOUGHNET_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def detector():
    return Detector(device="cpu")


@pytest.fixture(scope="session")
def server():
    """With the default model and the default settings."""
    with Server("--device", "cpu") as running:
        yield running
