"""The page, driven in headless Chromium where there is one, and the table for notebooks."""

import re
from functools import partial
from math import inf

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file
from selenium.webdriver import Keys

import fpconv
from fpconv.core.stats import Stats
from fpconv.report.document import Document, LayerChart
from fpconv.report.html import escaped
from fpconv.report.page import page_html
from fpconv.rescaling.report import RescaledModel, RescaleReport
from fpconv.shifts.tensors import Shift
from tests.browser import browser, open_page  # noqa: F401
from tests.rescaling.planted import language_model

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\">$source.1.w"
LONG = "model.diffusion_model.input_blocks.{}.transformer_blocks.0.attn1.to_q.weight"
JOBS = [fpconv.stats, partial(fpconv.cast_file, all=True)]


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

    def row(self, name):
        table = "[data-noun=tensor]"
        rows = self.each(f"{table} tbody tr", "[...e.cells].map((c) => c.textContent)")
        return dict(
            zip(self.each(f"{table} th"), next(r for r in rows if r[0] == name), strict=True)
        )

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
        (fpconv.stats, 149, "max"),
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


@pytest.mark.parametrize("width", [320, 800, 1280])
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
    assert f"The worst is {HOSTILE[:-2]}: 1 value" in page.find("body").text
    assert re.search("(leaves out|not counting) .* overflow", page.find("body").text)


@pytest.mark.parametrize("job", [fpconv.stats, partial(fpconv.cast_file, all=True)])
def test_of_several_layers_that_overflow_the_worst_is_named(page, job):
    peaks = [[7e4, 1], [1e9, 1e6], [1e5, 1], [1e6, 1e6], [1, 0.1]]
    tensors = {f"layers.{n}.w": np.array(values, np.float32) for n, values in enumerate(peaks)}
    save_file(tensors, "m.safetensors")
    job("m.safetensors", to="fp16", html="r.html")
    page.open()
    assert page.find("text.worst").text == "layers.1" and page.names()[0] == "layers.1.w"
    assert "The worst is layers.1: 2 values, up to 1e+09," in page.find("body").text


def test_a_chart_of_modules_is_labelled_by_their_layers(page):
    parts = ("layer.0.SelfAttention.q", "layer.0.SelfAttention.v", "layer.1.DenseReluDense.wo")
    names = [f"encoder.block.{n}.{part}" for n in range(24) for part in parts]
    peaks = [1e5 * (n % 7) for n in range(len(names))]
    series = {"float32": peaks, "float16": [inf if peak else 0 for peak in peaks]}
    page.open(page_html(Document("check", "m", [LayerChart("Peaks", names, series)])))
    assert page.each("svg svg text") == [f"encoder.block.{n}" for n in range(24)]
    assert f"The worst is {names[6]}: overflow in float16" in page.find("body").text


def test_after_back_the_filter_and_the_rows_agree(page):
    fpconv.stats(model(20, b=np.ones(2, np.float16)), html="r.html")
    page.open()
    page.chrome.execute_script("addEventListener('unload', () => {})")  # so it loads afresh
    page.find("input").send_keys("layers.12")
    page.find("option[value=float32]").click()
    page.chrome.get("about:blank")
    page.chrome.back()
    filters = page.each("input", "e.value") + page.each("select", "e.selectedIndex")
    assert len(page.names()) == (1 if filters[0] else 21 if any(filters) else 22)


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize(
    ("job", "to", "matter"),
    [
        (
            fpconv.stats,
            "fp16,bf16,e4m3",
            ["verdict", "overflow", "error", "fp16 overflow", "bf16 vs std"],
        ),
        (partial(fpconv.cast_file, all=True), "fp16", ["overflow", "error"]),
    ],
)
def test_the_columns_that_matter_are_on_screen(page, job, to, matter, width):
    job(model(9, LONG), to=to, html="r.html")
    page.open(width=width)
    edge = (
        "e.getBoundingClientRect().right <= e.closest('.scroll').getBoundingClientRect().right + 1"
    )
    assert set(matter) <= set(page.each("th", f"{edge} && e.textContent"))
    clipped = page.each(".scroll", "e.scrollWidth > e.clientWidth + 1")
    assert page.each(".more", "e.checkVisibility({visibilityProperty: true})") == clipped
    assert any(clipped) or width > 390


