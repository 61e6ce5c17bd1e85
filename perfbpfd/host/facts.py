"""All that planning a probe may know about a host: its kernel's symbols, types and modules, and its binaries."""

from __future__ import annotations

import itertools
import re
import stat
from functools import cached_property
from pathlib import Path

from perfbpfd.host import binaries
from perfbpfd.host.btf import FUNC, STRUCT, VARIABLE, Btf
from perfbpfd.host.elf.client import Binary, Reader
from perfbpfd.host.kallsyms import Kallsyms
from perfbpfd.host.reading import names_in, read_if_allowed, read_public, status_of
from perfbpfd.host.survey import Found, KnownInodes, Survey
from perfbpfd.host.tracefs import Format, parse_format
from perfbpfd.kernel import cpus, features
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.types import BUILTIN_INTS, Struct, Type


def is_root_cgroup(folder: str) -> bool:
    """Whether this is the top of the host's unified hierarchy, which alone has the inode number 1."""
    status = status_of(folder)
    return status is not None and status.st_ino == 1 and status_of(f"{folder}/cgroup.controllers") is not None


def _is_folder(path: Path) -> bool:
    status = status_of(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def _as_text(content: bytes | None) -> str | None:
    return None if content is None else content.decode(errors="replace").strip()


class Facts:
    """A view of the host. Each fact is read once, when first asked for; make a new Facts to see changes.

    A fact that exists but cannot be read just now raises ProbeError, with Reason.RESOURCES or Reason.PERMISSION.
    `root` holds the kernel's proc and sys: `/`, or a folder of recorded files. `known_inodes` are the files that were
    found earlier, which count for as long as a process runs them, whatever their names are now.
    """

    def __init__(self, root: Path = Path("/"), machine: str = MACHINE, known_inodes: KnownInodes | None = None) -> None:
        self.root = root
        self.machine = machine
        self._btf: dict[str, Btf | None] = {}
        self._found_variables: dict[str, bool] = {}
        self._reader = Reader(machine)
        self._survey = Survey(known_inodes or {})

    def read(self, path: str | Path) -> str | None:
        """The text of a file under the root, or None if it does not exist or is closed to this user."""
        return _as_text(read_if_allowed(self.root / path))

    def _read_public(self, path: str) -> str | None:
        """The text of a file that is normally open to every user, or None if it does not exist."""
        return _as_text(read_public(self.root / path))

    @cached_property
    def cpu_count(self) -> int:
        """One more than the highest possible CPU number."""
        return max(cpus.parse_list(self._read_public("sys/devices/system/cpu/possible") or "0")) + 1

    @cached_property
    def online_cpus(self) -> list[int]:
        return cpus.parse_list(self._read_public("sys/devices/system/cpu/online") or "0")

    def has_pmu(self, name: str) -> bool:
        """Whether perf has this source of events, such as "kprobe"."""
        return status_of(self.root / "sys/bus/event_source/devices" / name) is not None

    @cached_property
    def lockdown(self) -> str:
        """The kernel's lockdown mode: "none", "integrity" or "confidentiality"."""
        chosen = re.search(r"\[(\w+)\]", self.read("sys/kernel/security/lockdown") or "")
        return chosen[1] if chosen else "none"

    @cached_property
    def cgroup_root(self) -> str | None:
        """Where the unified cgroup hierarchy is mounted.

        A container's own mount shows only its cgroup namespace. One that shows the whole host comes first.
        """
        mounts = re.findall(r"^\S+ (\S+) cgroup2 ", self._read_public("proc/self/mounts") or "", re.MULTILINE)
        of_host = filter(is_root_cgroup, (*mounts, "/proc/1/root/sys/fs/cgroup")) if mounts else ()
        return next(itertools.chain(of_host, mounts), None)

    @cached_property
    def symbols(self) -> Kallsyms:
        """The symbols of the kernel and of its modules."""
        return Kallsyms(read_public(self.root / "proc/kallsyms") or b"")

    @cached_property
    def tracefs(self) -> Path | None:
        """Where tracefs is mounted, if this user may look into it."""
        for folder in (self.root / "sys/kernel/tracing", self.root / "sys/kernel/debug/tracing"):
            if _is_folder(folder / "events"):
                return folder
        return None

    def _read_tracefs(self, path: str | Path) -> str | None:
        return _as_text(read_if_allowed(self.tracefs / path)) if self.tracefs else None

    @cached_property
    def traceable(self) -> frozenset[str] | None:
        """The functions that ftrace can hook, or None if that is not known."""
        text = self._read_tracefs("available_filter_functions")
        return frozenset(text.split()) if text else None

    @cached_property
    def blacklist(self) -> frozenset[str]:
        """The functions that the kernel refuses to put a kprobe on, as far as this user may know them."""
        return frozenset((self.read("sys/kernel/debug/kprobes/blacklist") or "").split())

    @cached_property
    def tracepoints(self) -> list[str]:
        """All tracepoints, as `category:name`."""
        return (self._read_tracefs("available_events") or "").split()

    def format(self, tracepoint: str) -> Format | None:
        """The layout of the record of a tracepoint, given as `category:name`."""
        text = self._read_tracefs(Path("events", *tracepoint.split(":"), "format"))
        return parse_format(text) if text else None

    def module_instance(self, module: str) -> int | None:
        """A number that is new at each load of the module; None while it is not loaded."""
        status = status_of(self.root / "sys/module" / module)
        return status.st_ino if status else None

    @cached_property
    def loaded_modules(self) -> dict[str, int | None]:
        """The modules that have finished loading, with their instances. Symbols show before they can be probed."""
        names = re.findall(r"^(\S+) .* Live ", self.read("proc/modules") or "", re.MULTILINE)
        return {name: self.module_instance(name) for name in names}

    def has_module(self, module: str) -> bool:
        """Whether a module is loaded or built in."""
        if module in self.loaded_modules:
            return True
        # Only a module that was loaded from a file has an `initstate`.
        folder = self.root / "sys/module" / module
        return _is_folder(folder) and status_of(folder / "initstate") is None

    @cached_property
    def installed_modules(self) -> frozenset[str]:
        """The modules on disk for this kernel, loaded or not."""
        release = self.read("proc/sys/kernel/osrelease")
        dependencies = self.read(f"lib/modules/{release}/modules.dep") or ""
        return frozenset(name.replace("-", "_") for name in re.findall(r"/([\w-]+)\.ko[.\w]*:", dependencies))

    @cached_property
    def btf_modules(self) -> list[str]:
        """The loaded modules that have BTF."""
        return sorted(name for name in names_in(self.root / "sys/kernel/btf") if name != "vmlinux")

    def btf(self, module: str = "") -> Btf | None:
        """The types of the kernel proper, or of a module together with them. None if there is no BTF."""
        if module not in self._btf:
            self._btf[module] = self._read_btf(module)
        return self._btf[module]

    def _read_btf(self, module: str) -> Btf | None:
        folder = self.root / "sys/kernel/btf"
        if not module:
            return Btf.read(folder / "vmlinux")
        base = self.btf()
        return Btf.read(folder / module, base) if base else None

    def has_name(self, name: str) -> bool:
        """Whether any type, field, argument or constant of the kernel or of a loaded module has this name."""
        folder, wanted = self.root / "sys/kernel/btf", b"\0" + name.encode() + b"\0"
        return any(wanted in (read_public(folder / module) or b"") for module in ("vmlinux", *self.btf_modules))

    @cached_property
    def counts_skipped_hits(self) -> bool:
        """Whether the kernel counts the hits for which it skips a kprobe or tracepoint program.

        That came together with the field `perf_event.kprobe.missed` of struct bpf_link_info, which BTF shows.
        """
        return self._has_field("struct bpf_link_info", "perf_event", "kprobe", "missed")

    @cached_property
    def finds_fentry_in_its_module(self) -> bool:
        """Whether the kernel looks for an fentry's function in the module, and not by its name alone.

        That came together with the field `mod` of struct bpf_prog_aux.
        """
        return self._has_field("struct bpf_prog_aux", "mod")

    @cached_property
    def prepares_samples(self) -> bool:
        """Whether a sample has the fields that its event asks for by the time that a program sees it.

        That came together with the field `dyn_size` of struct perf_sample_data.
        """
        return self._has_field("struct perf_sample_data", "dyn_size")

    @cached_property
    def allocates_in_programs(self) -> bool:
        """Whether a program at any hook may add keys to a hash map that has no memory set aside for them."""
        return self._has_field("struct bpf_mem_alloc")

    @cached_property
    def has_kprobe_multi(self) -> bool:
        """Whether it has such links, and counts the hits that they skip. They have been tried only on x86-64."""
        return self.machine == "x86_64" and self.counts_skipped_hits and self._has_field("struct bpf_kprobe_multi_link")

    @cached_property
    def has_uprobe_multi(self) -> bool:
        return self._has_field("struct bpf_uprobe_multi_link")

    @cached_property
    def has_trampolines(self) -> bool:
        """Whether ftrace can call a BPF trampoline directly, as fentry and fexit need."""
        return self.symbols.first_named("register_ftrace_direct") is not None

    def variable(self, name: str) -> int:
        """The id in BTF of a variable that programs can ask the kernel for, or 0.

        The kernel finds its address in kallsyms, which need not have variables. Trying is quicker than reading that.
        """
        btf = self.btf()
        if not (btf and (btf_id := btf.find(name, VARIABLE))):
            return 0
        if name not in self._found_variables:
            is_found = self.root == Path("/") and features.finds_variable(btf_id)
            self._found_variables[name] = is_found or self.symbols.first_named(name) is not None
        return btf_id if self._found_variables[name] else 0

    @cached_property
    def may_jump_to_trampolines(self) -> bool:
        """Whether a function may jump to its trampoline, and not call it. That came together with BPF_MOD_NOP."""
        return KernelTypes(self).enumerator("BPF_MOD_NOP") is not None

    @cached_property
    def direct_loads(self) -> features.DirectLoads | None:
        """What programs need to read the kernel's memory with no helper, if they can."""
        btf = self.btf()
        if btf is None:
            return None
        found = features.DirectLoads(btf.find("bpf_rdonly_cast", FUNC), btf.find("timespec64", STRUCT))
        return found if all(found) and (self.root != Path("/") or features.allows_direct_loads(found)) else None

    @cached_property
    def has_faultable_tracepoints(self) -> bool:
        """Whether any tracepoint may fire with preemption on. Without BTF, some are taken to.

        That began with those of system calls, together with struct tracepoint_ext.
        """
        btf = self.btf()
        return btf is None or bool(btf.find("tracepoint_ext", STRUCT))

    @cached_property
    def has_preemptible_syscall_tracepoints(self) -> bool:
        """Whether a task can lose its CPU inside a program on one of the tracepoints `syscalls:*`."""
        btf = self.btf()
        return bool(btf and btf.find("trace_call_bpf_faultable", FUNC))

    @cached_property
    def may_inline_entry_points(self) -> bool:
        """Whether the linker may have copied the entry points of system calls into the function that picks one.

        Only LLVM's optimises across files, and only a kernel with x64_sys_call calls them by name.
        """
        is_linked_by_llvm = " LLD " in (self.read("proc/version") or "")
        return is_linked_by_llvm and self.symbols.first_named("x64_sys_call") is not None

    def allows_fexit(self, btf_id: int, module: str, must_attach: bool) -> bool:
        """Whether the kernel takes an fexit program for a function. For one who may not ask, it is taken to."""
        return self.root != Path("/") or features.allows_fexit(btf_id, module, must_attach)

    @cached_property
    def preempts_kernel_code(self) -> bool:
        """Whether the kernel was built or booted to take the CPU from a task at any point of a system call."""
        if chosen := re.search(r"\((\w+)\)", self.read("sys/kernel/debug/sched/preempt") or ""):
            return chosen[1] in ("full", "lazy")
        is_built_so = re.search(r"\bPREEMPT(_RT)?\b", self.read("proc/sys/kernel/version") or "")
        return bool(is_built_so or re.search(r"\bpreempt=(full|lazy)\b", self.read("proc/cmdline") or ""))

    @cached_property
    def return_probes_trip_seccomp(self) -> bool:
        """Whether a return probe makes a system call that a process's seccomp filter may answer by killing it.

        Nothing but a kernel's version tells whether it has the mend, which came in Linux 6.12.14 and 6.13.3.
        """
        version = tuple(map(int, re.findall(r"\d+", self.read("proc/sys/kernel/osrelease") or "")[:3]))
        return self.machine == "x86_64" and ((6, 11) <= version < (6, 12, 14) or (6, 13) <= version < (6, 13, 3))

    @property
    def changeable_settings(self) -> tuple[object, ...]:
        """Those of the kernel's settings that plans depend on and that an administrator can change."""
        sysctls = ("ftrace_enabled", "perf_event_max_sample_rate", "kptr_restrict")
        of_sysctls = (self.read(f"proc/sys/kernel/{name}") for name in sysctls)
        return self.lockdown, self.preempts_kernel_code, self.online_cpus, self.cgroup_root, *of_sysctls

    def _has_field(self, struct: str, *path: str) -> bool:
        found = KernelTypes(self).named(struct)
        for name in path:
            member = found.member(name) if isinstance(found, Struct) else None
            found = member.type if member else None
        return found is not None

    def files(self, location: str) -> Found:
        """The files that processes may be running under a path, a glob or a short name, and who runs them."""
        return self._survey.find(location)

    def copies(self, location: str) -> list[binaries.Copy]:
        """Those of them that can be opened."""
        return self.files(location).copies

    def binary(self, copy: binaries.Copy) -> Binary:
        return Binary(self._reader, copy)

    def expect_binaries(self) -> None:
        """Start the process that reads binaries now, since that takes a while."""
        self._reader.start_ahead()

    def close_binaries(self) -> None:
        """End the process that reads binaries. It starts again if it is needed."""
        self._reader.close()


class KernelTypes:
    """The kernel's types by name, as seen from the kernel proper or from one module."""

    def __init__(self, facts: Facts, module: str = "") -> None:
        self._facts = facts
        self._module = module

    def named(self, name: str) -> Type | None:
        """The type of this name: the module's own, or else the kernel's, or else that of any other module."""
        if name in BUILTIN_INTS:
            return BUILTIN_INTS[name]
        for module in (self._module, "", *self._facts.btf_modules):
            btf = self._facts.btf(module)
            if btf and (found := btf.named(name)):
                return found
        return None

    def enumerator(self, name: str) -> int | None:
        """The value of a constant of one of the enums of the kernel proper."""
        btf = self._facts.btf()
        return btf.enumerator(name) if btf else None
