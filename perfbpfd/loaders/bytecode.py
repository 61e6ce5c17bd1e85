"""Compiled code: patching its placeholders, and loading it."""

from __future__ import annotations

import contextlib
import errno
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from perfbpfd.base.errors import PRIVILEGE_REMEDY, Place, ProbeError, Reason
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.sources.base import AttachPoint

_INSTRUCTION = struct.Struct("=BBhi")
_LOAD_64, _EXIT, _JUMP, _MOVE = 0x18, 0x95, 0x05, 0xB7
_MAP, _MAP_VALUE, _SITE = 1, 2, 7
_LOG_LINES = 4


@dataclass(frozen=True)
class Bytecode:
    code: bytes
    # For a user's program: the place and the text of the line that each instruction comes from.
    lines: Mapping[int, tuple[Place, str]] = field(default_factory=dict)
    generated: bool = True

    def patched(self, maps: Mapping[int, int], site_id: int = 0) -> bytearray:
        """With descriptors for the maps' placeholders, and the site's number."""
        code = bytearray(self.code)
        for at in (8 * found.start() for found in re.finditer(bytes([_LOAD_64]), self.code[::8])):
            _, registers, _, placeholder = _INSTRUCTION.unpack_from(code, at)
            if registers >> 4 in (_MAP, _MAP_VALUE):
                struct.pack_into("=i", code, at + 4, maps[placeholder])
            elif registers >> 4 == _SITE:
                struct.pack_into(
                    "=BBhI4xI", code, at, _LOAD_64, registers & 0xF, 0, site_id & 0xFFFFFFFF, site_id >> 32
                )
        return code

    def load(self, point: AttachPoint, name: str, maps: Mapping[int, int], site_id: int = 0) -> Handle:
        code = self.patched(maps, site_id)
        if point.verdict and not self.generated:
            _force_verdict(code, point.verdict)
        with contextlib.ExitStack() as stack:
            btf_fd = stack.enter_context(bpf.module_btf(point.module)).fd if point.module and point.btf_id else 0
            try:
                return bpf.load_program(point.program_type, bytes(code), name, point.attach_type, point.btf_id, btf_fd)
            except bpf.VerifierError as error:
                raise self._explain(error) from error

    def _explain(self, error: bpf.VerifierError) -> ProbeError:
        said = [line for line in error.log.splitlines() if line.strip() and not line.startswith("processed ")]
        if not said:
            reason, remedy = (
                (Reason.PERMISSION, PRIVILEGE_REMEDY) if error.errno == errno.EPERM else (Reason.ATTACH, "")
            )
            return ProbeError(reason, f"the kernel does not load its program: {describe(error)}", remedy)
        last = next(filter(None, (re.match(r"(\d+): \(", line) for line in reversed(said))), None)
        before = [n for n in self.lines if last and n <= int(last[1])]
        place, text = self.lines[max(before)] if before else (None, "")
        return ProbeError(
            Reason.VERIFIER,
            f"the verifier refuses its program: {said[-1]}",
            text,
            *said[-_LOG_LINES:-1],
            place=place,
        )


def _force_verdict(code: bytearray, verdict: int) -> None:
    """Send every exit through one that returns `verdict`. bcc inlines all calls, so each exit ends the program."""
    end = len(code) // 8
    for n in range(end):
        if code[8 * n] == _EXIT:
            _INSTRUCTION.pack_into(code, 8 * n, _JUMP, 0, end - n - 1, 0)
    code += _INSTRUCTION.pack(_MOVE, 0, 0, verdict) + _INSTRUCTION.pack(_EXIT, 0, 0, 0)
