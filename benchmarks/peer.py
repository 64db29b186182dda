"""The peer: transformers' DETR-R50 behind LitServe, as their docs would have it."""

import sys
from typing import Any

import litserve
import torch
from fastapi import Request
from PIL import Image
from transformers import AutoImageProcessor, DetrForObjectDetection

from houghnet.models.weights import REPOSITORY


class Detr(litserve.LitAPI):
    threads: int

    def setup(self, device: str) -> None:
        torch.set_num_threads(self.threads)
        size = {"shortest_edge": 800, "longest_edge": 800}
        self.processor = AutoImageProcessor.from_pretrained(REPOSITORY, size=size)
        self.model = DetrForObjectDetection.from_pretrained(REPOSITORY).eval()

    def decode_request(self, request: Request) -> Image.Image:
        return Image.open(request["image"].file).convert("RGB")

    @torch.inference_mode()
    def predict(self, image: Image.Image) -> dict[str, list[Any]]:
        outputs = self.model(**self.processor(images=image, return_tensors="pt"))
        (found,) = self.processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        return {name: values.tolist() for name, values in found.items()}


if __name__ == "__main__":
    port, workers = map(int, sys.argv[1:])
    api = Detr(api_path="/detect")
    api.threads = max(1, torch.get_num_threads() // workers)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=workers, timeout=False)
    server.run("127.0.0.1", port, num_api_servers=1, log_level="error", generate_client_file=False)
