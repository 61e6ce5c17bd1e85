"""Runs the child that relocates an object, and explains its failures."""

from __future__ import annotations

import errno
import os
import pickle
import subprocess

from perfbpfd.base.children.process import python_command
from perfbpfd.base.errors import PRIVILEGE_REMEDY, ProbeError, Reason
from perfbpfd.compiling.loaders.objects.relocated import Refusal, Relocated
from perfbpfd.host.reading import unreadable
from perfbpfd.probes.config.spec import ObjectSpec

_TIMEOUT_SECONDS = 120
_MOST_WARNINGS_QUOTED = 4


def _explain(path: str, refusal: Refusal) -> ProbeError:
    """libbpf's first warning has the cause, and the later ones say what failed because of it."""
    cause, *consequences = refusal.warnings or [os.strerror(refusal.errno)]
    message = f"libbpf cannot load {path}: {cause:.500}"
    if refusal.errno == errno.EPERM:
        return ProbeError(Reason.PERMISSION, message, PRIVILEGE_REMEDY)
    if refusal.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        return ProbeError(Reason.RESOURCES, message, "check the limits on memory and descriptors, then reload")
    return ProbeError(Reason.COMPILE, message, *(line[:500] for line in consequences[: _MOST_WARNINGS_QUOTED - 1]))


def relocate(path: str, spec: ObjectSpec) -> Relocated:
    """Have libbpf fit an object to this kernel, in a child process. Raises ProbeError."""
    command = python_command("from perfbpfd.compiling.loaders.objects.child import serve; serve()")
    request = pickle.dumps((spec.content, {section.removeprefix("?") for _, section in spec.sections}))
    try:
        # In a session of its own, so that a Ctrl-C meant for the daemon is not taken for damage.
        child = subprocess.run(
            command, input=request, capture_output=True, timeout=_TIMEOUT_SECONDS, start_new_session=True, check=False
        )
    except subprocess.TimeoutExpired:
        message = f"libbpf has not finished with {path} after {_TIMEOUT_SECONDS} s"
        raise ProbeError(Reason.COMPILE, message, "check the host's load, or build it again") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if child.returncode:
        said = child.stderr.decode(errors="replace").splitlines()[-1:]
        message = f"libbpf has died on {path}, with status {child.returncode}"
        raise ProbeError(Reason.COMPILE, message, *said, "it may be damaged: copy or build it again")
    result: Relocated | Refusal = pickle.loads(child.stdout)
    if isinstance(result, Refusal):
        raise _explain(path, result)
    return result
