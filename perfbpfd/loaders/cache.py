"""Compiled programs on disk. Root loads what is found here, so it is trusted only if nobody else could write it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import stat
import tempfile
from pathlib import Path
from typing import Any

VERSION = 1
_MOST_FILES = 4096

log = logging.getLogger(__name__)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, content: Any) -> str:
    return hashlib.sha256(json.dumps([key, content], sort_keys=True).encode()).hexdigest()


class Cache:
    """Whatever is missing, damaged, or of another version is simply compiled again."""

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

    def get(self, key: str) -> Any:
        if self._folder is None:
            return None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(self._folder / f"{key}.json", flags), "rb") as file:
                stored = json.load(file) if _is_private(os.fstat(file.fileno())) else {}
            if stored["version"] == VERSION and stored["sha256"] == _checksum(key, stored["content"]):
                return stored["content"]
        return None

    def put(self, entries: dict[str, Any]) -> None:
        if self._folder is None or not entries:
            return
        try:
            for key, content in entries.items():
                with tempfile.NamedTemporaryFile("w", dir=self._folder, suffix=".part", delete=False) as file:
                    json.dump({"version": VERSION, "sha256": _checksum(key, content), "content": content}, file)
                os.replace(file.name, self._folder / f"{key}.json")
            ours = list(self._folder.glob("[0-9a-f]" * 24 + ".json"))
            for path in sorted(ours, key=lambda path: path.lstat().st_mtime)[:-_MOST_FILES]:
                path.unlink()
        except OSError as error:
            log.warning("cannot write to the cache %s: %s", self._folder, error.strerror)
