"""Getting around the page: the panel, the keyboard, the search and the browser's Back."""

import re

from tests.tools.browsing import expect
from tests.tools.plans import branching_plan, dense_plan, layered, noted_plan, plan_of

TITLE, HITS = "#panel-title", "#panel .hit .title"


def test_the_next_segment_is_the_neighbour_in_run_order(show):
    page = show(layered(8).to_html())
    title, boxes = page.locator(TITLE), page.locator(".segment")
    boxes.nth(1).click()
    expect(title).to_have_text("PyTorch 1 _run_on_gpu_1")
    expect(page.locator("#panel")).to_contain_text("gpu is PyTorch")
    page.fill("#repeat", "4")
    page.press("#repeat", "Enter")
    expect(title).to_contain_text("PyTorch 7")
    boxes.nth(2).click()
    expect(title).to_contain_text("TensorRT 8")
    expect(page.locator("#panel .nodes .title")).to_have_text(
        [f"aten.{op}.default" for op in ("neg", "relu", "tanh")]
    )
    page.click("#next")
    expect(title).to_contain_text("PyTorch 9")
    expect(page.locator("#repeat")).to_have_value("5")
    page.click("#previous")
    page.keyboard.press("ArrowLeft")
    expect(title).to_contain_text("PyTorch 7")
    page.fill("#repeat", "99")
    page.press("#repeat", "Enter")
    expect(title).to_contain_text("PyTorch 13")
    boxes.last.click()
    expect(page.locator("#next")).to_have_text("Last segment")


def test_inputs_and_outputs_lead_to_their_segments(show):
    page = show(layered(3).to_html())
    page.locator(".segment").first.click()
    expect(page.locator(".inputs")).to_contain_text("an input of the model")
    page.click(".outputs >> text=to PyTorch 1")
    expect(page.locator(TITLE)).to_contain_text("PyTorch 1")
    expect(page.locator(".inputs .marked .title")).to_have_text("tanh_default")
    page.click(".inputs >> text=from TensorRT 0")
    expect(page.locator(".nodes .marked .title")).to_have_text("aten.tanh.default")


def test_the_keyboard_goes_into_the_panel_and_back(show):
    page = show(plan_of("|".join(["relu " * 40 + "erfinv"] * 4)).to_html())
    page.set_viewport_size({"width": 1360, "height": 500})
    box, panel = page.locator(".segment").first, page.locator("#panel")
    box.press("Enter")
    expect(panel).to_be_focused()
    behind = page.evaluate("scrollY")
    for key in ("ArrowDown", "End", "PageDown", "Space"):
        page.keyboard.press(key)
    assert page.evaluate("[scrollY, document.getElementById('panel-body').scrollTop > 1000]") == [
        behind,
        True,
    ]
    page.keyboard.press("Tab")
    expect(page.locator("#close")).to_be_focused()
    page.keyboard.press("Escape")
    expect(box).to_be_focused()
    box.press("Enter")
    page.focus("#repeat")
    page.keyboard.type("3")
    page.keyboard.press("Escape")
    expect(panel).to_be_hidden()
    expect(box).to_be_focused()


