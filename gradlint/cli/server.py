"""`gradlint server`."""

from __future__ import annotations

import sys

import click


@click.command()
# Some clients, such as VS Code's, add this flag by themselves.
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)
def server() -> None:
    """Run the language server for editors, on stdin and stdout."""
    from gradlint.server.protocol import serve

    sys.exit(serve())
