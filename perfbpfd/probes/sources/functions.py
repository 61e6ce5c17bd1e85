"""From a name or a glob to the kernel functions that may be probed."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections import defaultdict

from perfbpfd.base.errors import ProbeError, Reason, suggest
from perfbpfd.base.frozen import frozen
from perfbpfd.base.text import is_glob
from perfbpfd.host.facts import Facts
from perfbpfd.host.kallsyms import KernelSymbol
from perfbpfd.probes.language.types import Signature
from perfbpfd.probes.sources.base import MAX_SITES, check_site_count, missing_target

# A whole function under a compiler's new name. `.cold` and `.part` are pieces of one, and never do.
_CLONE = re.compile(r"\w+(\.(isra|constprop|llvm|lto_priv)\.\d+)+")
# The rest of a function whose beginning the compiler has split off.
_REST = re.compile(r"\w+\.part\.\d+(\.(isra|constprop)\.\d+)*")
_NEVER = re.compile(r"__pfx_|__cfi_|.*\.cold")
# What runs under a BPF program, or so often that probing it wholesale can stall a host. By name they may be probed.
_UNSAFE = (
    "*rcu_*", "*_spin_*", "*spinlock*", "bpf_*", "__bpf_*", "*htab_*", "*kprobe*", "*rethook*", "*ftrace*",
    "perf_*", "__perf_*", "trace_*", "__trace*", "migrate_*able", "preempt_*", "*_nmi", "nmi_*", "*_nofault",
    "__cond_resched*",
)  # fmt: skip
# Limits on the search for names that are like a missing one.
_MOST_FRAGMENTS = 4
_MOST_SYMBOLS_PER_FRAGMENT = 3000
_LARGEST_DIFFERENCE_IN_LENGTH = 7
_IS_UNSAFE = re.compile("|".join(map(fnmatch.translate, _UNSAFE))).match


@frozen
class Function:
    """A kernel function that can be probed. A clone is a copy that the compiler changed and gave a suffix."""

    symbol: KernelSymbol
    unseen: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.symbol.name.partition(".")[0]

    @property
    def is_clone(self) -> bool:
        return "." in self.symbol.name


def signature_of(function: Function, facts: Facts) -> Signature | None:
    """The function's prototype, which BTF may have under another of its names."""
    btf = facts.btf(function.symbol.module)
    if btf is None or function.is_clone:
        return None
    if signature := btf.signature(function.name):
        return signature
    for alias in facts.symbols.aliases(function.symbol):
        if signature := btf.signature(alias):
            return signature
    return None


def is_whole(name: str) -> bool:
    """Whether a symbol is a whole function, and not a piece of one or padding before one."""
    if _NEVER.match(name):
        return False
    return "." not in name or _CLONE.fullmatch(name) is not None


def is_traceable(symbol: KernelSymbol, facts: Facts) -> bool:
    """Whether ftrace may hook the function, as far as can be told.

    ftrace lists a function under only one of its names, so without addresses the kernel has to decide.
    """
    listed = facts.traceable
    if not listed or symbol.name in listed or not symbol.address:
        return True
    return not listed.isdisjoint(facts.symbols.aliases(symbol))


def _obstacle(symbols: list[KernelSymbol], facts: Facts) -> ProbeError | None:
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


def _similar_names(stem: str, facts: Facts) -> set[str]:
    """Functions of about the same length that have a fragment of `stem` in their names."""
    fragments = [fragment for fragment in (stem[:5], stem[-6:], *stem.split("_")) if len(fragment) > 3]
    names = set()
    for fragment in fragments[:_MOST_FRAGMENTS]:
        for symbol in itertools.islice(facts.symbols.containing(fragment), _MOST_SYMBOLS_PER_FRAGMENT):
            is_about_as_long = abs(len(symbol.name) - len(stem)) <= _LARGEST_DIFFERENCE_IN_LENGTH
            if symbol.is_function and is_about_as_long and not _NEVER.match(symbol.name):
                names.add(symbol.name.partition(".")[0])
    return names


def _missing(name: str, module: str, facts: Facts) -> ProbeError:
    stem = re.sub(r"[*?\[\]]", "", name)
    message = f"no function {'matches' if is_glob(name) else 'named'} {name} in {module or 'this kernel'}"
    error = missing_target(facts, stem, message, module=module)
    if error.reason is Reason.MODULE:
        return error
    # Looking for similar names takes longer than planning most probes.
    hint = suggest(stem, _similar_names(stem, facts) - {name})
    remedy = "it may be inlined or renamed here; search for a part of its name with `perfbpfd list`"
    return ProbeError(error.reason, message, hint if hint.startswith("did") else "", remedy)


def _families(name: str, module: str, facts: Facts) -> dict[str, dict[str, list[KernelSymbol]]]:
    """The symbols that match: by the function's name in the source, and then by its own name or a clone's."""
    families: dict[str, dict[str, list[KernelSymbol]]] = defaultdict(lambda: defaultdict(list))
    for symbol in facts.symbols.functions(name):
        wanted = is_whole(symbol.name) or (symbol.name == name and not _NEVER.match(name))
        present = not symbol.module or symbol.module in facts.loaded_modules
        if wanted and present and module in ("", symbol.module or "vmlinux"):
            families[symbol.name.partition(".")[0]][symbol.name].append(symbol)
    return families


def find_functions(name: str, module: str, facts: Facts) -> tuple[list[Function], list[str]]:
    """The functions that a name or a glob matches, and a few words on each that a glob skipped."""
    if facts.read("proc/sys/kernel/ftrace_enabled") == "0":
        raise ProbeError(
            Reason.UNSUPPORTED,
            "ftrace is off, so the probe would never fire",
            "set: sysctl kernel.ftrace_enabled=1",
        )
    module = module.replace("-", "_")
    families = _families(name, module, facts)
    if not families:
        raise _missing(name, module, facts)
    # Some of them will be skipped, but so many cannot come under the limit. Looking at each would be slow.
    if len(families) > 4 * MAX_SITES:
        check_site_count(name, len(families))

    with_pieces = {
        each.name.partition(".")[0]: each.name for each in facts.symbols.functions(name) if _REST.fullmatch(each.name)
    }
    found, skipped = [], []
    for base, members in sorted(families.items()):
        unseen: tuple[str, ...] = ()
        if base in members and len(members) > 1:
            # Where a function stands beside its clones it may call them, and probing both would count twice.
            clones = sorted(members.keys() - {base})
            unseen = (f"the calls of {base} that go straight to {', '.join(clones)}",)
            members = {base: members[base]}
        if base in members and base in with_pieces:
            # A caller in the same file may have the function's beginning inlined, and go straight to the rest.
            unseen += (f"the calls of {base} that go straight to {with_pieces[base]}",)
        for symbols in members.values():
            obstacle = _obstacle(symbols, facts)
            if obstacle and not is_glob(name):
                raise obstacle
            if obstacle or (is_glob(name) and _IS_UNSAFE(base)):
                skipped.append(f"{symbols[0].name} ({obstacle.reason if obstacle else 'unsafe'})")
            else:
                found.append(Function(symbols[0], unseen))
    if not found:
        raise ProbeError(
            Reason.UNTRACEABLE, f"{name} matches only functions that a glob skips: {', '.join(skipped):.300}"
        )
    check_site_count(name, len(found))
    return found, skipped
