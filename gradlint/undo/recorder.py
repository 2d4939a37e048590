"""Inside a process of the run: logs each path, and backs it up, before the process changes it.

Python's audit events announce every `open`, rename and removal, whichever library asks for it.
Every Python process of the run imports this at start-up, so it imports next to nothing.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import stat
import sys

from gradlint.undo import backups, native
from gradlint.undo import log as events
from gradlint.undo.log import UndoLog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_MOST_BYTES_TO_UPDATE = 2**30
"""A larger file that is opened to read and write is taken for a data set, and is not copied."""
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_KINDS_OF_FILE = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class _ThreadState(_thread._local):
    is_paused = False
    has_made_request = False
    """The thread has sent a network request since it last opened a file for writing."""


_state = _ThreadState()
_recorders: list[_Recorder] = []


def record_changes(run_folder: str) -> None:
    """From now on, if the run's changes are to be undone."""
    if (log := UndoLog.of_run(run_folder)) is None:
        return
    recorder = _Recorder(log, run_folder)
    _recorders.append(recorder)
    handlers = recorder.handlers()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers and not _state.is_paused:
            with unrecorded():
                handlers[event](*arguments)

    sys.addaudithook(on_event)
    native.announce_writes(lambda path, flags: on_event("open", (path, None, flags)))


def note_training() -> None:
    """What the process writes from now on is a product of the run, not an input to it."""
    for recorder in _recorders:
        recorder.note_training()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """What this thread writes inside the block stays, as output that the user asked for."""
    was_paused, _state.is_paused = _state.is_paused, True
    try:
        yield
    finally:
        _state.is_paused = was_paused


