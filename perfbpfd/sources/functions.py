"""From a name or a glob to the kernel functions that may be probed."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from dataclasses import dataclass

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.host.facts import Facts
from perfbpfd.host.kallsyms import Symbol, is_glob
from perfbpfd.sources.base import MAX_SITES, absent, cap

# A whole function under a compiler's new name. `.cold` and `.part` are pieces of one, and never do.
_CLONE = re.compile(r"\w+(\.(isra|constprop|llvm|lto_priv)\.\d+)+")
_NEVER = re.compile(r"__pfx_|__cfi_|.*\.cold")
# What runs under a BPF program, or so often that probing it wholesale can stall a host. By name they may be probed.
_UNSAFE = (
    "*rcu_*", "*_spin_*", "*spinlock*", "bpf_*", "__bpf_*", "*htab_*", "*kprobe*", "*rethook*", "*ftrace*",
    "perf_*", "__perf_*", "trace_*", "__trace*", "migrate_*able", "preempt_*", "*_nmi", "nmi_*", "*_nofault",
    "__cond_resched*",
)  # fmt: skip
_IS_UNSAFE = re.compile("|".join(map(fnmatch.translate, _UNSAFE))).match


@dataclass(frozen=True)
class Function:
    symbol: Symbol
    warnings: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.symbol.name.partition(".")[0]

    @property
    def is_clone(self) -> bool:
        return "." in self.symbol.name


def is_whole(name: str) -> bool:
    return ("." not in name or bool(_CLONE.fullmatch(name))) and not _NEVER.match(name)


def is_traceable(symbol: Symbol, facts: Facts) -> bool:
    """ftrace lists a function under only one of its names, so without addresses the kernel has to decide."""
    listed = facts.traceable
    if not listed or symbol.name in listed or not symbol.address:
        return True
    return not listed.isdisjoint(facts.symbols.aliases(symbol))


def _obstacle(symbols: list[Symbol], facts: Facts) -> ProbeError | None:
    """Why the kernel would refuse this name, as far as can be told without asking it."""
    name = symbols[0].name
    if len(symbols) > 1:
        modules = sorted({symbol.module for symbol in symbols} - {""})
        return ProbeError(
            Reason.AMBIGUOUS,
            f"{name} is ambiguous: {len(symbols)} functions have that name",
            "choose one of: " + ", ".join(f"{module}:{name}" for module in modules) if modules else "",
            "or probe a caller whose name is unique" if modules else "probe a caller whose name is unique",
        )
    if name in facts.blacklist:
        return ProbeError(Reason.BLACKLISTED, f"{name} is on the kernel's kprobe blacklist", "probe one of its callers")
    if not is_traceable(symbols[0], facts):
        return ProbeError(
            Reason.UNTRACEABLE,
            f"{name} is untraceable: it is marked notrace or runs only at boot",
            "probe one of its callers",
        )
    return None


def _missing(name: str, module: str, facts: Facts) -> ProbeError:
    stem = re.sub(r"[*?\[\]]", "", name)
    parts = [part for part in (stem[:5], stem[-6:], *stem.split("_")) if len(part) > 3]
    near = {
        symbol.name.partition(".")[0]
        for part in parts[:4]
        for symbol, _ in zip(facts.symbols.containing(part), range(3000), strict=False)
        if symbol.is_function and not _NEVER.match(symbol.name) and abs(len(symbol.name) - len(stem)) < 8
    } - {name}
    hint = suggest(stem, near)
    return absent(
        facts,
        stem,
        f"no function {'matches' if is_glob(name) else 'named'} {name} in {module or 'this kernel'}",
        hint if hint.startswith("did") else "",
        "it may be inlined or renamed here; search for a part of its name with `perfbpfd list`",
        module=module,
    )


def find_functions(name: str, module: str, facts: Facts) -> tuple[list[Function], list[str]]:
    """The functions, and the reasons for those that a glob skipped."""
    if facts.read("proc/sys/kernel/ftrace_enabled") == "0":
        raise ProbeError(
            Reason.UNSUPPORTED,
            "ftrace is off, so the probe would never fire",
            "set: sysctl kernel.ftrace_enabled=1",
        )
    module = module.replace("-", "_")
    families: dict[str, dict[str, list[Symbol]]] = defaultdict(lambda: defaultdict(list))
    for symbol in facts.symbols.functions(name):
        wanted = is_whole(symbol.name) or (symbol.name == name and not _NEVER.match(name))
        present = not symbol.module or symbol.module in facts.loaded_modules
        if wanted and present and module in ("", symbol.module or "vmlinux"):
            families[symbol.name.partition(".")[0]][symbol.name].append(symbol)
    if not families:
        raise _missing(name, module, facts)
    if len(families) > 4 * MAX_SITES:
        cap(name, len(families))

    found, skipped = [], []
    for base, members in sorted(families.items()):
        # Where a function stands beside its clones it may call them, and probing both would count twice.
        others = sorted(members.keys() - {base}) if base in members else []
        warnings = (f"calls that go straight to {', '.join(others)} are not counted",) if others else ()
        for symbols in [members[base]] if base in members else members.values():
            obstacle = _obstacle(symbols, facts)
            if obstacle and not is_glob(name):
                raise obstacle
            if obstacle or (is_glob(name) and _IS_UNSAFE(base)):
                skipped.append(f"{symbols[0].name} ({obstacle.reason if obstacle else 'unsafe'})")
            else:
                found.append(Function(symbols[0], warnings))
    if not found:
        raise ProbeError(
            Reason.UNTRACEABLE, f"{name} matches only functions that a glob skips: {', '.join(skipped):.300}"
        )
    cap(name, len(found))
    return found, skipped
