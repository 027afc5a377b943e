"""What the page shows. ``test_page_moving`` has how one gets around it."""

import pytest

from tests.tools.browsing import OVERLAPS, expect
from tests.tools.plans import (
    NASTY,
    branching_plan,
    changed,
    dense_plan,
    layered,
    nasty_plan,
    noted_plan,
    partitioned,
    plan_of,
    random_graph,
)
from trtsplit.tools import reports, wording

# The elements whose text is cut off, or lies outside the window.
CUT_OFF = """() => [...document.querySelectorAll("h1, #diagram, #diagram text, #tree, .twig *, #setup li, td, .tag")]
  .filter(e => e.getBoundingClientRect().right > innerWidth || getComputedStyle(e).visibility === "hidden"
    || (e instanceof HTMLElement && e.clientWidth
      && (e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 3)))
  .map(e => e.textContent)"""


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


def test_captions_fit_a_plan_with_no_fallback_or_no_engine(show):
    for plan, captions, legend in (
        (
            plan_of("relu tanh"),
            ["the whole graph is one engine", "2 values in and out, each call"],
            "TensorRT",
        ),
        (plan_of("erfinv"), ["everything runs in PyTorch", "there is no engine to cross into"], "PyTorch"),
        (plan_of(""), ["the graph computes nothing", "there is no engine to cross into"], ""),
    ):
        page = show(plan.to_html())
        assert page.locator(".figure p").all_inner_texts()[::3] == captions
        assert page.inner_text(".legend") == legend and "these fallbacks" not in page.inner_text("main")


def test_no_share_of_flops_is_shown_that_leaves_out_a_heavy_op(show):
    plan = changed(plan_of("relu erfinv"), "relu_default", flops=1000)
    page = show(changed(plan, "erfinv_default", op="mylib.fused_moe.default").to_html())
    expect(page.locator(".figure").nth(2)).to_contain_text("n/a1 call of mylib.fused_moe may be heavy")


def test_checks_writes_in_place_and_profiles(show):
    page = show(noted_plan().to_html())
    expect(page.locator(".figure").last).to_have_text("Wrong conversions caught11 call went unchecked")
    for card, text in {
        "#repairs": "computed other values than eager: gave 0.5 where eager gives 0.477",
        "#checks": "1 call not compared with eager: it uses a plugin",
        "#in-place": "1 write of 128 B",
        "#profiles": "[2..64, 8], tuned for [4, 8]",
        "#advice": "Correct the converter of aten.erfinv",
    }.items():
        expect(page.locator(card)).to_contain_text(text)
    page.locator(".segment").first.click()
    expect(page.locator("#panel")).to_contain_text("Profile 1: x is [2..64, 8]")
    expect(page.locator("#panel .nodes .node").last).to_contain_text("unchecked: aten.tanh")


def test_the_bodies_of_control_flow_are_drawn_and_linked(show):
    page = show(branching_plan().to_html())
    title = page.locator("#panel-title code")
    expect(page.locator("#diagram h3 code")).to_have_text(["sinc_default.true", "sinc_default.false"])
    expect(page.locator(".figure b").first).to_have_text("5 lower bound 5")
    page.locator(".segment").nth(1).click()
    page.click("text=runs TensorRT 0 of sinc_default.false")
    expect(title).to_have_text("sinc_default.false._run_on_acc_0")
    expect(page.locator("[data-graph='2'] .selected")).to_have_count(1)
    page.click("#next")
    expect(title).to_have_text("_run_on_acc_2")
    page.locator("[data-graph='1'] .segment").nth(1).click()
    expect(page.locator("#panel .nodes .title")).to_have_text(["aten.erfinv.default"])


def test_the_module_tree_points_at_the_culprit_and_unfolds_single_layers(show):
    page = show(dense_plan().to_html())
    expect(page.locator(".culprit .name")).to_have_text(
        ["layer1 … layer12"]
    )  # not the stem, which only follows
    expect(page.locator(".culprit")).to_contain_text("forced op")
    page.click(".unfold")
    expect(page.locator(".culprit .name")).to_have_count(13)
    page.click(".name >> text='layer7'")
    expect(page.locator("#panel-title")).to_have_text("features.block.layer7")
    expect(page.locator("#panel .title")).to_have_text(
        ["aten.cat.default", "aten.relu.default", "aten.mul.Tensor"]
    )
    page.locator("#tree .toggle").first.click()
    expect(page.locator(".twig")).to_have_count(1)


def brightness(page):
    return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])


def test_the_theme_follows_the_system(show, browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("Firefox's driver can't set the system's theme")
    assert brightness(show(layered(2).to_html(), color_scheme="dark")) < 50


def test_a_chosen_theme_survives_a_reload(show):
    page = show(layered(2).to_html())
    assert brightness(page) > 200
    page.click("#theme")
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert brightness(page) < 50
    page.click("#theme")
    assert brightness(page) > 200


def test_everything_is_legible_on_a_phone(show):
    plan = plan_of("|".join(["relu tanh neg erfinv abs erfinv"] * 8))
    page = show(reports.to_html(plan, "hf:an-organisation/a-model-with-a-long-name-8x7B"), width=390)
    assert page.evaluate(CUT_OFF) == [] == page.evaluate(OVERLAPS)
    assert page.locator("#diagram text", has_text="× 8").bounding_box()["height"] > 12
    bars = page.evaluate(
        "[...document.querySelectorAll('.bar')].map(bar => bar.getBoundingClientRect().width)"
    )
    assert bars == pytest.approx([bars[0], bars[0] / 2, 0], abs=1) and bars[0] > 40  # 16, 8 and no engines
    page.locator("#diagram text", has_text="3 ops each").evaluate("t => t.setAttribute('dy', -4)")
    assert page.evaluate(OVERLAPS) == ["3 ops each"]  # so the measure does see an overlap
    page = show(dense_plan().to_html(), width=390)
    assert page.evaluate(CUT_OFF) == []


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
    for part in ("h1", "#advice", "#fallbacks", "#repairs", "#checks", "#panel"):
        assert text in page.text_content(part)
    page.fill("#search", text)
    expect(page.locator("#panel .node")).to_have_count(7)
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_selector("#diagram.narrow")
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.evaluate(OVERLAPS) == []


def test_nothing_overlaps_or_overflows(show):
    for plan in (layered(40), partitioned(random_graph(1)), nasty_plan("wide_模块." * 60), plan_of("")):
        page = show(plan.to_html())
        for width in (390, 1100):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_selector("#diagram.narrow" if width < 640 else "#diagram:not(.narrow)")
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
