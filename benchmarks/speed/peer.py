"""The peer: transformers' DETR-R50 behind LitServe, as their docs would have it."""

from typing import Any

import litserve
import torch
import typer
from fastapi import Request
from PIL import Image
from transformers import AutoImageProcessor, DetrForObjectDetection

from houghnet.models.weights import REPOSITORY

Found = dict[str, list[Any]]


class Detr(litserve.LitAPI):
    weights: str
    threads: int
    threshold: float

    def setup(self, device: str) -> None:
        torch.set_num_threads(self.threads)
        size = {"shortest_edge": 800, "longest_edge": 800}
        self.processor = AutoImageProcessor.from_pretrained(self.weights, size=size)
        self.model = DetrForObjectDetection.from_pretrained(self.weights).eval()
        self.placement = {}
        if device != "cpu":
            self.model.to(device, torch.float16, memory_format=torch.channels_last)
            self.placement = {"device": device}  # the processor resizes there

    def decode_request(self, request: Request) -> Image.Image:
        return Image.open(request["image"].file).convert("RGB")

    @torch.inference_mode()
    def predict(self, given: Image.Image | list[Image.Image]) -> Found | list[Found]:
        images = given if isinstance(given, list) else [given]
        inputs = self.processor(images=images, return_tensors="pt", **self.placement)
        outputs = self.model(**inputs.to(device=self.model.device, dtype=self.model.dtype))
        outputs.logits = outputs.logits.float().cpu()
        outputs.pred_boxes = outputs.pred_boxes.float().cpu()
        sizes = [image.size[::-1] for image in images]
        every = self.processor.post_process_object_detection(outputs, self.threshold, sizes)
        replies = [{name: values.tolist() for name, values in found.items()} for found in every]
        return replies if isinstance(given, list) else replies[0]


def serve(
    port: int,
    workers: int,
    device: str = "cpu",
    weights: str = REPOSITORY,
    batch: int = 1,
    api_servers: int = 1,
    threshold: float = 0,
) -> None:
    api = Detr(api_path="/detect", max_batch_size=batch, batch_timeout=0.01 if batch > 1 else 0)
    api.weights, api.threshold = weights, threshold
    api.threads = max(1, torch.get_num_threads() // workers) if device == "cpu" else 1
    server = litserve.LitServer(
        api, accelerator=device, devices=1, workers_per_device=workers, timeout=False
    )
    server.run("127.0.0.1", port, api_servers, log_level="error", generate_client_file=False)


if __name__ == "__main__":
    typer.run(serve)
