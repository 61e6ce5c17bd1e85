"""Runs the child that relocates an object, and explains its failures."""

from __future__ import annotations

import contextlib
import errno

from perfbpfd.base.children.process import Child, ChildEnded, Ending, python_command
from perfbpfd.base.errors import PRIVILEGE_REMEDY, ProbeError, Reason
from perfbpfd.compiling.loaders.bytecode import DAMAGE_REMEDY
from perfbpfd.compiling.loaders.objects.relocated import Refusal, Relocated, Request
from perfbpfd.host.reading import unreadable
from perfbpfd.probes.config.spec import ObjectSpec

_TIMEOUT_SECONDS, _MOST_IDLE_SECONDS = 120, 5
_MOST_WARNINGS_QUOTED = 4


def _explain(path: str, refusal: Refusal) -> ProbeError:
    """libbpf's first warning has the cause, and the later ones say what failed because of it."""
    cause, *consequences = refusal.warnings or [f"it gives no cause but the error number {refusal.errno}"]
    message = f"libbpf cannot load {path}: {cause:.500}"
    if refusal.errno == errno.EPERM:
        return ProbeError(Reason.PERMISSION, message, PRIVILEGE_REMEDY)
    if refusal.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        return ProbeError(Reason.RESOURCES, message, "check the limits on memory and descriptors, then reload")
    quoted = (line[:500] for line in consequences[: _MOST_WARNINGS_QUOTED - 1])
    return ProbeError(Reason.COMPILE, message, *quoted, DAMAGE_REMEDY)


def _ask_child(request: Request) -> Relocated | Refusal:
    command = python_command("from perfbpfd.compiling.loaders.objects.child import serve; serve()")
    with contextlib.closing(Child(command, patience=_TIMEOUT_SECONDS, most_idle_seconds=_MOST_IDLE_SECONDS)) as child:
        child.send(request)
        answer: Relocated | Refusal = child.receive(Relocated | Refusal)
        return answer


def relocate(path: str, spec: ObjectSpec, may_try_again: bool = True) -> Relocated:
    """Have libbpf fit an object to this kernel, in a child process. Raises ProbeError."""
    try:
        answer = _ask_child(Request(spec.content, {section.removeprefix("?") for _, section in spec.sections}))
    except OSError as error:
        raise unreadable(path, error) from None
    except ChildEnded as ended:
        message = f"libbpf {ended} while it read {path}"
        if ended.how not in (Ending.KILLED, Ending.STALLED):
            raise ProbeError(Reason.COMPILE, message, DAMAGE_REMEDY) from None
        if may_try_again:
            return relocate(path, spec, may_try_again=False)
        raise ProbeError(Reason.RESOURCES, message, "check the host's load and the limits on memory") from None
    if isinstance(answer, Refusal):
        raise _explain(path, answer)
    if disputed := {name for name, _ in spec.sections} ^ answer.programs.keys():
        raise ProbeError(Reason.COMPILE, f"{path} has a wrong symbol for the program {min(disputed)}", DAMAGE_REMEDY)
    return answer
