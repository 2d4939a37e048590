"""`python -m gradlint.process.kernel x.ipynb`: runs the code cells in order, in one namespace."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import shlex
import sys
import traceback
from types import ModuleType
from typing import Any

from gradlint.core.findings import Location, display_path
from gradlint.process.notebook import MAGIC_FUNCTION, RunnableNotebook

_FOR_THE_DISPLAY = ("%matplotlib", "%load_ext", "%reload_ext", "%autoreload", "%config")


def run(notebook: RunnableNotebook) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    namespace = vars(main)
    namespace |= {MAGIC_FUNCTION: functools.partial(_magic, namespace), "display": _display}
    sys.path[0] = os.path.dirname(notebook.path)
    os.environ.setdefault("MPLBACKEND", "agg")  # Or `plt.show()` would wait for a window to close.
    flags, loop = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, None
    for number, tree in notebook.cells():
        try:
            code = compile(tree, notebook.path, "exec", flags, dont_inherit=True)
            if (awaitable := eval(code, namespace)) is not None:
                import asyncio

                loop = loop or asyncio.new_event_loop()
                loop.run_until_complete(awaitable)
        except Exception as error:
            _show(error, notebook)
            sys.exit(f"{display_path(notebook.path)} stopped in cell {number}.")


def _display(*values: object, **_options: object) -> None:
    print(*values, sep="\n")


def _magic(namespace: dict[str, Any], line: str, body: str = "") -> list[str]:
    """Does what later cells may depend on. A shell line might install packages, so none is run."""
    words = line.split()
    with contextlib.suppress(ValueError):
        words = shlex.split(line, posix=os.name == "posix")
    match words:
        case ["%cd", *_, folder]:
            os.chdir(os.path.expanduser(folder))
        case ["%env" | "%set_env", *rest] if setting := re.match(r"(\w+)[= ]+(.*)", " ".join(rest)):
            os.environ[setting[1]] = setting[2]
        case ["%%writefile", *options, path]:
            with open(path, "a" if {"-a", "--append"} & {*options} else "w", encoding="utf-8") as f:
                f.write(body.removesuffix("\n") + "\n")
        case ["%run", path, *arguments] if path.endswith(".py"):
            defined = _run_script(path, arguments)
            namespace |= {name: value for name, value in defined.items() if name[:2] != "__"}
        case _ if not line.startswith(_FOR_THE_DISPLAY):
            print(f"gradlint: did not run {line!r}", file=sys.stderr)
    return []


def _run_script(path: str, arguments: list[str]) -> dict[str, Any]:
    """As in IPython, it can import its neighbours, and its `sys.exit` ends only itself.

    `runpy` would lose the names of a script that exits.
    """
    script = ModuleType("__main__")
    script.__file__ = file = os.path.abspath(path)
    with open(file, "rb") as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    own, folder = (sys.argv, sys.modules["__main__"]), os.path.dirname(file)
    sys.argv, sys.modules["__main__"] = [path, *arguments], script
    sys.path.insert(0, folder)
    try:
        exec(code, vars(script))
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        sys.argv, sys.modules["__main__"] = own
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
    return vars(script)


def _show(error: Exception, notebook: RunnableNotebook) -> None:
    def in_cell(frame: re.Match[str]) -> str:
        where = notebook.locate(Location(notebook.path, int(frame[1]), 1, int(frame[1]), 1))
        return f'"{notebook.path}", cell {where.cell}, line {where.line}'

    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    sys.stderr.write(re.sub(rf'"{re.escape(notebook.path)}", line (\d+)', in_cell, text))


if __name__ == "__main__":
    del sys.argv[0]
    run(RunnableNotebook(sys.argv[0]))
