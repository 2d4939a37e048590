"""The command line. A subcommand is imported only when it runs, to keep start-up short."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import click

from gradlint.version import __version__

COMMANDS = ("check", "trace", "test", "compare", "rule", "server")


class Failure(click.ClickException):
    """Bad usage, bad configuration, or a fault of gradlint's own."""

    exit_code = 2


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # On Windows, click expands globs, `~` and variables, but a traced program's are its own.
        options.setdefault("windows_expand_args", sys.argv[1:2] not in (["trace"], ["compare"]))
        return super().main(*args, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        from gradlint.config import ConfigError

        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except ConfigError as error:
            raise Failure(str(error)) from error
        except Exception as error:
            if os.environ.get("GRADLINT_DEBUG"):
                raise
            raise Failure(
                f"gradlint failed with {type(error).__name__}: {error}\n"
                "This is a fault in gradlint. Set GRADLINT_DEBUG=1 to see the traceback."
            ) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "-V", "--version", message="gradlint %(version)s")
def main() -> None:
    """Find wrong and missing gradients in PyTorch code."""
