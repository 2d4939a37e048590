"""The set-up that the manual gives, in a headless Neovim."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[3] / "docs/editors.md"
SESSION = """
assert(vim.wait(60000, function() return #vim.diagnostic.get(0) > 0 end), "no diagnostic came")
local shown = vim.diagnostic.get(0)
vim.api.nvim_win_set_cursor(0, { shown[1].lnum + 1, shown[1].col })
local function is_fix(action) return action.title:find("* 3", 1, true) end
vim.lsp.buf.code_action({ apply = true, filter = is_fix })
assert(vim.wait(60000, function() return #vim.diagnostic.get(0) == 0 end), "the diagnostic stayed")
vim.cmd("silent write")
io.stdout:write(vim.json.encode(shown))
"""


@pytest.mark.skipif(not shutil.which("nvim"), reason="needs Neovim 0.11 or later on PATH")
def test_a_finding_is_shown_and_fixed(source, home, tmp_path):
    (set_up,) = re.findall(r"(?s)```lua\n(.*?)```", MANUAL.read_text())
    (tmp_path / "init.lua").write_text(set_up)
    (tmp_path / "session.lua").write_text(SESSION)
    line = source.read_bytes().splitlines()[9]
    command = ["nvim", "--headless", "-u", "init.lua", source, "+luafile session.lua", "+qa!"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | home, capture_output=True, text=True, timeout=200
    )
    assert done.stdout, done.stderr
    (shown,) = json.loads(done.stdout)
    assert (shown["source"], shown["code"], shown["lnum"]) == ("gradlint", "GL101", 9)
    assert line[shown["col"] : shown["end_col"]] == b"grad"
    assert source.read_bytes().endswith(b"return grad * 3\n")
