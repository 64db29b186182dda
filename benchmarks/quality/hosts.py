"""The poster's hosts, reduced until two cores can train them, with UoI and without."""

from pathlib import Path

import tomli_w

from benchmarks.common import reported
from houghnet.training.recipe import read_choices
from tests.servers import Server
from tests.support import ASTRONAUT, houghnet

RECIPES = "faster-rcnn-uoi,mask-rcnn-uoi,yolov3-uoi,deformable-detr-uoi,mask-rcnn-voting"


def reduced(recipe: str, method: str, size: int, epochs: int) -> str:
    choices = read_choices(recipe)
    choices["architecture"] |= {"backbone": "resnet18", "width": 64, "layers": 2}
    choices["architecture"]["uoi"]["method"] = method
    return tomli_w.dumps(choices | {"size": size, "whole": {"epochs": epochs, "batch_size": 4}})


def hosts(data: Path, out: Path, recipes: str = RECIPES, size: int = 256, epochs: int = 12) -> None:
    """Train, export, score and serve each. Finished runs in `out` are not repeated."""
    out.mkdir(parents=True, exist_ok=True)
    for recipe in recipes.split(","):
        for method in ("uoi", "classic") if recipe.endswith("uoi") else ("classic",):
            run = out / f"{recipe.removesuffix('-uoi')}-{method}"
            (file := run.with_suffix(".toml")).write_text(reduced(recipe, method, size, epochs))
            if not (run / "report" / "metrics.json").exists():
                done = houghnet("train", "--data", data, "--out", run, "--recipe", file)
                assert done.returncode == 0, done.stderr
            figures = reported(run)
            with Server("--model", run) as server:
                reply = server.detect(ASTRONAUT, tasks=",".join(figures), threshold=0)
            assert reply.raise_for_status().json()["detections"]
            print(f"{run.name:<28}", *map(" ".join, figures.items()), flush=True)
