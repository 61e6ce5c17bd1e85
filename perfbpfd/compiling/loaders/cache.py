"""The cache of compiled programs on disk: one JSON file per program.

Root loads what is found here into the kernel, so a file is trusted only if nobody else could have written it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfbpfd.kernel.syscalls import Handle

VERSION = 1
_KEY_DIGITS = 24
_MOST_FILES = 4096
# Twice the hexadecimal code of the longest program that the kernel loads.
_LARGEST_FILE = 32 << 20

log = logging.getLogger(__name__)


def cache_key(*parts: str) -> str:
    """The name of an entry: a hash of all the texts that its content depends on, written as a JSON list."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_KEY_DIGITS]


def _is_private(status: os.stat_result) -> bool:
    """Whether only this process's user may write to a file or a folder."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, content: Any) -> str:
    return hashlib.sha256(json.dumps([key, content], sort_keys=True).encode()).hexdigest()


def _read_trusted(path: Path) -> bytes:
    """Read a file. Raises ValueError unless it is one that this user's cache could have written."""
    # Without O_NONBLOCK, opening a FIFO would wait for a writer.
    with Handle(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as handle:
        status = os.fstat(handle.fd)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        if not _is_private(status):
            raise ValueError("others may write to it")
        if status.st_size > _LARGEST_FILE:
            raise ValueError("it is too large")
        with open(handle.fd, "rb", closefd=False) as file:
            return file.read()


def _write_whole(path: Path, text: str) -> None:
    """Replace a file in one step, so that no reader sees a part of it."""
    fd, partial = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with open(fd, "w") as file:
            file.write(text)
        try:
            os.replace(partial, path)
        except IsADirectoryError:
            # An empty folder can give way. What a full one holds is not the cache's to delete.
            path.rmdir()
            os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def _remove_oldest(folder: Path) -> None:
    """Keep the number of entries within bounds."""
    entries = list(folder.glob("[0-9a-f]" * _KEY_DIGITS + ".json"))
    if len(entries) <= _MOST_FILES:
        return
    # Another daemon with the same cache may be removing them too; it then finishes the job.
    with contextlib.suppress(FileNotFoundError):
        oldest_first = sorted(entries, key=lambda path: path.lstat().st_mtime)
        for path in oldest_first[:-_MOST_FILES]:
            if not path.is_dir():
                path.unlink()


class Cache:
    """A folder of compiled programs, or with None no cache at all.

    It never raises: an entry that is missing, damaged or of another version is simply compiled again.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = None
        if folder is None:
            return
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(folder.stat()):
                self._folder = folder
            else:
                log.warning("not using the cache %s: others may write there; chown it and chmod go-w", folder)
        except OSError as error:
            log.warning("not using the cache %s: %s", folder, error.strerror)

    def get(self, key: str, parse: Callable[[Any], Any] = lambda content: content) -> Any:
        """An entry's content, passed through `parse`, or None. Content on which `parse` raises counts as damaged."""
        if self._folder is None:
            return None
        path = self._folder / f"{key}.json"
        try:
            stored = json.loads(_read_trusted(path))
            if stored["version"] != VERSION:
                return None
            if stored["sha256"] != _checksum(key, stored["content"]):
                raise ValueError("its checksum is wrong")
            return parse(stored["content"])
        except FileNotFoundError:  # It has not been compiled yet.
            return None
        except Exception as error:  # Damage raises errors of many kinds: deep nesting gives a RecursionError.
            log.warning("ignoring the cache file %s: %s: %s", path, type(error).__name__, error)
            return None

    def put(self, entries: dict[str, Any]) -> None:
        """Store contents, by their keys. One that cannot be stored does not hold back the others."""
        if self._folder is None or not entries:
            return
        failure = None
        for key, content in entries.items():
            stored = {"version": VERSION, "sha256": _checksum(key, content), "content": content}
            try:
                _write_whole(self._folder / f"{key}.json", json.dumps(stored))
            except OSError as error:
                failure = error
        try:
            _remove_oldest(self._folder)
        except OSError as error:
            failure = error
        if failure:
            log.warning("cannot write to the cache %s: %s", self._folder, failure.strerror)
