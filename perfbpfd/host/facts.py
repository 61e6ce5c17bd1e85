"""What the planner may know of a kernel. Each fact is read once, when first asked for."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path

from perfbpfd.host import binaries
from perfbpfd.host.btf import Btf
from perfbpfd.host.elf import Binary
from perfbpfd.host.kallsyms import Kallsyms
from perfbpfd.host.tracefs import Format, parse_format
from perfbpfd.kernel import cpus
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.language.types import BUILTIN_INTS, Struct, Type


class Facts:
    """`root` holds the kernel's proc and sys: `/`, or a folder of recorded files."""

    def __init__(self, root: Path = Path("/"), machine: str = MACHINE) -> None:
        self.root = root
        self.machine = machine
        self._btf: dict[str, Btf | None] = {}
        self._binaries: dict[str, Binary] = {}
        self._copies: dict[str, list[binaries.Copy]] = {}

    def read(self, path: str | Path) -> str | None:
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return None

    @cached_property
    def cpu_count(self) -> int:
        """One more than the highest possible CPU number."""
        return max(cpus.parse_list(self.read("sys/devices/system/cpu/possible") or "0")) + 1

    @cached_property
    def online_cpus(self) -> list[int]:
        return cpus.parse_list(self.read("sys/devices/system/cpu/online") or "0")

    def has_pmu(self, name: str) -> bool:
        return (self.root / "sys/bus/event_source/devices" / name).exists()

    @cached_property
    def lockdown(self) -> str:
        found = re.search(r"\[(\w+)\]", self.read("sys/kernel/security/lockdown") or "")
        return found[1] if found else "none"

    @cached_property
    def cgroup_root(self) -> str | None:
        """Where the unified hierarchy is mounted."""
        found = re.search(r"^\S+ (\S+) cgroup2 ", self.read("proc/self/mounts") or "", re.MULTILINE)
        return found[1] if found else None

    @cached_property
    def symbols(self) -> Kallsyms:
        try:
            return Kallsyms((self.root / "proc/kallsyms").read_bytes())
        except OSError:
            return Kallsyms(b"")

    @cached_property
    def tracefs(self) -> Path | None:
        folders = (self.root / "sys/kernel/tracing", self.root / "sys/kernel/debug/tracing")
        return next((folder for folder in folders if os.path.isdir(folder / "events")), None)

    @cached_property
    def traceable(self) -> frozenset[str] | None:
        text = self.read(self.tracefs / "available_filter_functions") if self.tracefs else None
        return frozenset(text.split()) if text else None

    @cached_property
    def blacklist(self) -> frozenset[str]:
        return frozenset((self.read("sys/kernel/debug/kprobes/blacklist") or "").split())

    @cached_property
    def tracepoints(self) -> list[str]:
        """As `category:name`."""
        return (self.read(self.tracefs / "available_events") or "").split() if self.tracefs else []

    def format(self, tracepoint: str) -> Format | None:
        path = Path("events", *tracepoint.split(":"), "format")
        text = self.read(self.tracefs / path) if self.tracefs else None
        return parse_format(text) if text else None

    def module_instance(self, module: str) -> int | None:
        """A number that is new at each load of the module; None while it is not loaded."""
        try:
            return (self.root / "sys/module" / module).stat().st_ino
        except OSError:
            return None

    @cached_property
    def loaded_modules(self) -> dict[str, int | None]:
        """With their instances. Only those that have finished loading: symbols show before they can be probed."""
        names = re.findall(r"^(\S+) .* Live ", self.read("proc/modules") or "", re.MULTILINE)
        return {name: self.module_instance(name) for name in names}

    def has_module(self, module: str) -> bool:
        """Loaded, or built in."""
        folder = self.root / "sys/module" / module
        return module in self.loaded_modules or (os.path.isdir(folder) and not os.path.exists(folder / "initstate"))

    @cached_property
    def installed_modules(self) -> frozenset[str]:
        text = self.read(f"lib/modules/{self.read('proc/sys/kernel/osrelease')}/modules.dep") or ""
        return frozenset(name.replace("-", "_") for name in re.findall(r"/([\w-]+)\.ko[.\w]*:", text))

    @cached_property
    def btf_modules(self) -> list[str]:
        return sorted(path.name for path in (self.root / "sys/kernel/btf").glob("*") if path.name != "vmlinux")

    def btf(self, module: str = "") -> Btf | None:
        if module not in self._btf:
            path = self.root / "sys/kernel/btf" / (module or "vmlinux")
            base = self.btf() if module else None
            self._btf[module] = Btf.read(path, base) if base or not module else None
        return self._btf[module]

    @cached_property
    def counts_skipped_hits(self) -> bool:
        """Whether kprobe and tracepoint programs get `recursion_misses`, which came with links' `missed`."""
        found = KernelTypes(self).named("struct bpf_link_info")
        for name in ("perf_event", "kprobe", "missed"):
            member = found.member(name) if isinstance(found, Struct) else None
            found = member.type if member else None
        return found is not None

    @cached_property
    def _other_roots(self) -> list[str]:
        return binaries.other_roots()

    @cached_property
    def _deleted(self) -> dict[str, list[str]]:
        return binaries.mapped_but_deleted()

    def copies(self, path: str, replaced: bool = True) -> list[binaries.Copy]:
        """The files that processes may be running under this path. Finding `replaced` ones is slow."""
        if replaced and path in self._copies:
            return self._copies[path]
        others = [binaries.inside(root, path) for root in self._other_roots]
        if not replaced:
            return binaries.distinct(path, others)
        self._copies[path] = binaries.distinct(path, others + self._deleted.get(os.path.realpath(path), []))
        return self._copies[path]

    def binary(self, copy: binaries.Copy) -> Binary:
        if copy.identity not in self._binaries:
            with copy.pinned() as path:
                self._binaries[copy.identity] = Binary(path)
        return self._binaries[copy.identity]


class KernelTypes:
    """Types by name, as seen from the kernel proper or from one module."""

    def __init__(self, facts: Facts, module: str = "") -> None:
        self._facts = facts
        self._module = module

    def named(self, name: str) -> Type | None:
        if name in BUILTIN_INTS:
            return BUILTIN_INTS[name]
        for module in (self._module, "", *self._facts.btf_modules):
            btf = self._facts.btf(module)
            if btf and (found := btf.named(name)):
                return found
        return None

    def enumerator(self, name: str) -> int | None:
        btf = self._facts.btf()
        return btf.enumerator(name) if btf else None