def test_the_pinned_column_hides_no_focus(page):
    fpconv.stats(model(9, LONG), html="r.html")
    page.open(width=390)
    page.each(".sortable th:last-child button", "e.focus()")
    for _ in page.each(".sortable th")[2:]:
        page.chrome.switch_to.active_element.send_keys(Keys.SHIFT, Keys.TAB)
        (focus,), (pinned,) = page.boxes(":focus"), page.boxes(".sortable th:first-child")
        assert pinned["right"] <= focus["left"] + 1 and focus["right"] <= 390


def test_what_was_not_measured_is_blank_and_says_why(page):
    tensors = {"ids": np.arange(6), "inv_freq": np.full(4, 0.1, np.float32)}
    fpconv.cast_file(model(1, **tensors), to="bf16", html="r.html")
    page.open()
    ids, fragile = page.row("ids"), page.row("inv_freq")
    assert (ids["values"], ids["error"], ids["largest"], ids["overflow"]) == ("6", "", "", "")
    assert ids["note"] == "not a float tensor" and fragile["error"] == ""
    assert fragile["note"].startswith("fragile") and page.row("layers.0.w")["error"] == "9.77e-04"


def test_a_tensor_that_a_scheme_leaves_dense_has_no_error(page):
    language_model("llama").save_pretrained("m")
    for job, error, why in (
        (fpconv.stats, "fp8-channel error", "kept because"),
        (fpconv.cast_file, "error", "note"),
    ):
        job("m", to="fp8-channel", html="r.html", force=True)
        page.open()
        scaled, dense = page.row("model.layers.0.mlp.up_proj.weight"), page.row("model.norm.weight")
        assert 0.01 < float(scaled[error]) < 0.04
        assert dense[why] or dense["to"] != "fp8-channel"
        assert dense[error] == "" or not dense[why]


@pytest.mark.parametrize("width", [390, 1280])
def test_stats_opens_with_its_choice(page, run, width):
    line = run("stats", model(9), "--html", "r.html").out.splitlines()[0]
    page.open(width=width)
    assert page.find("h1 + .lead").text == line and line.startswith("Choose bf16: fp16 would")
    assert page.boxes("pre")[0]["bottom"] < 800
    assert page.find("pre").text == "fpconv cast m.safetensors --to bf16"


def save_graph(body, **weights):
    graph = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[64] x) => (float[64] y) {{ {body} }}'
    )
    arrays = (np.asarray(values, np.float32) for values in weights.values())
    graph.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays, weights))
    onnx.save(graph, "g.onnx")
    return "g.onnx"


@pytest.mark.parametrize(
    ("flags", "code", "banner", "advice"),
    [
        ("--tolerance 1e-9 --convert-io", 3, "failed", "--tolerance"),
        ("--no-verify", 0, "warning", "fpconv check g.onnx g.fp16.onnx"),
    ],
)
def test_a_failed_or_skipped_verification_comes_first(page, run, flags, code, banner, advice):
    source = save_graph("y = Mul(x, w)", w=np.linspace(0.1, 1, 64))
    assert run("cast", source, "--to", "fp16", "--html", "r.html", *flags.split()).code == code
    page.open()
    assert page.find(f".lead + .banner.{banner}")
    assert page.find("section h2").text == "What to do next" and advice in page.find("section").text
    assert "no finite values" not in page.find("body").text
    for command in page.each("pre"):
        assert run(*command.split()[1:]).code == 0


def test_a_clamped_mask_says_so(page):
    body = "a = Mul(x, w)\n keep = Less(x, w)\n b = Where(keep, a, mask)\n y = Softmax(b)"
    source = save_graph(body, w=np.linspace(0.1, 1, 64), mask=-1e9)
    fpconv.cast_file(source, to="fp16", html="r.html")
    page.open()
    mask = page.row("mask")
    assert mask["note"].startswith("mask constant: -1e+09 became") and mask["error"] == ""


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
    assert page.each("circle.series0") == ["a: 10 in float32", "d: 70,000 in float32"]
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
    assert "would overflow in nvfp4" in html and "Histogram of exponents" in html


def test_a_notebook_gets_a_small_table_with_no_script(here):
    cast = fpconv.cast_file(model(300), to="fp16", all=True)
    for report in (cast, fpconv.stats("m.safetensors"), fpconv.diff("m.safetensors", cast.output)):
        html = report._repr_html_()
        assert escaped(HOSTILE) in html and "The worst 10 of 301 tensors" in html
        assert len(html) < 8000 and not re.search("<(script|style|img)", html)
