"""The header files of a user's own program. They are part of its spec, so that editing one changes the probe."""

from __future__ import annotations

import os
import re

from perfbpfd.base.errors import Problem
from perfbpfd.probes.config import files

MAX_HEADERS = 256
# For all of a program's headers together. A vmlinux.h has several MiB.
MAX_HEADER_BYTES = 32 << 20
# With the names that lead to no file, or to the same one again.
_MOST_INCLUDES = 16 * MAX_HEADERS

_QUOTED_INCLUDE = re.compile(r'^\ufeff?[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', re.MULTILINE)


def _included_paths(path: str, text: str) -> list[str]:
    return [os.path.join(os.path.dirname(path), name) for name in files.once(_QUOTED_INCLUDE.findall, text)]


def read_headers(program_path: str, program_text: str) -> tuple[str, ...]:
    """The text of each file that the program names with #include "...", directly or through another such file.

    A name is relative to the file that includes it. A file that is not there is left to the compiler, which may find
    it among the kernel's headers, skip it because of an #if, or report it.
    """
    texts: list[str] = []
    seen = {os.path.realpath(program_path)}
    bytes_left = MAX_HEADER_BYTES
    too_much = f"the program includes more than {MAX_HEADERS} files or {MAX_HEADER_BYTES >> 20} MiB of its own"
    to_read = _included_paths(program_path, program_text)
    for path in to_read:
        if len(to_read) > _MOST_INCLUDES:
            raise Problem(too_much, "include only what it uses")
        files.note(path)
        real_path = os.path.realpath(path)
        if real_path in seen or not os.path.isfile(path):
            continue
        seen.add(real_path)
        try:
            raw = files.read(path, MAX_HEADER_BYTES)
        except OSError:
            # If the compiler needs the file, it meets the same error and reports it with the line of the #include.
            continue
        bytes_left -= len(raw)
        if bytes_left < 0 or len(texts) == MAX_HEADERS:
            raise Problem(too_much, "include only what it uses")
        text = files.once(bytes.decode, raw, "utf-8", "backslashreplace")
        texts.append(text)
        to_read += _included_paths(path, text)
    return tuple(texts)
