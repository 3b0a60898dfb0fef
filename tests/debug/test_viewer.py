"""Drives the HTML dump of the demo's whole training step in headless Chromium."""

import re
import shutil

import pytest

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln.cli.demo import GPT, make_step
from gradkiln.debug._dump.page import format_page
from gradkiln.debug._dump.stages import Stages

HOSTILE = '</script><img src=x onerror="alert(1)"><!--<script>/* data */'


@pytest.fixture
def page():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page, problems = browser.new_page(viewport={"width": 1400, "height": 860}, offline=True), []
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
        page.set_default_timeout(20_000)
        yield page
        assert not problems


def show(page, folder, title, function, *args):
    capture = capture_call(function, args)
    stages = Stages(title, {"trace": capture.forward_graph(), "backward": capture.graph}, has_source=True)
    (folder / "view.html").write_text(format_page(stages, "backward"), encoding="utf-8")
    page.goto((folder / "view.html").as_uri())


def click_title(page, name):
    box = page.locator("text.name", has_text=name).first.bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + box["height"] / 2)


def test_the_demos_step_can_be_explored(page, tmp_path):
    tokens = gk.zeros(12, 64, dtype=gk.int64)
    show(page, tmp_path, "demo", make_step(GPT(65))[0], tokens, tokens.clone())
    names, scene = page.locator("text.name"), page.locator("#scene")
    folded = names.all_text_contents()
    assert len(folded) < 25 and {"model", "backward.model", "optimizer", "blocks"} <= {name[2:] for name in folded}
    assert names.first.bounding_box()["height"] > 8
    click_title(page, "+ blocks")
    assert {"+ 0", "+ 3"} <= set(names.all_text_contents())

    before = scene.bounding_box()
    page.mouse.move(20, 300), page.mouse.down(), page.mouse.move(70, 330), page.mouse.up()
    assert scene.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)
    page.mouse.wheel(0, -200)
    page.wait_for_function(
        "width => document.getElementById('scene').getBoundingClientRect().width > width", arg=1.3 * before["width"]
    )
    page.click("#fold")
    assert names.all_text_contents() == folded

    page.fill("#search", "F.gelu"), page.press("#search", "Enter")
    assert page.text_content("#matches").startswith("1 of ") and "F.gelu(" in page.text_content("#details")
    page.click("nav >> text=memory"), page.fill("#search", "erf"), page.press("#search", "Enter")
    click_title(page, "contract")
    details = page.text_content("#details")
    assert all(
        text in details for text in ("gpt.py:", "model.blocks.0.up", "erf(v", "define i32 @k", "@multiply", "ret")
    )

    page.click("nav >> text=fuse"), page.fill("#search", "kernel 12"), page.press("#search", "Enter")
    assert "Kernel 12: loops" in page.text_content("#details")

    assert page.locator("#arena rect").count() > 50
    page.locator("#arena rect.backward").first.dispatch_event("click")
    assert "whose gradient this is" in page.text_content("#details") and "temporary at" in page.text_content("#details")
    for stage in page.locator("nav button").all():
        stage.click()
        assert page.locator("#graph").is_visible() != page.locator("#code").is_visible()
    page.fill("#search", "k1:"), page.press("#search", "Enter")
    assert page.text_content("mark") == "k1:"


def test_users_text_stays_text(page, tmp_path):
    model = gk.nn.ModuleDict({HOSTILE: gk.nn.Linear(2, 2)})
    (x := gk.ones(2)).name = HOSTILE
    show(page, tmp_path, HOSTILE, lambda x: model[HOSTILE](x) + len("</script><b>"), x)
    page.fill("#search", "</script><b>"), page.press("#search", "Enter")
    assert page.text_content("h1") == HOSTILE and 'len("</script><b>")' in page.text_content("#details")
    page.fill("#search", "onerror"), page.press("#search", "Enter")
    assert page.text_content("#details h2").startswith(HOSTILE) and page.locator("img, b").count() == 0


def test_symbolic_sizes_are_shown(page, tmp_path):
    x = gk.randn(8, 16)
    gk.mark_dynamic(x, 0, min=1, max=64)
    weight = gk.randn(16, 32)
    show(page, tmp_path, "symbols", lambda x: (x @ weight).softmax(0) @ weight.T, x)
    assert "s0: from 1 to 64, traced at 8" in page.locator("#details").text_content()
    assert "f32[s0,32]" in page.locator("#scene").text_content()
    assert "The arena at s0 = 8" in page.locator("#arena-title").text_content()
    assert "128*s0 bytes" in page.locator("#arena").text_content()


def test_bodies_can_be_explored(page, tmp_path):
    def squashed(h):
        return h.erf()

    def f(xs, w):
        def step(h, x):
            h = (h @ w + x).cumsum(0)
            return gk.cond(h.sum() > 0, squashed, lambda h: -h, (h,)), h

        ys = gk.scan(step, xs[0], xs)[1]
        return ys[ys > 0].cumsum(0)

    show(page, tmp_path, "bodies", f, gk.randn(7, 4, 8), gk.randn(8, 8))
    assert "from data, guessed as" in page.text_content("#details")
    click_title(page, "scan ·")
    assert "7 trips of" in page.text_content("#scene")
    for stage in ("trace", "fuse", "memory"):
        page.click(f"nav >> text={stage}"), page.fill("#search", "erf"), page.press("#search", "Enter")
        assert ".then.0: loops" in page.text_content("#details") and "erf(v" in page.text_content("#details")
    page.locator("#arena rect", has_text=re.compile(r"kernels \d+\.\d")).first.dispatch_event("click")
    assert re.search(r"Kernel \d+\.\d+: loops", page.text_content("#details"))
