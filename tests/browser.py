"""Headless Chromium, for the tests of pages. They are skipped where there is none."""

import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs a browser: chromium and chromedriver are not on the PATH")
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


def open_page(browser, path, width=1280):
    """Load the file on a screen of that width. A window cannot be as narrow as a phone."""
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(path.resolve().as_uri())
