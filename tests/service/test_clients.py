"""Other people's clients, unchanged, against a real server."""

import base64
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.http as triton
from deepstack.core import DeepstackObject
from tritonclient.utils import InferenceServerException

from tests.support import CAT, COFFEE


def test_deepstack_python(server):
    for model in ("", "coco-hybrid"):
        client = DeepstackObject("127.0.0.1", server.port, timeout=60, custom_model=model)
        best = client.detect(CAT.read_bytes())[0]
        assert best["label"] == "cat"
        assert all(isinstance(best[side], int) for side in ("x_min", "y_min", "x_max", "y_max"))


def test_frigates_request_gets_at_most_20_sorted_rows(server):
    def post(image):
        form = {"api_key": "", "min_confidence": "0.0001"}
        return server.post(
            "/v1/vision/detection", data=form, files={"image": ("image", image)}
        ).json()

    scores = [row["confidence"] for row in post(COFFEE.read_bytes())["predictions"]]
    assert (len(scores), scores) == (20, sorted(scores, reverse=True))
    assert post(b"junk")["success"] is False


def test_tritonclient(server):
    def infer(data, **options):
        image = triton.InferInput("image", [1], "BYTES").set_data_from_numpy(
            np.array([data], object)
        )
        return client.infer("coco-hybrid", [image], request_id="7", **options)

    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live()
        assert client.is_model_ready("coco-hybrid")
        assert not client.is_model_ready("other")
        assert len(client.get_model_metadata("coco-hybrid")["outputs"]) == 4
        result, expected = infer(CAT.read_bytes()), server.detect(CAT).json()["detections"]
        assert result.get_response()["id"] == "7"
        np.testing.assert_allclose(result.as_numpy("boxes"), [row["box"] for row in expected], 1e-6)
        assert (result.as_numpy("labels")[0], result.as_numpy("class_ids")[0]) == ("cat", 17)
        only = [triton.InferRequestedOutput("boxes")]
        assert infer(CAT.read_bytes(), outputs=only, parameters={"threshold": 1}).as_numpy(
            "boxes"
        ).shape == (0, 4)
        with pytest.raises(InferenceServerException, match="not an image"):
            infer(b"junk")


def test_open_inference_as_plain_json(server):
    image = {"name": "image", "shape": [1], "datatype": "BYTES"}
    image["data"] = [base64.b64encode(CAT.read_bytes()).decode()]
    reply = server.post("/v2/models/coco-hybrid/infer", json={"inputs": [image]}).json()
    assert reply["outputs"][-1]["data"][0] == "cat"


def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    options = ["--checks", "not_a_server_error", "--max-examples", "15", "--seed", "0"]
    run = subprocess.run(
        command + options, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "passed" in run.stdout
