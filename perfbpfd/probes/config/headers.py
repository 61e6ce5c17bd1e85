"""The header files of a user's own program. They are part of its spec, so that editing one changes the probe."""

from __future__ import annotations

import os
import re
from collections import deque

from perfbpfd.base.errors import Problem

MAX_HEADERS = 256
# For all of a program's headers together. A vmlinux.h has several MiB.
MAX_HEADER_BYTES = 32 << 20

_QUOTED_INCLUDE = re.compile(r'^\ufeff?[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', re.MULTILINE)


def _included_paths(path: str, text: str) -> list[str]:
    return [os.path.join(os.path.dirname(path), name) for name in _QUOTED_INCLUDE.findall(text)]


def read_headers(program_path: str, program_text: str) -> tuple[str, ...]:
    """The text of each file that the program names with #include "...", directly or through another such file.

    A name is relative to the file that includes it. A file that is not there is left to the compiler, which may find
    it among the kernel's headers, skip it because of an #if, or report it.
    """
    texts: list[str] = []
    seen = {os.path.realpath(program_path)}
    bytes_left = MAX_HEADER_BYTES
    to_read = deque(_included_paths(program_path, program_text))
    while to_read:
        path = to_read.popleft()
        real_path = os.path.realpath(path)
        if real_path in seen or not os.path.isfile(path):
            continue
        seen.add(real_path)
        try:
            with open(path, "rb") as file:
                raw = file.read(bytes_left + 1)
        except OSError:
            # If the compiler needs the file, it meets the same error and reports it with the line of the #include.
            continue
        bytes_left -= len(raw)
        if bytes_left < 0 or len(texts) == MAX_HEADERS:
            message = f"the program includes more than {MAX_HEADERS} files or {MAX_HEADER_BYTES >> 20} MiB of its own"
            raise Problem(message, "include only what it uses")
        text = raw.decode(errors="backslashreplace")
        texts.append(text)
        to_read += _included_paths(path, text)
    return tuple(texts)
