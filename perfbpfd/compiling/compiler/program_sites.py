"""Where the functions of a user's own program go."""

from __future__ import annotations

import re
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason, mismatch
from perfbpfd.compiling.compiler.sites import Placement, Resolved, Skipped, alone_if, resolve
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.probes.config.spec import ObjectConstant, ObjectSpec, ProbeSpec, ProgramSpec, Targets
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import Wanted, missing_target
from perfbpfd.probes.sources.rawtracepoint import with_typed_arguments
from perfbpfd.probes.sources.sections import read_section
from perfbpfd.probes.sources.syscall import at_wrappers
from perfbpfd.probes.sources.usdt_arguments import place_of

# A name that only the registers of one architecture have, as it stands among an object's strings.
_REGISTER_NAMES = {"x86_64": re.compile(rb"\0orig_r?ax\0"), "aarch64": re.compile(rb"\0user_pt_regs\0")}


def check_architecture(program: ProgramSpec, compiled: ObjectSpec, machine: str) -> None:
    """BPF code is the same everywhere, but the registers that it reads are not. Raises ProbeError."""
    kinds = [read_section(dict(compiled.sections)[function])[0] for function, _ in program.hooks]
    built_for = [name for name, pattern in _REGISTER_NAMES.items() if pattern.search(compiled.content)]
    if built_for and machine not in built_for and any(kind and kind.reads_registers for kind in kinds):
        message = f"{program.path} is for another architecture: it reads the registers of {built_for[0]}"
        raise ProbeError(Reason.UNSUPPORTED, message, f"build it with the headers and __TARGET_ARCH of {machine}")


def _reads_system_call_arguments(text: str, function: str) -> bool:
    """Whether bcc takes a function's further parameters out of the registers that a system call's wrapper is given."""
    return function.startswith("syscall__") and re.search(rf"\b{function}\s*\([^(),]*,", text) is not None


def _in_bcc_program(program: ProgramSpec, function: str, targets: Targets, facts: Facts, wanted: Wanted) -> Resolved:
    if _reads_system_call_arguments(program.text, function):
        try:
            source, names = at_wrappers(targets.source, targets.names)
        except ProbeError as error:
            message = f"bcc reads the arguments of {function} as those of a system call, and {error.message}"
            raise mismatch(message, "attach it with `syscall`, or drop syscall__ from its name").at(
                targets.place
            ) from None
        targets = replace(targets, source=source, names=names)
    has_parameters = re.search(rf"\b{function}\s*\([^(),]*,|PT_REGS_PARM|->(di|si|dx|cx|r[89]|regs)\b", program.text)
    return resolve(targets, facts, replace(wanted, reads_registers=bool(has_parameters)))


def _for_its_section(placement: Placement, section: str, facts: Facts) -> Placement:
    """The placement, with what the programs of this section expect of their hook."""
    (kind, _), site = read_section(section), placement.site
    if kind and kind.has_typed_arguments:
        site = replace(site, entry=with_typed_arguments(site.entry, facts))
    elif kind and kind.source == "usdt":
        places = tuple(place_of(argument(KernelTypes(facts)), site.signature) for argument in site.positional)
        site = replace(site, entry=replace(site.entry, usdt_arguments=places))
    return replace(placement, site=site)


def _in_object(section: str, targets: Targets, facts: Facts, wanted: Wanted) -> Resolved:
    """What a program reads is not known, so it goes to no clone of a function unless that is named."""
    resolved = resolve(targets, facts, replace(wanted, terms=frozenset({"arg0"}), reads_registers=True))
    clones = [each.site.clone for each in resolved.placements if each.site.clone not in ("", *each.target.split(":"))]
    placements = [each for each in resolved.placements if each.site.clone not in clones]
    problem = f"the compiler has made {', '.join(clones):.200}, whose arguments need not be those of the source"
    if clones and not placements:
        raise ProbeError(Reason.ABSENT, problem, "if the program reads none, give that name under `attach`")
    skipped = [Skipped(", ".join(targets.names), f"a function ({problem})")] if clones else []
    placed = tuple(_for_its_section(each, section, facts) for each in placements)
    return Resolved(placed, resolved.warnings, (*resolved.skipped, *skipped))


def resolve_function(spec: ProbeSpec, program: ProgramSpec, function: str, targets: Targets, facts: Facts) -> Resolved:
    """The placements of one function of a probe's program, for one list of targets."""
    returns = alone_if(sources()[targets.source].returns)
    wanted = Wanted(
        returns, unsafe_returns=spec.unsafe_returns, never_unwind=spec.never_unwind, is_scoped=spec.only is not None
    )
    if program.object:
        return _in_object(dict(program.object.sections)[function], targets, facts, wanted)
    return _in_bcc_program(program, function, targets, facts, wanted)


def may_go_without(program: ProgramSpec, function: str, error: ProbeError) -> bool:
    """Whether the probe runs though this function has no site. Only an object of ebpf_exporter's may."""
    if not (program.exporter and program.object):
        return False
    return program.exporter.goes_without(dict(program.object.sections)[function], error)


def kernel_addresses(program: ProgramSpec, facts: Facts) -> tuple[ObjectConstant, ...]:
    """The constants that an ebpf_exporter file asks for with `kaddrs`. Raises ProbeError."""
    settings = []
    for name, constant, place in program.exporter.kaddrs if program.exporter else ():
        symbol = facts.symbols.first_named(name)
        if symbol is None:
            raise missing_target(facts, name, f"kaddrs: this kernel has no symbol {name}").at(place)
        if not symbol.address:
            message = f"kaddrs: the kernel hides the address of {name}"
            raise ProbeError(Reason.PERMISSION, message, "give CAP_SYSLOG, and set kernel.kptr_restrict below 2")
        settings.append(ObjectConstant(constant, str(symbol.address), place))
    return tuple(settings)
