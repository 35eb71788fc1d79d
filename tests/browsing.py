"""What the tests of the pages share. They open files, with no network.

The browser is Chromium, or with THALWEG_TEST_BROWSER=firefox, the Firefox on PATH. That takes
Playwright 1.58, since 1.66 sends a command that Firefox 153 lacks.
"""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

IS_FIREFOX = os.environ.get("THALWEG_TEST_BROWSER") == "firefox"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
NASTY = "</script><b>x"

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if IS_FIREFOX:
            path = shutil.which("firefox") or shutil.which("firefox-esr")
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path)
        else:
            yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


@contextmanager
def new_tab(browser):
    """An error or a request from it, or from another of its context, fails the test."""
    options = {} if IS_FIREFOX else {"offline": True}
    context, faults = browser.new_context(viewport=DESKTOP, **options), []
    context.on("weberror", lambda fault: faults.append(fault.error))
    context.on("console", lambda message: message.type == "error" and faults.append(message.text))
    context.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    yield context.new_page()
    context.close()
    assert faults == []


@pytest.fixture
def page(browser):
    with new_tab(browser) as tab:
        yield tab


def leave_and_come_back(page, folder):
    if IS_FIREFOX:
        pytest.skip("in Firefox, Playwright never sees Back finish")
    (elsewhere := folder / "elsewhere.html").write_text("<!doctype html><p>Elsewhere")
    page.goto(elsewhere.as_uri())
    page.evaluate("setTimeout(() => history.back())")  # a page from the cache fires no "load"
    expect(page.locator("main")).to_be_visible(timeout=30_000)
    page.wait_for_function("document.readyState === 'complete'")


def numbers(text):
    return [float(part) for part in text.replace("−", "-").strip("()").split(", ")]


def fits_the_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def valley(w):
    return (w[0] - 3) ** 2 + 4 * (w[1] + 1) ** 2, np.array([2 * (w[0] - 3), 8 * (w[1] + 1)])
