"""Other people's clients, unchanged, against a real server."""

import base64
import gzip
import re
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
import tritonclient.http as triton
import yaml
from deepstack.core import DeepstackObject
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support import CAT, COFFEE, ROOT, encoded

SMALL = {"size": 384}


@pytest.fixture(scope="module")
def model(server):
    return server.get("/models").json()[0]["name"]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as opened:
        yield opened


def infer(client, model, data, **options):
    image = triton.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([data], object))
    return client.infer(model, [image], **{"request_id": "7", "parameters": SMALL} | options)


def test_deepstack_python(server, model):
    for custom in ("", model):
        client = DeepstackObject("127.0.0.1", server.port, timeout=60, custom_model=custom)
        best = client.detect(CAT.read_bytes())[0]
        assert best["label"] == "cat"
        assert all(isinstance(best[side], int) for side in ("x_min", "y_min", "x_max", "y_max"))


def test_frigates_request_gets_at_most_20_sorted_rows(server):
    def post(image):
        form = {"api_key": "", "min_confidence": "0.0001"} | SMALL
        return server.post(
            "/v1/vision/detection", data=form, files={"image": ("image", image)}
        ).json()

    scores = [row["confidence"] for row in post(COFFEE.read_bytes())["predictions"]]
    assert (len(scores), scores) == (20, sorted(scores, reverse=True))
    assert post(b"junk")["success"] is False


def test_frigates_crop_runs_at_the_smallest_size_with_the_documented_settings(server):
    (block,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    config = yaml.safe_load(block)
    (frigate,) = config["detectors"].values()
    assert frigate["type"] == "deepstack"
    crop = encoded(Image.open(CAT).resize((config["model"]["width"], config["model"]["height"])))

    def best(image, **query):
        form, path = {"api_key": frigate["api_key"]}, urlsplit(frigate["api_url"]).path
        reply = server.post(path, params=query, data=form, files={"image": ("image", image)})
        return reply.json()["predictions"][0]["confidence"]

    def native(image, **query):
        return pytest.approx(server.detect(image, **query).json()["detections"][0]["score"])

    assert best(crop) == native(crop, size=384)
    assert best(crop) != best(crop, size=512) == native(crop, size=512)
    assert best(CAT.read_bytes()) == native(CAT)
    assert "no size 5" in server.post("/v1/vision/detection?size=5", content=crop).json()["error"]


def test_tritonclient(server, client, model):
    assert client.is_server_live()
    assert client.is_model_ready(model)
    assert not client.is_model_ready("other")
    result = infer(client, model, CAT.read_bytes())
    expected = server.detect(CAT, **SMALL).json()["detections"]
    assert result.get_response()["id"] == "7"
    np.testing.assert_allclose(result.as_numpy("boxes"), [row["box"] for row in expected], 1e-6)
    assert (result.as_numpy("labels")[0], result.as_numpy("class_ids")[0]) == ("cat", 17)
    only = {"outputs": [triton.InferRequestedOutput("boxes")]}
    nothing = infer(client, model, CAT.read_bytes(), parameters=SMALL | {"threshold": 1}, **only)
    assert nothing.as_numpy("boxes").shape == (0, 4)
    with pytest.raises(InferenceServerException, match="not an image"):
        infer(client, model, b"junk")


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 5_000_000, "priority": 1, "sequence_id": 3},
        {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
        {"request_compression_algorithm": "deflate"},
    ],
)
def test_tritonclients_options(client, model, options):
    assert infer(client, model, CAT.read_bytes(), **options).as_numpy("labels")[0] == "cat"


def test_the_model_configuration_agrees_with_the_metadata(client, model):
    config, metadata = client.get_model_config(model, "1"), client.get_model_metadata(model)
    assert config["input"] == [{"name": "image", "data_type": "TYPE_STRING", "dims": [1]}]
    assert config["output"][0] == {"name": "boxes", "data_type": "TYPE_FP32", "dims": [-1, 4]}
    shapes = [(output["name"], output["shape"]) for output in metadata["outputs"]]
    assert [(output["name"], output["dims"]) for output in config["output"]] == shapes
    assert (len(shapes), config["max_batch_size"]) == (4, 0)


@pytest.mark.parametrize(
    ("body", "encoding", "status"),
    [
        (lambda: gzip.compress(bytes(101_000_000), 1), "gzip", 413),
        (lambda: gzip.compress(CAT.read_bytes())[:-100], "gzip", 400),
        (CAT.read_bytes, "gzip", 400),
        (CAT.read_bytes, "br", 415),
    ],
)
def test_a_compressed_body_is_bounded_and_checked(server, model, body, encoding, status):
    headers = {"Content-Encoding": encoding}
    reply = server.post(f"/v2/models/{model}/infer", content=body(), headers=headers)
    assert reply.status_code == status


@pytest.mark.parametrize(
    ("spell", "label"),
    [
        (base64.b64encode, "cat"),
        (base64.encodebytes, "cat"),
        (lambda data: base64.urlsafe_b64encode(data).rstrip(b"="), "cat"),
        (lambda data: b"data:image/jpeg;base64," + base64.b64encode(data), "cat"),
        (lambda _: b"photos/cat.jpg", None),
    ],
)
def test_open_inference_takes_any_spelling_of_base64(server, model, spell, label):
    data = CAT.read_bytes()
    data += bytes((1 - len(data)) % 3)  # so that there is padding to leave out
    image = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [spell(data).decode()]}
    body = {"inputs": [image], "parameters": SMALL}
    reply = server.post(f"/v2/models/{model}/infer", json=body).json()
    assert reply["outputs"][-1]["data"][0] == label if label else "in base64" in reply["error"]


def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    options = ["--checks", "not_a_server_error", "--max-examples", "15", "--seed", "0"]
    run = subprocess.run(
        command + options, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "passed" in run.stdout
