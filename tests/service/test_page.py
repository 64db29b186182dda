"""Each job of a new user, in Chromium, at a desktop's size and at a phone's."""

import io
import json
import re
import shutil
import subprocess
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support import (
    ASTRONAUT,
    CAT,
    box_iou,
    clip,
    encoded,
    panning,
    stored_with_orientation,
)

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
expect.set_options(timeout=60_000)
SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 720}}
DETECTING = re.compile(r"/(detect|video|video/clip)\?")
VOTE_MAP = re.compile(r"/votes/(?!.*(format=json|view=photo))")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(params=SCREENS)
def page(request, browser, server):
    """It must ask nothing of any other host, its scripts must not fail, and it must fit."""
    page, faults = browser.new_page(viewport=SCREENS[request.param]), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda sent: server.url in sent.url or faults.append(sent.url))
    page.route(DETECTING, lambda route: route.continue_(url=f"{route.request.url}&size=384"))
    page.goto(server.url)
    expect(page.locator("#model option")).to_have_count(1)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    page.close()
    assert not faults


def upload(page, *files):
    page.set_input_files(
        "#files", [{"name": n, "mimeType": t, "buffer": data} for n, t, data in files]
    )


def expect_map(page, words):
    expect(page.locator("#votes")).to_be_visible()
    expect(page.locator("#votes")).to_have_attribute("alt", re.compile(words))


def saved(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return download.value.path().read_bytes()


def on_stage(page, x, y):
    """From shares of the photo's sides to the screen."""
    page.locator("#stage").scroll_into_view_if_needed()
    stage = page.locator("#stage").bounding_box()
    return stage["x"] + x * stage["width"], stage["y"] + y * stage["height"]


def test_a_sample_its_joints_a_contrast_and_saving(page):
    page.get_by_alt_text("astronaut").click()
    expect_map(page, "spoke for person")
    expect(page.locator("#hint")).to_be_visible()
    expect(page.locator("#votes")).to_be_in_viewport(ratio=0.99)
    expect(page.locator("#stage")).to_be_in_viewport(ratio=0.8)
    assert page.locator("#votes").bounding_box()["width"] > 340  # so its text is 12 pixels high

    nose = page.locator("#shapes circle", has_text="nose").first.bounding_box()
    page.mouse.click(nose["x"] + nose["width"] / 2, nose["y"] + nose["height"] / 2)
    expect_map(page, "spoke for nose")
    expect(page.locator("#shapes circle.chosen")).to_contain_text("nose")

    chip = page.locator("#found button").first
    chip.press("Enter")
    expect_map(page, "spoke for person")
    expect(chip).to_be_focused()
    page.locator("#found button").last.press("Tab")
    expect(page.locator("#joint")).to_be_focused()
    page.select_option("#against", "dog")
    expect_map(page, "blue for dog")

    page.uncheck("#masks")  # the question outlives the reply
    expect_map(page, "blue for dog")
    expect(chip).to_have_attribute("aria-pressed", "true")
    assert json.loads(saved(page, "Save JSON"))["detections"][0]["label"] == "person"
    assert Image.open(io.BytesIO(saved(page, "Save picture"))).size == (448, 512)
    assert Image.open(io.BytesIO(saved(page, "Save vote map"))).width == 640


def test_a_turned_photo_an_empty_result_a_miss_and_the_curl(page, tmp_path):
    name, photo = "<b>it's;a $(photo).webp", Image.open(CAT)
    (tmp_path / name).write_bytes(stored_with_orientation(photo, 6, "WEBP"))
    page.set_input_files("#files", tmp_path / name)
    expect_map(page, "spoke for cat")
    assert page.locator("#files").input_value() == ""  # so the same file can be chosen again
    assert '"cat"' in subprocess.getoutput(f"cd {tmp_path} && {page.inner_text('#curl')}")

    page.locator("#threshold").fill("1")
    expect(page.locator("#nothing")).to_contain_text("Nothing was found")
    expect(page.locator("#votes")).to_be_hidden()
    shown = Image.open(io.BytesIO(page.locator("#photo").screenshot())).convert("RGB")
    assert np.abs(np.subtract(shown.resize((40, 30)), photo.resize((40, 30)), dtype=int)).mean() < 5

    page.mouse.move(*on_stage(page, 0.8, 0.9))
    page.mouse.down()
    page.mouse.move(*on_stage(page, 0.2, 0.1), steps=2)
    page.mouse.up()
    page.select_option("#label", "dog")
    expect_map(page, "spoke for dog.*below the model's threshold")
    box = json.loads(f"[{page.input_value('#box')}]")
    assert box_iou(box, np.multiply((0.2, 0.1, 0.8, 0.9), 2 * photo.size)) > 0.95


def test_no_map_stays_beside_another_question(page):
    frames = panning(ASTRONAUT, 2)
    upload(page, *((f"{i}.png", "image/png", encoded(frame)) for i, frame in enumerate(frames)))
    expect(page.locator("#curl")).to_contain_text("auxiliary=@1.png")
    expect_map(page, "spoke for person")

    held = []
    page.route(VOTE_MAP, lambda route: held.append(route), times=1)
    with page.expect_request(VOTE_MAP):
        page.select_option("#joint", "nose")
    expect(page.locator("#votes")).to_be_hidden()

    page.route(VOTE_MAP, lambda route: route.fulfill(status=503, json={"detail": "down"}), times=1)
    page.select_option("#joint", "left_eye")
    expect(page.locator("#map-status")).to_have_text("down")
    held[0].fulfill(body=CAT.read_bytes())  # too late
    expect(page.locator("#votes")).to_be_hidden()

    page.route(VOTE_MAP, lambda route: route.fulfill(status=404, json={"detail": "gone"}), times=1)
    page.select_option("#joint", "right_eye")
    expect_map(page, "spoke for right_eye")

    upload(page, ("notes.txt", "text/plain", b"hello"))
    expect(page.locator("#status")).to_contain_text("not an image")
    expect(page.locator("#votes:visible, #stage:visible, #found button")).to_have_count(0)


def test_a_key_and_labels_in_a_crowd(page):
    boxes = [[x, y, x + 30, y + 60] for x in range(0, 400, 37) for y in (0, 20, 240)]
    crowd = [{"id": "x", "label": "<i>traffic light", "score": 0.99, "box": box} for box in boxes]

    def guard(route):
        if route.request.headers.get("authorization") != "Bearer a-key":
            return route.fulfill(status=401, json={"detail": "send Authorization: Bearer <key>"})
        if "format=jpeg" in route.request.url:
            return route.fulfill(body=CAT.read_bytes())
        reply = {"id": "x", "image": {"width": 400, "height": 300}, "timing_ms": {"total": 1}}
        return route.fulfill(json=reply | {"detections": crowd})

    page.route(DETECTING, guard)
    page.get_by_alt_text("cat").click()
    expect(page.locator("#status")).to_contain_text("needs its API key. Enter it")
    for key, status in (("b-key", "is wrong"), ("a\u2013key", "holds “\u2013”"), ("a-key ", "400")):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.locator("#status")).to_contain_text(status)

    expect(page.locator("#found button")).to_have_count(len(crowd))
    corners = "all => all.map(e => e.getBBox()).map(b => [b.x, b.y, b.x + b.width, b.y + b.height])"
    tags = np.array(page.locator("#shapes .tag rect").evaluate_all(corners))
    assert len(tags) > 4
    assert (tags == tags.clip(0, (400.01, 300.01) * 2)).all()
    assert max(box_iou(a, b) for a, b in combinations(tags, 2)) < 1e-3


