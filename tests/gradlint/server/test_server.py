import asyncio
import json
import subprocess
import sys
from unittest import mock

from lsprotocol import types as lsp
from pygls.workspace import PositionCodec

from gradlint.server import session
from gradlint.server.buffer import Buffer

SQUARE = """\
import torch


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x"""
CORRECT = SQUARE.replace("grad * x", "2 * grad * x")
AWKWARD = "# coding: latin-1\n# \x0c \u2028 é\n" + SQUARE.replace(
    "return grad", "_ = '😀😀'; return grad"
)
EVERYWHERE = lsp.Range(lsp.Position(0, 0), lsp.Position(99, 0))


def codes(diagnostics):
    return [each.code for each in diagnostics]


def test_columns_count_utf16_and_only_line_ends_end_lines(editor):
    (found,) = editor.open("é ops.py", AWKWARD.replace("\n", "\r\n"))
    assert (found.code, found.source) == ("GL101", "gradlint")
    assert found.severity == lsp.DiagnosticSeverity.Error
    assert found.range.start == lsp.Position(14, 27)
    assert editor.split("é ops.py", found.range)[1] == "grad * x"
    assert editor.change("é ops.py", "2 * x * grad", found.range) == []

    (found,) = editor.open("cube.py", SQUARE.replace("return x * x", "_ = '😀'; return x**3"))
    (related,) = found.related_information
    assert related.location.uri == editor.uri("cube.py")
    assert editor.split("cube.py", related.location.range)[1] == "x**3"
    assert editor.close("cube.py") == []


def test_columns_follow_the_encoding_that_the_client_prefers(start_editor):
    editor = start_editor(general=lsp.GeneralClientCapabilities(position_encodings=["utf-8"]))
    (found,) = editor.open("ops.py", AWKWARD)
    assert found.range.start == lsp.Position(14, 31)


def test_each_action_settles_the_finding_and_keeps_the_rest(editor):
    text = AWKWARD.replace("\n", "\r\n")
    (found,) = editor.open("ops.py", text)
    assert editor.actions("ops.py", lsp.Range(lsp.Position(0, 0), lsp.Position(1, 0))) == []
    fix, declare, ignore = editor.actions("ops.py", found.range)
    assert "can change the gradient" in fix.title and "deliberate" in declare.title
    assert editor.apply("ops.py", fix) == []
    assert editor.texts["ops.py"].startswith(text.removesuffix("grad * x"))
    editor.change("ops.py", text)
    assert editor.apply("ops.py", declare) == []
    assert editor.texts["ops.py"] == text.replace("tion):", "tion):  # gradlint: scale=0.5")
    editor.change("ops.py", text)
    assert editor.apply("ops.py", ignore) == []
    assert editor.texts["ops.py"] == text + "  # gradlint: ignore[GL101]"


def test_a_declaration_joins_the_comment_that_is_there(editor):
    cube = SQUARE.replace("x * x", "x**3")
    for name, source, before, after in [
        ("a.py", SQUARE, "# gradlint: scale=3", "# gradlint: scale=0.5"),
        ("b.py", cube, "# gradlint: no-replay", "# gradlint: surrogate, no-replay"),
        ("c.py", cube, "# type: ignore", "# type: ignore  # gradlint: surrogate"),
    ]:
        editor.open(name, source.replace("tion):", f"tion):  {before}"))
        (action,) = [a for a in editor.actions(name, EVERYWHERE) if "deliberate" in a.title]
        assert editor.apply(name, action) == []
        assert editor.texts[name] == source.replace("tion):", f"tion):  {after}")

    # No comment can follow a backslash, so it goes above.
    editor.open("d.py", SQUARE.replace("grad * x", "grad * \\\n            x"))
    (action,) = [a for a in editor.actions("d.py", EVERYWHERE) if "Ignore" in a.title]
    assert editor.apply("d.py", action) == []
    assert "        # gradlint: ignore[GL101]\n        return grad * \\" in editor.texts["d.py"]


def test_fix_all_applies_the_safe_fixes_as_a_versioned_edit(start_editor):
    edits = lsp.WorkspaceEditClientCapabilities(document_changes=True)
    editor = start_editor(workspace=lsp.WorkspaceClientCapabilities(workspace_edit=edits))
    text = "# coding: latin-1\n# é\n" + CORRECT.replace("ctx, x", "ctx, x, flag: bool") + "\n"
    assert codes(editor.open("ops.py", text)) == ["GL401"]
    (action,) = editor.actions("ops.py", EVERYWHERE, only=["source.fixAll"])
    assert action.edit.document_changes[0].text_document.version == 0
    assert editor.apply("ops.py", action) == []
    assert editor.texts["ops.py"] == text.replace("grad * x", "grad * x, None")


