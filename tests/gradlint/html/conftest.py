import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = next(found, None) or pytest.skip("needs Chromium on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable, args=QUIET, chromium_sandbox=not is_root
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML from a file. The page must ask for nothing, not complain, and link to itself."""
    context = browser.new_context(offline=True)
    file = tmp_path / "page.html"
    events = []
    context.on("request", lambda r: r.url.startswith(file.as_uri()) or events.append(r.url))
    context.on("console", lambda message: events.append(message.text))

    def open_page(html):
        file.write_text(html, encoding="utf-8")
        page = context.new_page()
        page.goto(file.as_uri())
        ids = page.eval_on_selector_all("[id]", "all => all.map(each => '#' + each.id)")
        links = page.eval_on_selector_all("a", "all => all.map(a => a.getAttribute('href'))")
        assert len(ids) == len(set(ids)) and set(links) <= set(ids)
        return page

    yield open_page
    context.close()
    assert events == []
