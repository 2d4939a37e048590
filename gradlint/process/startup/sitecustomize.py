"""Runs in every Python process of a run: records its writes, and traces it once it has torch."""

import contextlib
import importlib
import os
import sys


def _start_tracer(folder: str) -> None:
    from gradlint.process.traced import start_tracer

    start_tracer(folder)


def _start_observer(folder: str) -> None:
    from gradlint.process.compared import start_observer

    start_observer(folder)


def _arm() -> None:
    # The program may start a Python from another environment, which has no gradlint.
    with contextlib.suppress(ImportError):
        from gradlint.core import marks
        from gradlint.core.import_hooks import when_imported
        from gradlint.process.children import follow_children
        from gradlint.undo.recorder import record_changes

        # Read now: the program may clear its environment before it imports torch.
        if folder := os.environ.get(marks.FOLDER_VARIABLE):
            marks.arm(folder)
            follow_children(folder)
            record_changes(folder)
            if marks.wants_tracer(folder):
                when_imported("torch", lambda _: _start_tracer(folder))
            if marks.wants_observer(folder):
                when_imported("torch", lambda _: _start_observer(folder))
            if trees := marks.read_checkout(folder):
                from gradlint.process.checkout import import_from

                import_from(*trees)


def _run_shadowed_module() -> None:
    """This file hides the environment's own `sitecustomize`, if it has one."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        sys.modules[__name__] = own
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _arm()
    _run_shadowed_module()