def test_enter_and_down_in_the_search(show):
    page = show(layered(8).to_html())
    page.keyboard.press("/")
    page.keyboard.type("erfinv")
    for key in ("ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    expect(page.locator("#search")).to_be_focused()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(TITLE)).to_contain_text("PyTorch 3")
    page.press("#search", "Enter")
    expect(page.locator(TITLE)).to_contain_text("PyTorch 1")
    page.keyboard.press("Escape")
    expect(page.locator("#search")).to_be_focused()


def test_exact_matches_come_first_and_weights_last(show):
    page = show(dense_plan().to_html())
    page.fill("#search", "features.block.layer1")
    exact, others = page.locator("#panel .nodes").all()
    expect(exact.locator(".title")).to_have_text(["aten.cat.default", "aten.relu.default", "aten.mul.Tensor"])
    expect(others.locator(".node")).to_have_count(9)  # layers 10 to 12
    page.fill("#search", "conv")  # in a module's name, on a source line, and in a weight's name
    expect(page.locator(HITS)).to_have_text(
        ["aten.mul.Tensor"] * 12 + ["aten.relu.default"] * 12 + ["get_attr"] * 12
    )


def test_the_search_finds_what_explain_does(show):
    names = {
        dense_plan: [
            *("features.block.layer*", "features.*.conv1", "block.layer?.act", "features.block.layer[23]"),
            *("forced op", "engine too small", "min_block_size", "_run_on_acc_3", "TensorRT 3", "PyTorch 0"),
            *(
                "aten::cat",
                "torch.ops.aten.mul",
                "DenseLayer",
                "dense.py:23",
                "src/dense.py:23",
                "relu_default_2",
            ),
        ],
        noted_plan: ["wrong values", "unchecked", "in place"],
        branching_plan: ["sinc_default.true._run_on_gpu_1", "control flow"],
    }
    for make, queries in names.items():
        plan = make()
        page = show(plan.to_html())
        for query in queries:
            many = re.search(r": (\d+) nodes$", plan.explain(query).split("\n")[0])
            page.fill("#search", query)
            expect(page.locator("#panel-body"), query).to_contain_text(
                f"Exact matches: {many[1] if many else 1} node"
            )


def test_every_word_must_match(show):
    page = show(layered(8).to_html())
    for query, found in {
        "layers.3.": 4,
        "TANH layers.3": 1,
        "(nothing*": 0,
        "[z-a]*": 0,
        "_run_on_gpu": 8,
    }.items():
        page.fill("#search", query)
        expect(page.locator("#panel .node")).to_have_count(found)
    expect(page.locator(".segment:not(.dim)")).to_have_count(2)
    page.fill("#search", "")
    expect(page.locator("#panel")).to_be_hidden()


def test_a_hit_is_marked_however_far_down_and_there_is_a_way_back(show):
    page = show(plan_of("relu " * 450 + "tanh " + "relu " * 300).to_html())
    page.fill("#search", "relu")
    page.click("#panel .more")
    expect(page.locator(HITS)).to_have_count(400)
    page.locator(HITS).nth(390).click()
    marked = page.locator("#panel .marked")
    expect(page.locator(TITLE)).to_contain_text("TensorRT 0")
    for way_back in (lambda: page.click("#back"), lambda: page.evaluate("history.back()")):
        expect(marked).to_contain_text("relu_default_390 ")
        expect(marked).to_be_in_viewport()
        way_back()
        expect(page.locator(TITLE)).to_have_text("Search: relu")
        expect(marked).to_be_in_viewport()
        expect(marked).to_be_focused()
        page.keyboard.press("Enter")
        page.wait_for_function("history.state?.depth === 2")
    page.click("text=Show earlier (200)")
    expect(page.locator("#panel .nodes .node")).to_have_count(400)


def test_a_weight_leads_to_the_segment_that_holds_it(show):
    page = show(dense_plan().to_html())
    page.fill("#search", "layer2_conv_weight")
    page.click("text=read by TensorRT 3")
    expect(page.locator(".held .marked .title")).to_have_text("layer2_conv_weight")


def test_back_closes_the_panel_and_closing_leaves_no_history(show):
    page = show(layered(8).to_html(), width=390)
    panel = page.locator("#panel")
    page.locator(".segment").nth(1).click()
    page.click("#next")
    assert panel.bounding_box()["width"] == 390
    page.evaluate("history.back()")
    expect(panel).to_be_hidden()
    expect(page.locator(".segment").nth(2)).to_be_in_viewport()
    page.evaluate("history.forward()")
    page.click(".inputs .link")
    page.click("#close")
    page.wait_for_function("history.state === null")
    expect(panel).to_be_hidden()
