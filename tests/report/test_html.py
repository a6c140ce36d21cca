"""The page, driven in headless Chromium where there is one, and the table for notebooks."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import fpconv
from fpconv.core.stats import Stats
from fpconv.report.document import Document, LayerChart
from fpconv.report.html import escaped
from fpconv.report.page import page_html
from fpconv.rescaling.report import RescaledModel, RescaleReport
from fpconv.shifts.tensors import Shift
from tests.browser import browser, open_page  # noqa: F401

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\">$source.1.w"
LONG = "model.diffusion_model.input_blocks.{}.transformer_blocks.0.attn1.to_q.weight"
JOBS = [fpconv.stats, fpconv.cast_file]


def model(count, name="layers.{}.w", **others):
    tensors = {name.format(n): np.full(2, n + 0.1, np.float32) for n in range(count)}
    save_file(tensors | {HOSTILE: np.array([1e9, 0.1], np.float32)} | others, "m.safetensors")
    return "m.safetensors"


class Page:
    def __init__(self, chrome, folder):
        self.chrome, self.path = chrome, folder / "r.html"

    def open(self, html=None, width=1280):
        if html:
            self.path.write_text(html, encoding="utf-8")
        open_page(self.chrome, self.path, width)

    def find(self, selector):
        return self.chrome.find_element("css selector", selector)

    def each(self, selector, fact="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((e) => {fact})"
        return self.chrome.execute_script(script, selector)

    def boxes(self, selector):
        boxes = self.each(selector, "e.getBoundingClientRect().toJSON()")
        return [box for box in boxes if box["width"]]

    def sort_by(self, title):
        self.chrome.find_element("xpath", f"//th[button='{title}']").click()

    def names(self):
        return self.each(".sortable td.name")

    def column(self, title):
        return self.each(f".sortable td:nth-child({self.each('.sortable th').index(title) + 1})")


@pytest.fixture
def page(browser, here):  # noqa: F811
    yield Page(browser, here)
    assert browser.title.startswith("fpconv") and browser.get_log("browser") == []


def test_a_page_is_self_contained_and_written_even_if_a_gate_fails(run, here):
    command = ("cast", model(3), "--to", "fp16", "--html", "r.html")
    assert run(*command, "--fail-on", "overflow").code == 3
    html = (here / "r.html").read_text()
    assert html.count('role="img"') == 2
    assert "<img" not in html and not re.search(r"https?:|href=", html)
    run(*command).refused("r.html", "--force")
    run("stats", "m.safetensors", "--html", "m.safetensors", "--force").refused(code=2)
    assert not (here / "m.fp16.safetensors").exists()


@pytest.mark.parametrize(
    ("job", "count", "largest"),
    [
        (fpconv.stats, 1_499, "max"),
        (fpconv.cast_file, 149, "largest"),
        pytest.param(fpconv.stats, 49_999, "max", marks=pytest.mark.exhaustive),
    ],
)
def test_sorting_filtering_and_paging(page, job, count, largest):
    job(model(count), to="fp16", html="r.html")
    page.open()
    assert page.names()[0] == HOSTILE
    assert page.find(".count").text == f"1–100 of {count + 1:,}"
    assert len(page.each(".sortable tbody tr, circle")) < 400
    page.find("input").send_keys("LAYERS")
    for act, first in [
        (lambda: page.find(".sortable th").click(), "layers.0.w"),
        (page.find(".next").click, "layers.100.w"),
        (lambda: page.sort_by(largest), f"layers.{count - 1}.w"),
    ]:
        assert page.each(".sortable .scroll", "(e.scrollTop = 300, e.scrollTop)") == [300]
        act()
        assert page.names()[0] == first
        assert page.each(".sortable .scroll", "e.scrollTop") == [0]
    page.find("input").send_keys(".12.")
    assert (page.names(), page.find(".count").text) == (["layers.12.w"], "1–1 of 1")


def test_a_format_matches_only_itself(page):
    halves = {"a": np.ones(2, np.float16), "b": np.ones(2, ml_dtypes.bfloat16)}
    fpconv.stats(model(2, **halves), html="r.html")
    page.open()
    page.find("option[value=bfloat16]").click()
    assert page.names() == ["b"]
    page.find("option").click()
    page.find("input").send_keys("float16")
    assert page.names() == ["a"]


def test_a_column_has_one_number_style(page):
    fpconv.cast_file(model(3, big=np.full(1200, 4096, np.float32)), to="fp16", html="r.html")
    page.open()
    page.sort_by("largest")
    assert page.column("largest") == ["1.00e+09", "4.10e+03", "2.10e+00", "1.10e+00", "1.00e-01"]
    assert page.column("values")[:2] == ["2", "1,200"]


@pytest.mark.parametrize("width", [320, 375, 800, 1280])
@pytest.mark.parametrize("job", JOBS)
def test_everything_is_legible_at_any_width(page, job, width):
    job(model(40, LONG), to="fp16", html="r.html")
    page.open(width=width)
    assert page.each("html", "e.scrollWidth")[0] <= width
    assert min(box["width"] for box in page.boxes("dd")) > 250
    labels = page.boxes("svg text")
    assert min(box["height"] for box in labels) >= 10
    assert all(box["left"] >= 0 and box["right"] <= width for box in labels)

    (before,) = page.boxes("tbody tr:first-child .name")
    page.each(".sortable .scroll", "e.scrollLeft = 9999")
    assert page.boxes("tbody tr:first-child .name") == [before]
    assert before["width"] < 0.5 * width


@pytest.mark.parametrize("job", JOBS)
def test_a_layer_that_overflows_is_the_worst(page, job):
    job(model(600), to="fp16", html="r.html")
    page.open()
    (overflowed,) = page.boxes("circle.overflow")
    assert overflowed["bottom"] < min(box["top"] for box in page.boxes("circle.series0"))
    assert page.find("text.worst").text.endswith("source.1")
    assert re.search("(leaves out|not counting) .* overflow", page.find("body").text)


def test_one_ruined_tensor_marks_its_layer(page):
    tensors = {f"layers.{n}.w": np.full(64, 0.1, np.float32) for n in range(5)}
    save_file(tensors | {"layers.3.bias": np.full(2, 1e-9, np.float32)}, "m.safetensors")
    fpconv.cast_file("m.safetensors", to="fp16", html="r.html")
    page.open()
    assert page.find("text.worst").text == "layers.3"
    assert "The worst is layers.3: 1 in float16" in page.find("body").text


def test_a_chart_marks_what_is_past_its_limit(page):
    peaks = {"float32": [10.0, None, 0.0, 7e4, float("nan"), float("inf")]}
    chart = LayerChart("Peaks", list("abcdef"), peaks, limit=("limit", 65504.0))
    page.open(page_html(Document("check", "m", [chart])))
    assert page.each("circle.series0") == ["a: 10 in float32", "d: 7e+04 in float32"]
    assert [title[0] for title in page.each("circle.over-limit, circle.overflow")] == list("def")
    assert page.find("text.worst").text == "e"


def test_an_onnx_page_names_each_kept_node_and_why(page):
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) '
        "<float[2] w = {0.5, 0.25}> { a = Mul(x, w) \n b = Exp(a) \n y = Exp(b) }"
    )
    for node, name in zip(graph.graph.node, ("scale", "first", HOSTILE), strict=True):
        node.name = name
    onnx.save(graph, "g.onnx")
    report = fpconv.cast_file("g.onnx", to="fp16", keep_op=["Exp"], verify=False, html="r.html")
    page.open()
    rows = page.each("[data-noun=node] tbody tr", "[...e.cells].map((c) => c.textContent)")
    assert ["first", "Exp", "--keep-op"] in rows and [HOSTILE, "Exp", "--keep-op"] in rows
    assert "--keep-op" in report._repr_html_()


@pytest.mark.parametrize("command", [("stats",), ("cast", "--to", "fp16")])
def test_gates_and_what_was_not_read_come_first(page, run, command):
    np.savez("a.npz", w=np.array([np.nan, 1], np.float32), odd=np.array([{}], object))
    assert run(*command, "a.npz", "--fail-on", "nan", "--html", "r.html").code == 3
    page.open()
    assert page.find(".lead + .banner.failed").text == "Failed\n--fail-on nan: 1 value is NaN in w"
    assert any("Not read" in text and "odd (" in text for text in page.each(".banner"))


def test_a_gate_that_passed_and_a_tip_are_shown(page):
    fpconv.cast_file(model(2), to="fp16", fail_on="nan", drop="layers.0.w", html="r.html")
    page.open()
    assert page.find(".banner.passed").text == "Passed\n--fail-on nan"
    assert "layers.0.w" in page.each("dd")
    assert page.find("pre").text.startswith("fpconv cast m.safetensors")


def test_a_cast_shows_its_check_and_its_shifts():
    import torch

    report = fpconv.Report("m", None, "float16")
    report.check = fpconv.check(torch.nn.Sequential(torch.nn.ReLU()), torch.full((2,), 1e5))
    report.rescale = RescaleReport("m", "float16", [RescaledModel("", [], {"a.w": Shift((-5,))})])
    html = page_html(report.document())
    assert "Running the output" in html and "Fails" in html and '["a.w","2^-5"]' in html


def test_a_target_that_is_not_a_format():
    tensor = fpconv.TensorReport("w", (16,), "float32", "nvfp4", None, Stats(16, overflow=1))
    html = page_html(fpconv.Report("m", "out", "nvfp4", [tensor], exponents={0: 16}).document())
    assert "w: overflow in nvfp4" in html and "Histogram of exponents" in html


def test_a_notebook_gets_a_small_table_with_no_script(here):
    cast = fpconv.cast_file(model(300), to="fp16")
    for report in (cast, fpconv.stats("m.safetensors"), fpconv.diff("m.safetensors", cast.output)):
        html = report._repr_html_()
        assert escaped(HOSTILE) in html and "The worst 10 of 301 tensors" in html
        assert len(html) < 8000 and not re.search("<(script|style|img)", html)
