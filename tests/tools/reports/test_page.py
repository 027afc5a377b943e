"""The page in headless Chromium. Every test also fails on a console message or a request."""

import shutil

import pytest

from tests.tools.plans import NASTY, layered, nasty_plan, partitioned, plan_of, random_graph
from trtsplit.tools import reports, wording

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the dev extra")
expect = playwright.expect

OVERLAPS = """() => {
  const boxes = [...document.querySelectorAll("#diagram text")]
    .map(t => [t.textContent, t.getBoundingClientRect()]);
  const frame = document.querySelector("#diagram svg").getBoundingClientRect();
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  return boxes.filter(([, a], i) => a.right > frame.right || boxes.slice(0, i).some(([, b]) => meet(a, b)))
    .map(([text]) => text);
}"""


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    pages, noise, path = [], [], tmp_path / "report.html"

    def show(html, ready=True, **options):
        path.write_text(html, "utf-8")
        page = browser.new_page(**{"viewport": {"width": 1360, "height": 900}} | options)
        pages.append(page)
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", noise.append)
        page.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))
        page.goto(path.as_uri())
        if ready:
            page.wait_for_selector("body[data-ready]")
        return page

    yield show
    for page in pages:
        page.close()
    assert not noise


def test_the_top_of_the_page(show):
    page = show(layered(8).to_html())
    expect(page.locator(".figure b")).to_have_text(["9 lower bound 9", "75.0%", "n/a", "2.3 kB"])
    expect(page.locator("#advice .gain")).to_have_text(["9 engines become 1"])
    for text in (
        "the support predicate refuses aten.erfinv",
        "model.py:16",
        "x = x.erfinv()",
        "layers.*.erfinv",
    ):
        expect(page.locator("#fallbacks")).to_contain_text(text)


def test_clicking_a_segment_and_stepping_through_its_repeats(show):
    page = show(layered(8).to_html())
    page.locator(".segment").nth(2).click()
    expect(page.locator("#panel-title")).to_have_text("_run_on_acc_2")
    ops = ["aten.neg.default", "aten.relu.default", "aten.tanh.default"]
    expect(page.locator("#panel .nodes .title")).to_have_text(ops)
    expect(page.locator("#panel .nodes .node").first).to_contain_text("float32[4, 8]")
    page.fill("#repeat", "99")
    page.press("#repeat", "Enter")
    expect(page.locator("#panel-title")).to_have_text("_run_on_acc_14")
    page.keyboard.press("Escape")
    expect(page.locator("#panel")).to_be_hidden()
    page.locator(".segment").nth(1).press("Enter")
    expect(page.locator("#panel .why")).to_have_text("the support predicate refuses aten.erfinv.default")


def test_search_by_op_and_by_module(show):
    page = show(layered(8).to_html())
    for query, found in {"aten::erfinv": 8, "layers.3.": 4, "TANH layers.3": 1, "(nothing*": 0}.items():
        page.fill("#search", query)
        expect(page.locator("#panel .node")).to_have_count(found)
    page.fill("#search", "torch.ops.aten.erfinv")
    expect(page.locator(".segment:not(.dim)")).to_have_count(2)
    page.locator("#panel .node .link").last.click()
    expect(page.locator("#panel-title")).to_have_text("_run_on_gpu_15")
    page.fill("#search", "")
    expect(page.locator("#panel")).to_be_hidden()


def test_long_lists_come_a_page_at_a_time(show):
    page = show(layered(250).to_html())
    page.locator("#fallbacks .link").click()
    expect(page.locator("#panel .node")).to_have_count(200)
    page.click("#panel .more")
    expect(page.locator("#panel .node")).to_have_count(250)


def test_the_module_tree_folds_layers_and_opens_at_the_fallback(show):
    page = show(layered(8).to_html())
    expect(page.locator(".twig", has_text="0 … 7")).to_contain_text("24 of 32")
    expect(page.locator("#tree .name.pytorch")).to_have_text(["erfinv"])
    page.click("#tree .name.pytorch")
    expect(page.locator("#panel .node.pytorch")).to_have_count(8)
    page.locator("#tree .toggle").first.click()
    expect(page.locator(".twig")).to_have_count(1)


def test_light_and_dark(show):
    def brightness(page):
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])

    light, dark = (show(layered(2).to_html(), color_scheme=scheme) for scheme in ("light", "dark"))
    assert brightness(light) > 200 and brightness(dark) < 50
    dark.click("#theme")
    assert brightness(dark) == brightness(light)


def test_copying_a_suggestion(show):
    page = show(plan_of("relu tanh relu", torch_executed_ops=["aten.tanh"]).to_html())
    page.click(".copy")
    page.press("#search", "ControlOrMeta+v")
    assert page.input_value("#search").startswith(
        "trtsplit.compile(model, args, torch_executed_ops=[], min_block_size=1)"
    )


@pytest.mark.parametrize("name", NASTY, ids=ascii)
def test_names_stay_text(show, name):
    page, text = show(reports.to_html(nasty_plan(name), title=name)), wording.clean(name)
    page.locator(".segment").nth(1).click()
    for part in ("h1", "#advice", "#fallbacks", "#repairs", "#panel"):
        assert text in page.text_content(part)
    page.fill("#search", text)
    expect(page.locator("#panel .node")).to_have_count(7)
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.evaluate(OVERLAPS) == []


def test_nothing_overlaps_or_overflows(show):
    for plan in (layered(40), partitioned(random_graph(1)), nasty_plan("wide_模块." * 60), plan_of("")):
        page = show(plan.to_html())
        for width in (420, 1100):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OVERLAPS) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_summary_reads_without_scripts(show):
    page = show(layered(8).to_html(), ready=False, java_script_enabled=False)
    assert "9 engines become 1" in page.inner_text("#advice") and page.locator(".segment").count() == 5


def test_a_plan_works_inline_in_a_notebook(show):
    page = show(
        '<meta charset="utf-8"><link rel="icon" href="data:,">' + layered(8)._repr_html_(), ready=False
    )
    frame = page.frame_locator("iframe")
    frame.locator("#search").fill("erfinv")
    expect(frame.locator("#panel .node")).to_have_count(8)
    assert page.inner_text("p").startswith("9 engines")
