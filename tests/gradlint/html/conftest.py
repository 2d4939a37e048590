import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import sync_playwright
from websockets.sync.client import connect

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FIREFOX_PREFERENCES = {
    "layout.css.prefers-color-scheme.content-override": 0,  # Dark.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "app.normandy.enabled": False,
    "nimbus.rollouts.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
}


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


class Chromium:
    def __init__(self, page, file):
        self.page, self.file, self.evaluate = page, file, page.evaluate

    def open(self, html, width):
        self.file.write_text(html, encoding="utf-8")
        self.page.set_viewport_size({"width": width, "height": 800})
        self.page.goto(self.file.as_uri())


class Firefox:
    """Driven by WebDriver BiDi, as Playwright needs a Firefox of its own making."""

    def __init__(self, socket, file):
        self.socket, self.file = socket, file
        self.call("session.new", capabilities={})
        self.tab = self.call("browsingContext.create", type="tab")

    def call(self, method, **params):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        reply = json.loads(self.socket.recv(timeout=120))
        assert reply["type"] == "success", reply
        return reply["result"]

    def open(self, html, width):
        self.file.write_text(html, encoding="utf-8")
        context, size = self.tab["context"], {"width": width, "height": 800}
        self.call("browsingContext.setViewport", context=context, viewport=size)
        self.call(
            "browsingContext.navigate", context=context, url=self.file.as_uri(), wait="complete"
        )

    def evaluate(self, script):
        as_json = f"Promise.resolve({script}).then(value => JSON.stringify(value ?? null))"
        target = {"context": self.tab["context"]}
        reply = self.call("script.evaluate", expression=as_json, target=target, awaitPromise=True)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])


def firefox_in(folder):
    found = filter(None, map(shutil.which, ("firefox", "firefox-esr")))
    executable = next(found, None) or pytest.skip("needs Firefox on PATH")
    lines = [f'user_pref("{key}", {json.dumps(x)});' for key, x in FIREFOX_PREFERENCES.items()]
    (folder / "user.js").write_text("\n".join(lines))
    command = [executable, "--headless", "--profile", folder, "--remote-debugging-port", "0"]
    env = {**os.environ, "HOME": str(folder)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            address = next(
                found[0] for line in process.stderr if (found := re.search("ws:.*", line))
            )
            with connect(f"{address}/session", max_size=None, proxy=None) as socket:
                yield Firefox(socket, folder / "page.html")
        finally:
            process.terminate()


@pytest.fixture(scope="module", params=["chromium-light", "chromium-dark", "firefox-dark"])
def viewer(request, tmp_path_factory):
    """Each browser and theme in turn, with `open(html, width)` and `evaluate(script)`."""
    name, theme = request.param.split("-")
    folder = tmp_path_factory.mktemp(name)
    if name == "firefox":
        yield from firefox_in(folder)
    else:
        with request.getfixturevalue("browser").new_context(
            offline=True, color_scheme=theme
        ) as context:
            yield Chromium(context.new_page(), folder / "page.html")
