import shutil
import subprocess

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support import ASTRONAUT, CAT, clip, encoded, panning

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, server):
    """At a phone's size. It must ask nothing of any other host, and its scripts must not fail."""
    page, faults = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: server.url in request.url or faults.append(request.url))
    page.goto(server.url)
    expect(page.locator("#model")).to_have_value("coco-hybrid")
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.close()
    assert not faults


def upload(page, *files):
    page.set_input_files(
        "#files", [{"name": n, "mimeType": t, "buffer": data} for n, t, data in files]
    )


def test_a_photo_its_voters_the_threshold_and_the_curl(page, tmp_path):
    name = "<b>it's;a $(photo).jpg"
    upload(page, (name, "image/jpeg", ASTRONAUT.read_bytes()))
    expect(page.locator("#found button").first).to_contain_text("person")
    expect(page.locator("#votes")).to_be_visible()
    with page.expect_response("**/votes/*?keypoint=left_shoulder") as joint:
        page.locator("#shapes circle", has_text="left_shoulder").first.click()
    assert joint.value.ok

    shutil.copy(ASTRONAUT, tmp_path / name)
    assert '"person"' in subprocess.getoutput(f"cd {tmp_path} && {page.inner_text('#curl')}")
    page.locator("#threshold").fill("1")
    expect(page.locator("#shapes rect")).to_have_count(0)


def test_a_pair_a_tiff_and_a_bad_file(page):
    upload(
        page, *((f"{i}.png", "image/png", encoded(f)) for i, f in enumerate(panning(ASTRONAUT, 2)))
    )
    expect(page.locator("#curl")).to_contain_text("auxiliary=@1.png")
    expect(page.locator("#votes")).to_be_visible()
    upload(page, ("cat.tif", "image/tiff", encoded(Image.open(CAT), "TIFF")))
    expect(page.locator("#found button").first).to_contain_text("cat")
    upload(page, ("notes.txt", "text/plain", b"hello"))
    expect(page.locator("#status")).to_contain_text("not an image")


def test_a_clip_shows_tracks_and_explains_a_frame(page):
    upload(
        page,
        ("pan.webm", "video/webm", clip(panning(ASTRONAUT, 3), container="webm", codec="libvpx")),
    )
    expect(page.locator("#status")).to_have_text("3 frames")
    page.locator("#found button", has_text="person #1").click()
    expect(page.locator("#votes")).to_be_visible()