class _Recorder:
    def __init__(self, log: UndoLog, run_folder: str) -> None:
        self._log, self._started_ns = log, log.started_ns
        own = (os.path.realpath(folder) for folder in (run_folder, log.store))
        self._exempt = tuple(os.path.join(folder, "") for folder in (*own, "/proc", "/sys"))
        self._existed: dict[str, bool] = {}
        self._first_names: dict[str, str] = {}
        """By the hard link that this process made, the file's earlier name."""
        self._is_training = False

    def handlers(self) -> dict[str, Callable[..., None]]:
        """By the name of the audit event, whose arguments they take."""
        return {
            "open": self._open,
            "os.truncate": lambda path, length: self._open(path, None, os.O_WRONLY),
            "os.mkdir": lambda path, mode, dir_fd: self._create(_entry(path, dir_fd)),
            "os.link": self._link,
            "os.symlink": lambda source, path, dir_fd: self._create(_entry(path, dir_fd)),
            "os.remove": lambda path, dir_fd: self._unlink(_entry(path, dir_fd)),
            "os.rmdir": lambda path, dir_fd: self._unlink(_entry(path, dir_fd)),
            "os.rename": self._rename,
            "shutil.rmtree": self._remove_tree,
            "sqlite3.connect": self._connect,
            "urllib.Request": self._request,
            "http.client.send": self._request,
        }

    def note_training(self) -> None:
        if not self._is_training:
            self._is_training = True
            self._log.write(events.TRAINING_BEGAN)

    def _open(self, name: Any, mode: str | None, flags: int) -> None:
        if isinstance(name, int):
            return
        if not flags & _WRITES:
            self._read(name)
            return
        path = os.path.realpath(os.fsdecode(name))
        if os.path.isdir(path) or not self._covers(path):
            return
        if first_name := self._first_names.pop(path, None):
            self._open(first_name, mode, flags & ~os.O_EXCL)
        file = self._first_see(path)
        if file is not None and flags & os.O_EXCL:
            return
        # Cutting the file to its old length undoes an append.
        if file is not None and (flags & os.O_TRUNC or not flags & os.O_APPEND):
            self._back_up(path, file, is_update=bool(flags & os.O_RDWR and not flags & os.O_TRUNC))
        self._log.write(events.CLAIMED if flags & os.O_EXCL else events.CHANGED, path)
        if _state.has_made_request:
            _state.has_made_request = False
            self._log.write(events.DOWNLOADED, path)

    def _back_up(self, path: str, file: os.stat_result, *, is_update: bool) -> None:
        if is_update and file.st_size > _MOST_BYTES_TO_UPDATE:
            self._log.write(events.NOT_BACKED_UP, path)
            return
        with _refusing_on_error(path):
            if self._existed[path]:
                backups.keep_copy(self._log, path)
            if file.st_nlink > 1:
                backups.separate_links(self._log, file)

    def _read(self, name: Any) -> None:
        file = _status(os.fsdecode(name))
        if file and stat.S_ISREG(file.st_mode) and file.st_ctime_ns >= self._started_ns:
            path = os.path.realpath(os.fsdecode(name))
            if not self._is_training and self._covers(path):
                self._log.write(events.READ, path)

    def _create(self, path: str) -> None:
        if not os.path.lexists(path) and self._covers(path):
            self._first_see(path)
            self._log.write(events.CHANGED, path)

    def _link(self, old_name: Any, new_name: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        new = _entry(new_name, new_dir_fd)
        self._create(new)
        self._first_names[new] = os.path.realpath(_entry(old_name, old_dir_fd))

    def _unlink(self, path: str) -> None:
        """The path is about to lose its file, and perhaps to get another."""
        if not self._covers(path):
            return
        file = self._first_see(path)
        if file is not None and self._existed[path] and not stat.S_ISDIR(file.st_mode):
            with _refusing_on_error(path):
                backups.keep_link(self._log, path)
        self._log.write(events.CHANGED, path)

    def _rename(self, old_name: Any, new_name: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        old, new = _entry(old_name, old_dir_fd), _entry(new_name, new_dir_fd)
        for path in _tree(old):
            self._unlink(path)
            self._unlink(new + path[len(old) :])
            self._log.write(events.RENAMED, path, (new + path[len(old) :],))

    def _remove_tree(self, name: Any, dir_fd: int | None = None) -> None:
        for path in _tree(_entry(name, dir_fd)):
            self._unlink(path)

    def _connect(self, database: Any) -> None:
        name = os.fsdecode(database)
        if name.startswith("file:"):
            from urllib.parse import unquote, urlsplit

            address = urlsplit(name)
            if {"mode=ro", "mode=memory"} & set(address.query.split("&")):
                return
            name = unquote(address.path)
        if name not in ("", ":memory:"):
            for suffix in ("", *events.SQLITE_SUFFIXES):
                self._open(os.path.realpath(name) + suffix, None, os.O_RDWR)

    def _request(self, *arguments: object) -> None:
        _state.has_made_request = True

    def _covers(self, path: str) -> bool:
        """Not devices and pipes, bytecode, or the data of coverage.py, which the user asked for."""
        folder, name = os.path.split(path)
        if path.startswith(self._exempt) or name.startswith(".coverage"):
            return False
        if "__pycache__" in (name, os.path.basename(folder)):
            return False
        file = _status(path)
        return file is None or stat.S_IFMT(file.st_mode) in _KINDS_OF_FILE

    def _first_see(self, path: str) -> os.stat_result | None:
        """Logs the path's original state, once. Returns its present state."""
        file = _status(path)
        if path not in self._existed:
            fields = file and (file.st_mode, file.st_ino, file.st_size, file.st_mtime_ns)
            self._log.write(events.FIRST_SEEN, path, fields or ())
            self._existed[path] = file is not None
        return file


@contextlib.contextmanager
def _refusing_on_error(path: str) -> Iterator[None]:
    """A change that could not be undone fails, in the program, before it is made."""
    try:
        yield
    except FileNotFoundError:  # Another process has just removed it, or the run is over.
        pass
    except OSError as error:
        reason = f"gradlint could not back this file up ({error.strerror}; see XDG_STATE_HOME)"
        raise OSError(error.errno, reason, path) from None


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def _entry(name: Any, dir_fd: int | None) -> str:
    """The absolute path of a directory entry, which may be a link."""
    path = os.fsdecode(name).rstrip(os.sep)
    if dir_fd is not None and dir_fd >= 0:
        path = os.path.join(f"/proc/self/fd/{dir_fd}", path)
    folder, last = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), last))


def _tree(top: str) -> Iterator[str]:
    if os.path.lexists(top):
        yield top
    if not os.path.islink(top):
        for folder, folders, files in os.walk(top):
            yield from (os.path.join(folder, name) for name in (*folders, *files))
