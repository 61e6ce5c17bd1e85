"""Reading the file behind a mapping. The daemon finds and opens it, even after its process has ended."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from perfbpfd.base.errors import ProbeError
from perfbpfd.base.heap import release_memory
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf import limits
from perfbpfd.host.elf.handover import OpenFile
from perfbpfd.host.elf.image import Image
from perfbpfd.host.maps import Mapping
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.reading.stacks.code import ElfCode, MappedCode
from perfbpfd.reading.stacks.debug_info import symbols_and_debug_info
from perfbpfd.reading.stacks.messages import NOTE_BYTES, MappedFile, Wanted, WantsMappedFile
from perfbpfd.reading.stacks.runtimes.base import Runtime
from perfbpfd.reading.stacks.runtimes.known import runtime_in

VDSO = "[vdso]"


class _LastFound(NamedTuple):
    """The code that an inode has led to, and the times of the mappings of it that need no further lookup."""

    code: MappedCode
    times: range


class Files:
    """Reads each file once."""

    def __init__(self, ask: Callable[[Wanted], Any], note: mmap.mmap, vdso: bytes) -> None:
        """`ask` returns what the daemon finds, or None. `note` is memory that the daemon reads if this process dies."""
        self.ask = ask
        self._note = note
        self._vdso_content = vdso
        self._vdso: MappedCode | None = None
        self.runtimes: dict[MappedCode, Runtime] = {}
        self._by_identity: dict[str, MappedCode] = {}
        self._by_inode: dict[tuple[tuple[int, int], int, str], _LastFound] = {}

    @contextlib.contextmanager
    def reading(self, copy: Copy | None) -> Iterator[None]:
        """Bound the time of some work on a file, and leave its name in the note unless that work ends well."""
        text = os.fsencode(f"{copy.identity}\0{copy.path}\0" if copy else "\0")[:NOTE_BYTES]
        self._note[: len(text)] = text
        with limits.time_limit():
            yield
        self._note[0] = 0

    def code(self, mapping: Mapping, pids: tuple[int, ...]) -> MappedCode:
        """The code behind a mapping. `pids` are its process and the ancestors of that."""
        if mapping.path == VDSO:
            self._vdso = self._vdso or ElfCode(VDSO, Image.of_bytes(self._vdso_content))
            return self._vdso if mapping.start >> 32 else MappedCode(VDSO)
        inode, asked_at = (mapping.device, mapping.inode, mapping.path), time.monotonic_ns()
        last = self._by_inode.get(inode)
        if last and mapping.time in last.times:
            return last.code
        file, is_gone = self.ask(WantsMappedFile(mapping, pids)) or MappedFile(None, is_gone=True)
        if file is None:
            return last.code if last and is_gone else MappedCode(mapping.path)
        try:
            # If the device differs, as on btrfs, another file may have the same numbers.
            is_only_one = mapping.has_device_of(os.fstat(file.fd))
            code = self._by_identity.get(file.copy.identity) or self._read(file, mapping.path)
        finally:
            os.close(file.fd)
        since = min(mapping.time, last.times.start) if last and last.times and last.code is code else mapping.time
        self._by_inode[inode] = _LastFound(code, range(since, asked_at) if is_only_one else range(0))
        return code

    def _elf_code(self, file: OpenFile, path: str) -> ElfCode | None:
        image = Image(os.dup(file.fd))
        if image.machine != MACHINE:
            return None
        symbols, debug_info = symbols_and_debug_info(image, file.copy, self.ask)
        code = ElfCode(path, image, symbols, debug_info)
        if runtime := runtime_in(image, symbols):
            self.runtimes[code] = runtime
        return code

    def _read(self, file: OpenFile, path: str) -> MappedCode:
        code = MappedCode(path)
        with self.reading(file.copy):
            try:
                code = self._elf_code(file, path) or code
            except (MemoryError, OSError, ProbeError) as error:
                if not isinstance(error, MemoryError) and getattr(error, "errno", None) != errno.ENOMEM:
                    return code  # it may be readable at the next try
                # If the files that were read before are to blame, they are soon forgotten, and this one with them.
                print(f"it has too little memory to read {path}, whose frames get no names", file=sys.stderr)
            except Exception:  # a damaged file can raise anything
                pass
        # Reading has taken several times the memory that is kept.
        release_memory()
        code.copy = file.copy
        self._by_identity[file.copy.identity] = code
        return code

    def forget(self) -> None:
        self._by_identity, self._by_inode, self.runtimes, self._vdso = {}, {}, {}, None
