"""The page, driven in headless Chromium where there is one."""

import os
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import fpconv

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\">$source.1.w"


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    for flag in ("--headless", "--no-first-run", *(f"--disable-{what}" for what in quiet)):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def model(count):
    tensors = {f"layers.{n}.w": np.full(2, n + 0.1, np.float32) for n in range(count)}
    save_file(tensors | {HOSTILE: np.array([1e9, 0.1], np.float32)}, "m.safetensors")
    return "m.safetensors"


def test_a_page_is_self_contained_and_written_even_if_a_gate_fails(run, here):
    command = ("cast", model(3), "--to", "fp16", "--html", "r.html")
    run(*command, "--fail-on", "overflow").refused(code=3)
    page = (here / "r.html").read_text()
    assert page.count("<svg") == 2 and "<img" not in page and not re.search(r"https?:|href=", page)
    run(*command).refused("r.html", "--force")
    run("stats", "m.safetensors", "--html", "m.safetensors", "--force").refused(code=2)
    assert not (here / "m.fp16.safetensors").exists()


@pytest.mark.parametrize(("job", "count"), [(fpconv.stats, 49_999), (fpconv.cast_file, 149)])
def test_sorting_filtering_and_paging(browser, here, job, count):
    job(model(count), to="fp16", html="r.html")
    browser.get((here / "r.html").as_uri())

    def find(selector):
        return browser.find_element("css selector", selector)

    def first():
        return find("#tensors td").text

    assert first() == HOSTILE and find("#count").text == f"1–100 of {count + 1:,}"
    assert len(browser.find_elements("css selector", "#tensors tbody tr, circle")) < 400
    find("#filter").send_keys("LAYERS")
    find("#tensors th").click()
    find("#next").click()
    assert first() == "layers.100.w"
    browser.find_element("xpath", "//th[.='max' or .='largest']").click()
    assert first() == f"layers.{count - 1}.w"
    find("#filter").send_keys(".12.")
    assert (first(), find("#count").text) == ("layers.12.w", "1–1 of 1")
    assert browser.title.startswith("fpconv") and browser.get_log("browser") == []
