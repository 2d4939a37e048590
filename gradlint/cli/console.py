"""Writing to stdout and stderr, whatever they turn out to be."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import textwrap
from typing import TextIO

from gradlint.output.text import encodable


def wants_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def write(stream: TextIO, text: str) -> None:
    """A reader that has left, as `head` does, changes neither the work nor the exit status."""
    try:
        stream.write(encodable(text, stream.encoding or "utf-8"))
        stream.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):  # EIO: the terminal has hung up.
            raise
        # Or Python would complain at exit of what is still in the buffer.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(line: str) -> None:
    write(sys.stderr, f"{line}\n")


def say_wrapped(line: str) -> None:
    """Only for a terminal: in a log, a whole line is easier to search for."""
    if sys.stderr.isatty():
        columns = shutil.get_terminal_size().columns
        line = textwrap.fill(
            line, columns, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
    say(line)
