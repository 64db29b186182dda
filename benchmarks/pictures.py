"""The manual's pictures that depend on the shipped weights."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

from houghnet.inference import Detector
from houghnet.inference.explain.vote_maps import BACKGROUND
from tests.servers import Server
from tests.support import ASTRONAUT, CAT, COFFEE, ROOT, houghnet

DOCS = ROOT / "docs"
CUP, SAUCER, CUFF = (171, 20, 413, 284), (75, 70, 480, 390), (105, 484, 174, 512)


def pictures() -> None:
    """Draw the manual's pictures. Then check the cases in docs/explanations.md against them."""
    detector, coffee = Detector(device="cpu"), Image.open(COFFEE)
    result, whole = detector(coffee), (0, 0, *coffee.size)
    _save("pictures/tutorial_detections", result.draw())
    _save("vote_map", result.vote_map(0), result.vote_map(0, against="bowl"))

    turned = [side - end for side, end in zip(2 * coffee.size, CUP[2:] + CUP[:2], strict=True)]
    missed = detector(coffee.rotate(180)).vote_map(label="cup", box=turned)
    _save("pictures/case_miss", missed, result.vote_map(label="cup", box=CUP))

    astronaut = detector(ASTRONAUT, threshold=0.2)
    alarm = astronaut.vote_map(label="cell phone", box=CUFF)
    _save("pictures/case_false_alarm", astronaut.filter(threshold=0.3).draw(), alarm)

    outline = Image.new("1", coffee.size)
    ImageDraw.Draw(outline).ellipse(SAUCER, fill=1)
    ImageDraw.Draw(outline).ellipse((*CUP[:3], 210), fill=1)
    plain = Image.composite(coffee, Image.new("RGB", coffee.size, "lightgrey"), outline)
    tables = (r.vote_map(label="dining table", box=whole) for r in (result, detector(plain)))
    _save("pictures/case_texture", *tables)

    with TemporaryDirectory() as scratch:
        _labels(Path(scratch))
        _page(Path(scratch))


def _labels(scratch: Path) -> None:
    (scratch / "photos").mkdir()
    for photo in (ASTRONAUT, CAT):
        shutil.copy(photo, scratch / "photos")
    for command in ("label photos --out mine --classes person,cat", "data check mine"):
        houghnet(*command.split(), cwd=scratch).check_returncode()
    (sheet,) = (scratch / "data-check").glob("*.jpg")
    _save("pictures/tutorial_labels", Image.open(sheet).crop((0, 0, 800, 420)))


def _page(scratch: Path) -> None:
    with Server("--device", "cpu") as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(server.url)
        page.get_by_alt_text("astronaut").click()
        page.locator("#votes[alt^=Orange]").wait_for()
        page.screenshot(path=scratch / "page.png")
    _save("page", Image.open(scratch / "page.png"))


def _save(name: str, *tiles: Image.Image) -> None:
    """Side by side."""
    size = sum(tile.width + 8 for tile in tiles) - 8, max(tile.height for tile in tiles)
    row, left = Image.new("RGB", size, BACKGROUND), 0
    for tile in tiles:
        row.paste(tile, (left, 0))
        left += tile.width + 8
    row.save(DOCS / f"{name}.jpg", quality=82, optimize=True)
    print(f"Wrote docs/{name}.jpg")
