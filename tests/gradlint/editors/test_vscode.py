"""The packaged extension in code-server, a build of VS Code, with the real language server."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from gradlint.version import __version__

ROOT = Path(__file__).parents[3]
EXTENSION = ROOT / "editors/vscode"
MISSING = [name for name in ("npm", "code-server", "chromium") if not shutil.which(name)]
OFFLINE = ["--disable-telemetry", "--disable-update-check", "--disable-getting-started-override"]
SETTINGS = {
    "telemetry.telemetryLevel": "off",  # The built-in extensions do not heed the flag.
    "workbench.enableExperiments": False,
    "extensions.autoCheckUpdates": False,
    "json.schemaDownload.enable": False,
    "npm.fetchOnlinePackageInfo": False,
    "git.enabled": False,
    "workbench.startupEditor": "none",
    "chat.disableAIFeatures": True,
}
PATIENCE = 120_000


def test_the_extension_has_the_version_of_the_package():
    assert json.loads((EXTENSION / "package.json").read_text())["version"] == __version__


@pytest.fixture
def address(home, tmp_path):
    """Of a VS Code on loopback that has the extension, as `make vsix` packages it."""
    subprocess.run(["make", "vsix"], cwd=ROOT, check=True)
    # code-server needs the Node.js that was installed beside it.
    path = os.path.dirname(shutil.which("code-server")) + os.pathsep + os.environ["PATH"]
    env = os.environ | home | {"PATH": path, "EXTENSIONS_GALLERY": "{}"}
    code = ["code-server", "--extensions-dir", tmp_path / "extensions"]
    subprocess.run([*code, "--install-extension", EXTENSION / "gradlint.vsix"], env=env, check=True)
    (tmp_path / "code-server/User").mkdir(exist_ok=True)
    (tmp_path / "code-server/User/settings.json").write_text(json.dumps(SETTINGS))
    serve = [*code, "--auth=none", "--bind-addr=127.0.0.1:0", "--disable-workspace-trust"]
    with psutil.Popen([*serve, *OFFLINE], env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(at[0] for line in server.stdout if (at := re.search(r"http://127\S+", line)))
        finally:
            for process in [*server.children(recursive=True), server]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.fixture
def page():
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", only_loopback]
        )
        page = browser.new_page()
        page.set_default_timeout(PATIENCE)
        yield page


@pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)} on PATH")
def test_a_finding_is_shown_and_fixed_and_a_wrong_path_is_named(address, page, source):
    settings = source.parent / ".vscode/settings.json"
    settings.parent.mkdir()
    settings.write_text('{"gradlint.path": "my tools/gradlint"}')
    (source.parent / "my tools").symlink_to(Path(shutil.which("gradlint")).parent)
    page.goto(f"{address}?{urlencode({'folder': source.parent})}")
    page.get_by_role("treeitem", name="ops.py").click()
    page.wait_for_selector(".squiggly-error")
    page.locator(".view-line").first.click()
    page.keyboard.press("F8")
    expect(page.locator(".marker-widget")).to_contain_text("gradlint(GL101)", timeout=PATIENCE)
    expect(page.locator(".statusbar")).to_contain_text("Ln 10, Col 25", timeout=PATIENCE)

    page.keyboard.press("Control+.")
    page.locator(".action-widget .focused", has_text="* 3").wait_for()
    page.keyboard.press("Enter")
    page.wait_for_selector(".squiggly-error", state="detached")
    assert page.locator(".view-line", has_text="return grad * 3").count() == 1

    # The setting is changed in the editor, as its watch on the files may begin late.
    page.keyboard.press("F1")
    page.keyboard.type("Preferences: Open Workspace Settings (JSON)")
    page.locator(".quick-input-list .focused", has_text="Workspace Settings (JSON)").click()
    page.locator(".view-line span span", has_text="tools/gradlint").dblclick()
    page.keyboard.type("absent")
    page.keyboard.press("Control+s")
    page.get_by_text(re.compile('Cannot run ".*absent.* server"')).first.wait_for()
