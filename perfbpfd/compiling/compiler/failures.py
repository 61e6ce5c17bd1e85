"""Keeping one probe's failure from the others."""

from __future__ import annotations

import contextlib
import errno
import logging
from collections.abc import Iterator

from perfbpfd.base.errors import PRIVILEGE_REMEDY, HostError, ProbeError, Reason, Stopped
from perfbpfd.kernel.syscalls import describe
from perfbpfd.probes.config.spec import ProbeSpec

log = logging.getLogger(__name__)


@contextlib.contextmanager
def failing_alone(spec: ProbeSpec) -> Iterator[None]:
    """Turn whatever goes wrong with one probe into a ProbeError that names it."""
    try:
        yield
    except (Stopped, HostError):
        raise
    except ProbeError as error:
        error.at(spec.place, spec.name)
        raise
    except OSError as error:
        message = f"cannot set it up: {describe(error)}"
        if error.errno in (errno.EPERM, errno.EACCES):
            raise ProbeError(Reason.PERMISSION, message, PRIVILEGE_REMEDY).at(spec.place, spec.name) from None
        remedy = "check the limits on memory and descriptors, then reload"
        raise ProbeError(Reason.RESOURCES, message, remedy).at(spec.place, spec.name) from None
    except Exception as error:
        log.exception('probe "%s": internal error; please report it', spec.name)
        internal = ProbeError(Reason.INTERNAL, f"internal error: {error!r}", "see the log")
        raise internal.at(spec.place, spec.name) from None