def test_a_clip_keeps_playing_its_tracks_after_one_is_explained(page):
    video = clip(panning(ASTRONAUT, 4), container="webm", codec="libvpx")
    upload(page, ("pan.webm", "video/webm", video))
    expect(page.locator("#status")).to_have_text("4 frames")
    page.evaluate("document.querySelector('video').playbackRate = 0.1")
    page.click("#play")
    expect(page.locator("#position")).not_to_have_text("1 / 4")
    page.mouse.click(*on_stage(page, 0.4, 0.8), delay=100)
    expect_map(page, "spoke for person")
    expect(page.locator("#play")).to_have_text("Play")
    expect(page.locator("#found button[aria-pressed=true]")).to_contain_text("person #1")
    page.locator("#seek").fill("0")
    expect(page.locator("#votes")).to_be_hidden()

    tracks = page.locator("#found button").count()
    page.locator("#threshold").fill("0.05")
    expect(page.locator("#found button").nth(tracks)).to_be_visible()
    expect(page.locator("#status")).to_have_text("4 frames")
    lines = [json.loads(line) for line in saved(page, "Save tracks").splitlines()]
    assert [line["detections"][0]["track_id"] for line in lines] == [1] * 4


def test_a_clip_can_be_stopped_and_one_that_cannot_play_says_so(page):
    frames = [Image.open(CAT).resize((128, 96))]
    upload(page, ("long.webm", "video/webm", clip(frames * 300, container="webm", codec="libvpx")))
    expect(page.locator("#status")).to_contain_text("of about 300 frames")
    page.click("#stop")
    expect(page.locator("#status")).to_contain_text("Stopped after")

    upload(page, ("old.avi", "", clip(frames * 2, container="avi", codec="mpeg4")))
    expect(page.locator("#status.error")).to_have_text(re.compile("cannot play.* 2 frames$"))
    assert len(saved(page, "Save tracks").splitlines()) == 2