def test_it_survives_typing(editor):
    assert editor.open("untitled:Untitled-1", "") == []
    for end in range(len(SQUARE)):
        editor.send("untitled:Untitled-1", SQUARE[:end])
    assert codes(editor.change("untitled:Untitled-1", SQUARE + " * (")) == ["GL001"]
    assert editor.actions("untitled:Untitled-1", EVERYWHERE) == []
    assert codes(editor.change("untitled:Untitled-1", SQUARE)) == ["GL101"]
    assert editor.actions("never_opened.py", EVERYWHERE) == []
    assert editor.alerts == []


def test_it_follows_the_configuration_and_survives_a_bad_one(start_editor):
    watching = lsp.DidChangeWatchedFilesClientCapabilities(dynamic_registration=True)
    workspace = lsp.WorkspaceClientCapabilities(did_change_watched_files=watching)
    editor = start_editor(workspace=workspace)
    (editor.folder / "gradlint.toml").write_text("ignor = [")
    assert codes(editor.open("ops.py", SQUARE)) == ["GL101"]
    assert codes(editor.change("ops.py", SQUARE + "\n")) == ["GL101"]
    (alert,) = editor.alerts
    assert "gradlint.toml" in alert
    assert [each.method for each in editor.registrations] == ["workspace/didChangeWatchedFiles"]
    for config, expected in [('ignore = ["GL1"]', []), ("", ["GL101"]), ('exclude = ["o*"]', [])]:
        editor.write("gradlint.toml", config)
        assert codes(editor.diagnostics("ops.py")) == expected


def test_it_follows_an_imported_file_on_disk_and_in_its_buffer(editor):
    slope = "def slope(x):\n    return {} * x\n".format
    (editor.folder / "helpers.py").write_text(slope(2))
    text = "from helpers import slope\n" + SQUARE.replace("grad * x", "grad * slope(x)")
    assert editor.open("ops.py", text) == []
    editor.write("helpers.py", slope(3))
    assert codes(editor.diagnostics("ops.py")) == ["GL101"]
    editor.open("helpers.py", slope(2))
    assert editor.diagnostics("ops.py") == []
    editor.close("helpers.py")
    assert codes(editor.diagnostics("ops.py")) == ["GL101"]

    editor.write("writes.py", "def halve(t):\n    _ = '😀'; t.div_(2)\n    return t\n")
    text = "from writes import halve\n" + SQUARE.replace("grad * x", "halve(grad) * 4 * x")
    (found,) = editor.open("other.py", text)
    (there,) = [each.location for each in found.related_information]
    assert (there.uri, there.range.start) == (editor.uri("writes.py"), lsp.Position(1, 14))


def test_stdin_is_checked_with_the_configuration_of_its_filename(tmp_path):
    (tmp_path / "lenient").mkdir()
    (tmp_path / "lenient/gradlint.toml").write_text('ignore = ["GL101"]')
    (tmp_path / "ops.py").write_text(CORRECT)
    for name, expected in [("ops.py", [("ops.py", "GL101")]), ("lenient/ops.py", [])]:
        command = ["check", "--output-format", "json", "--stdin-filename", name, "-"]
        done = subprocess.run(
            [sys.executable, "-m", "gradlint", *command],
            input=SQUARE,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert [(f["path"], f["code"]) for f in json.loads(done.stdout)["findings"]] == expected


def test_a_fault_in_gradlint_is_shown_and_leaves_nothing_stale(tmp_path):
    server, path = mock.Mock(), tmp_path / "ops.py"

    async def shown_after_an_edit(open_buffers):
        open_buffers.update(Buffer(path.as_uri(), str(path), SQUARE, 0, PositionCodec()))
        count = await open_buffers.consult(path.as_uri(), lambda each: len(each.result.findings))
        return count, codes(server.text_document_publish_diagnostics.call_args[0][0].diagnostics)

    async def edit_three_times():
        open_buffers = session.Session(server)
        assert await shown_after_an_edit(open_buffers) == (1, ["GL101"])
        with mock.patch.object(session, "Analysis", side_effect=KeyError("k")):
            assert await shown_after_an_edit(open_buffers) == (None, [])
        assert await shown_after_an_edit(open_buffers) == (1, ["GL101"])

    asyncio.run(edit_three_times())
    (alert,) = server.window_show_message.call_args_list
    assert alert[0][0].message == "gradlint failed with KeyError: 'k'"
