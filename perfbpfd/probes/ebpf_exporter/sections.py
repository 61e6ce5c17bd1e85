"""The names of sections that ebpf_exporter reads in a way of its own."""

from __future__ import annotations

import re

from perfbpfd.base.errors import Problem

# That exporter calls a function of this name in itself once, so that a program can give a map its first values.
AFTER_ATTACHING = "uprobe//proc/self/exe:post_attach_mark"

_SAMPLING = "perf_event/"
_EVENT_KEYS = ("type", "config", "frequency")


def sampled_event(section: str) -> tuple[int, int, int] | None:
    """The type, the config and the frequency in `perf_event/type=N,config=N,frequency=N`. Raises Problem."""
    if not section.startswith(_SAMPLING):
        return None
    numbers = dict.fromkeys(_EVENT_KEYS, 0)
    for setting in section.removeprefix(_SAMPLING).split(","):
        found = re.fullmatch(rf"({'|'.join(_EVENT_KEYS)})=([0-9]{{1,19}})", setting)
        if found is None:
            raise Problem(f'the section "{section:.100}" has "{setting:.40}"', "write type=N,config=N,frequency=N")
        numbers[found[1]] = int(found[2])
    if not numbers["frequency"]:
        raise Problem(f'the section "{section:.100}" has no frequency, so its program would never run')
    return numbers["type"], numbers["config"], numbers["frequency"]


def is_loaded_for_its_target(section: str) -> bool:
    """Whether libbpf needs the target already to load a program, so that its absence ends that exporter."""
    return section.startswith(("fentry", "fexit", "tp_btf", "lsm"))
