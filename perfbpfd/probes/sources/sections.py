"""What the name of a section in a compiled object says: the kind of its programs, and where they go."""

from __future__ import annotations

import os
import re

from perfbpfd.base.frozen import frozen
from perfbpfd.kernel import bpf
from perfbpfd.probes.sources.syscall import WRAPPER_PREFIX


@frozen
class SectionKind:
    """A kind of program. `source` is the one whose target may follow in the section's name."""

    source: str
    # The sources that hand a program the context which this kind expects.
    fitting_sources: tuple[str, ...]
    # What comes before the section's own text in the target.
    prefix: str = ""
    # For loading the program.
    flags: int = 0
    # The verifier is told the tracepoint, so the program may follow its arguments' pointers.
    has_typed_arguments: bool = False

    @property
    def reads_registers(self) -> bool:
        return self.source in (*_WITH_REGISTERS, "perf_event")


_WITH_REGISTERS = ("kprobe", "kretprobe", "uprobe", "uretprobe", "usdt")
_WITH_RECORD = ("tracepoint", "syscall")
_TRAMPOLINES = ("fentry", "fexit")
_SLEEPABLE = {
    **{name: (name, ("uprobe", "uretprobe", "usdt")) for name in ("uprobe", "uretprobe")},
    **{name: (name, _TRAMPOLINES) for name in _TRAMPOLINES},
    "usdt": ("usdt", ("usdt",)),
    "lsm": ("lsm", ("lsm",)),
}
# By the part of a section's name before its first slash.
_KINDS = {
    **{
        name + suffix: SectionKind(name, _WITH_REGISTERS)
        for name in ("kprobe", "kretprobe", "uprobe", "uretprobe")
        for suffix in ("", ".multi")
    },
    "ksyscall": SectionKind("kprobe", ("kprobe", "kretprobe"), WRAPPER_PREFIX),
    "kretsyscall": SectionKind("kretprobe", ("kprobe", "kretprobe"), WRAPPER_PREFIX),
    "usdt": SectionKind("usdt", ("usdt",)),
    **dict.fromkeys(("tp", "tracepoint"), SectionKind("tracepoint", _WITH_RECORD)),
    **dict.fromkeys(("raw_tp", "raw_tracepoint"), SectionKind("rawtracepoint", ("rawtracepoint",))),
    "tp_btf": SectionKind("rawtracepoint", ("rawtracepoint",), has_typed_arguments=True),
    **{name: SectionKind(name, _TRAMPOLINES) for name in _TRAMPOLINES},
    "perf_event": SectionKind("perf_event", ("perf_event", "timer")),
    "xdp": SectionKind("xdp", ("xdp",)),
    "xdp.frags": SectionKind("xdp", ("xdp",), flags=bpf.F_XDP_HAS_FRAGS),
    **dict.fromkeys(("tc", "tcx", "classifier"), SectionKind("tc", ("tc",))),
    "lsm": SectionKind("lsm", ("lsm",)),
    **{f"{name}.s": SectionKind(*kind, flags=bpf.F_SLEEPABLE) for name, kind in _SLEEPABLE.items()},
}
# perf's own form: a name for the event, and a kernel function or its return.
_AS_FOR_PERF = re.compile(r"\w+=(?P<function>[\w.+*]+)(?P<at_return>%return)?")


def read_section(section: str) -> tuple[SectionKind | None, str]:
    """The kind of a section's programs, if it is one that can run here, and its target, if it names one.

    After `?`, libbpf loads a program only on request, so such a section names no target.
    """
    if found := _AS_FOR_PERF.fullmatch(section):
        return _KINDS["kretprobe" if found["at_return"] else "kprobe"], found["function"]
    word, _, rest = section.removeprefix("?").partition("/")
    kind = _KINDS.get(word)
    if kind is None or section.startswith("?") or not rest:
        return kind, ""
    if kind.source == "tracepoint":
        return kind, rest.replace("/", ":", 1)
    file, colon, name = rest.partition(":")
    if "/" in file and kind.source in _WITH_REGISTERS:
        return kind, os.path.abspath(file) + colon + name
    return kind, kind.prefix + rest
