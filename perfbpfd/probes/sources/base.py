"""What a source is, and the sites that it finds."""

from __future__ import annotations

import errno
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import NamedTuple

from perfbpfd.base import shapes
from perfbpfd.base.errors import PRIVILEGE_REMEDY, ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.base.text import is_glob
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.answers import Returns
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.kernel.multi_links import Places
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.probes.language.access import Operand, Types, TypesOfProgram, in_context
from perfbpfd.probes.language.nodes import FailUnlessZero, Literal, Mapped, Word
from perfbpfd.probes.language.types import Pointer, Struct, Type, pointed_to
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.nesting import StackPlace

# The pattern of a name or a glob in a target.
NAME = r"[A-Za-z0-9_*?\[\]!-]{1,200}"
MAX_SITES = 512
# A glob with so many sites attaches them through multi-links, where it can.
WIDE_GLOB = 8
# These lie in slabs, which stay mapped even when they are free. So a 0 that is read there is no fault.
_ALWAYS_MAPPED = ("task_struct", "sock", "sk_buff", "bio", "request")


class Occupied(ProbeError):
    """A hook takes only one program, and has one."""


@frozen
class ArgumentPlace:
    """Where a USDT argument is: it is `number`, or in a register, or in memory `number` bytes past a register."""

    size: int
    signed: bool
    # The register's offset in struct pt_regs.
    register: int | None
    number: int = 0
    is_in_memory: bool = False


@frozen
class MultiLink:
    """A kind of link that attaches one program at many places in the kernel, or in one file: its `scope`.

    Hooks can share a link only if theirs are equal. A link takes entries or returns, never both.
    """

    name: str
    scope: str
    attach_type: int
    is_for_returns: bool
    open: Callable[[Places, Handle], Handle] = field(compare=False)


class Route(NamedTuple):
    """The kind of hook that a source has chosen, and what `status` says of it. Only the kind goes into stored names."""

    kind: str
    text: str


class TaskBit(NamedTuple):
    """A state of one bit of the running task. `offset` is that of its 32-bit word."""

    offset: int
    number: int
    is_set: bool


@frozen
class AttachPoint:
    """One place for one program: a perf event to open, or else a link to an interface, a raw tracepoint or a function.

    Points of equal `identity` are the same place, so it changes when a module or a binary does.
    """

    identity: str
    program_type: int
    open_event: Callable[[], Handle] | None = None
    open_link: Callable[[Handle], Handle] | None = None
    raw_tracepoint: str | None = None
    attach_type: int = 0
    btf_id: int = 0
    module: str = ""
    # A sampling event must be enabled, and dies when its CPU goes offline.
    sampled_cpu: int | None = None
    # For a clock, how often it fires.
    samples_per_second: int = 0
    # The kernel runs no two such programs at once on a CPU.
    exclusive: bool = False
    # The kernel counts the hits for which it skipped the program.
    counts_misses: bool = False
    # The kernel never skips the program, since nothing that interrupts it can pass the same hook.
    is_never_skipped: bool = False
    # For a source that chooses among kinds of hooks: the one that it has chosen.
    route: Route | None = None
    # It is a kprobe, for which the kernel counts further skips of its own.
    is_kprobe: bool = False
    # It stands beside another point of the same function, for 32-bit callers. The two are one site in the limits.
    is_twin: bool = False
    # The program runs only if a bit of the running task is in this state.
    task_bit: TaskBit | None = None
    # The same for a number in the lower 16 bits of one of the task's registers: its offset, and that number.
    selector: tuple[int, int] | None = None
    # What the program returns. On a shared event 0 would hide the hit from other perf users.
    verdict: int = 0
    # Where the program's own result counts: what it returns while it is switched off.
    idle_verdict: int = 0
    # In a binary: the file, and how to open an event for just one process.
    copy: Copy | None = None
    open_for_process: Callable[[int], Handle] | None = None
    # Its place in that file.
    offset: int = 0
    # The program may copy this code as it starts, and would die of a breakpoint in the copy. So each process gets an
    # event of its own, once it has a second thread: such programs start none before they have made the copy.
    waits_for_start: bool = False
    # The process that its event is for, and the thread with which that event ends.
    pid: int | None = None
    thread: int | None = None
    # The kind of link by which it may be attached together with others, and its address or its offset for that.
    multi_link: MultiLink | None = None
    multi_place: int = 0
    # For the point that stands for all of those: their places, each with its site's id.
    linked_places: Places = ()
    # For an object's USDT program, which is told where the arguments are.
    usdt_arguments: tuple[ArgumentPlace, ...] | None = None

    @property
    def is_iterator(self) -> bool:
        """Whether its program runs only when the daemon reads from its link."""
        return self.attach_type == bpf.TRACE_ITER

    @property
    def is_system_call(self) -> bool:
        """Whether it is a hook of the source `syscall`, which alone has routes and twins."""
        return self.route is not None or self.is_twin


# For a program that is attached nowhere, and that the daemon runs itself.
ON_REQUEST = AttachPoint("", bpf.PROG_RAW_TRACEPOINT)


class Statement(NamedTuple):
    """A macro of the prelude's, with its arguments. It is the whole of a program, as for the source `request`."""

    macro: str
    arguments: tuple[Operand, ...]


@frozen
class Exit:
    """One place at which a site's return is seen."""

    point: AttachPoint
    # As Site.call_id.
    call_id: Operand | None = None
    # The terms that are read in another way here than at the entry.
    terms: Mapping[str, Operand] = field(default_factory=dict)
    # It is a return probe, so the function has left the stack.
    has_returned: bool = False
    statement: Statement | None = None


@frozen
class Site:
    """One function or event that a target matches: where to attach to it, and how to read what it offers."""

    # What the `function` term prints for it.
    function: str
    entry: AttachPoint
    # Each call passes one of these, if it returns.
    exits: tuple[Exit, ...] = ()
    # `args.NAME`, `argN`, and the terms of its own source.
    arguments: Mapping[str, Operand] = field(default_factory=dict)
    positional: tuple[Operand, ...] = ()
    terms: Mapping[str, Operand] = field(default_factory=dict)
    retval: Operand | None = None
    # The registers that may hold parts of the result: `retval[0]`, `retval[1]` and so on.
    result_words: tuple[Operand, ...] = ()
    # A number that each exit gives too for the same call, and that differs in all other calls under way.
    # Without it, that is the address of the task.
    call_id: Operand | None = None
    # In a binary, where a call lies on its stack. In the kernel, `call_id` is that position.
    stack_place: Callable[[Types], StackPlace] | None = None
    # A string is two words, and a call may end in another thread than it began in.
    is_go: bool = False
    # The prototype or the fields; for a site without named arguments, why it has none.
    signature: str = ""
    module: str = ""
    # The user did not name it, so if it will not attach, the probe goes on.
    optional: bool = False
    # If it is in a container's copy of a binary, or in a replaced one, that file's path.
    other_copy: str = ""
    # If the compiler has changed a kernel function and renamed it, that name.
    clone: str = ""
    # Its arguments have names and types.
    typed: bool = True
    # The kernel may skip its return hook.
    loses_returns: bool = False
    # Strings that could not be read at entry may be read at return.
    keeps_memory: bool = True
    # The arguments can still be read at the return.
    keeps_arguments: bool = False
    # Then its stack is the kernel's, and its result is an error only if it is negative.
    is_kernel_function: bool = False
    # It may be hit in an interrupt, whose running task is a bystander.
    may_interrupt: bool = False
    # An interrupt of its own takes each sample, which is about the code that was interrupted.
    is_sampled_by_interrupt: bool = False
    # In a binary: how far a variable lies from the site, or None if the binary has none of that name.
    distance_to: Callable[[str], int | None] | None = None
    program_types: TypesOfProgram | None = None
    # What tells its function or USDT probe from all others in its file.
    own_name: str = ""
    # For each other function or USDT probe that has this very code: its name for people, then all such names.
    shared_with: tuple[tuple[str, ...], ...] = ()
    # A few words on each kind of call that does not pass it.
    unseen: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Where this is 0, its program has run for something else, which is no hit.
    guard: Operand | None = None
    # For a request: what its program does, the arguments that only the response tells, and those that it may correct.
    # A correction is a late argument, and the text that is right where that is not 0.
    statement: Statement | None = None
    late_arguments: Mapping[str, Operand] = field(default_factory=dict)
    corrections: Mapping[str, tuple[str, str]] = field(default_factory=dict)


@frozen
class Wanted:
    """What a probe wants of the sites of one hook."""

    returns: Returns = Returns.UNHOOKED
    terms: frozenset[str] = frozenset()
    unsafe_returns: bool | tuple[str, ...] = False
    may_use_multi_links: bool = False
    # The functions that get a return probe in any case.
    never_unwind: tuple[str, ...] = ()
    # How many targets the hook lists.
    targets: int = 1
    # The probe has `only`.
    is_scoped: bool = False
    # A user's own program may read the registers of the arguments.
    reads_registers: bool = False
    # Its programs are generated, so they can be made to fit any kind of hook: one for 32-bit callers, or a cheaper one.
    takes_any_hook: bool = False
    # The kernel has refused a hook on the entry point of one of its system calls.
    needs_tracepoints: bool = False

    @property
    def at_return(self) -> bool:
        return self.returns is not Returns.UNHOOKED


@dataclass
class Matches:
    """The sites that a target matches, and a few words on each match that was left out."""

    sites: list[Site] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    # The functions that the target asks for only if they are present, and that some file lacks.
    absent: list[str] = field(default_factory=list)
    # If no target has a site, the probe waits for a file that has one, where it would otherwise fail.
    may_come: bool = False


class Source:
    """A kind of hook, such as a kprobe."""

    name: str
    help: str
    # How a target is written: for errors, and as a pattern.
    form: str
    pattern: str
    # Beyond the terms of every hook. `args` stands for args.NAME and `argN` for arg0, arg1 and so on.
    terms: frozenset[str] = frozenset()
    most_arguments = 12
    # For those of its terms whose type is the same at every site, a value of that type.
    known_terms: Mapping[str, Value] = MappingProxyType({})
    is_in_user_code = False
    # It records at return even if nothing asks for `retval`.
    returns = False
    # Each of its hits has a start and an end, which its own programs find, in any two threads.
    pairs_by_itself = False
    # One of its sites goes through what exists when the probe attaches. So its hits are in no task, and end nothing.
    walks_what_exists = False
    # It has a site on each CPU, so it must be planned again when CPUs come and go.
    follows_cpus = False
    follows_interfaces = False
    # Its programs decide what becomes of a packet or a request. Only an object has such, and `attach` must ask.
    changes_traffic = False

    @property
    def is_generated(self) -> bool:
        """Whether its hits are made by generated code, so that a user's own program cannot be attached to it."""
        return self.pairs_by_itself or self.walks_what_exists

    def target(self) -> shapes.Shape:
        """How to read one target from the configuration."""
        return shapes.pattern(self.form, self.pattern)

    def locations(self, target: str) -> tuple[str, ...]:
        """The paths, globs and short names of the binaries in which a target has its sites."""
        return ()

    def check(self, target: str, at_return: bool) -> None:
        """Raise a Problem for what no kernel would allow."""

    def check_terms(self, target: str, terms: Collection[str]) -> None:
        """Raise a Problem if this target can supply these terms on no kernel."""

    def find(self, target: str, facts: Facts, wanted: Wanted) -> Matches:
        """The sites of one target. Raises ProbeError if it has none."""
        raise NotImplementedError

    def explain(self, function: str, error: OSError) -> ProbeError:
        """What an errno from attaching means."""
        message = f"cannot attach to {function}: {describe(error)}"
        if error.errno in (errno.EPERM, errno.EACCES):
            return ProbeError(Reason.PERMISSION, message, PRIVILEGE_REMEDY, "`perfbpfd doctor` tells what is lacking")
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.E2BIG):
            return ProbeError(Reason.RESOURCES, message, "probe fewer sites, or raise the limit (LimitNOFILE=)")
        return ProbeError(Reason.ATTACH, message, "the kernel's log (dmesg) may say more")


def fixed(value: Value) -> Operand:
    """An operand for a value that needs none of the kernel's types."""
    return lambda types: value


def word_at(offset: int, type_: Type) -> Operand:
    """An operand for one 64-bit word of the program's context."""
    return fixed(in_context(offset, type_))


def handed_over(value: Value) -> Operand:
    """An operand for an argument that the kernel passes to a hook, with the type that the kernel declares."""
    target = pointed_to(value.type)
    is_mapped = isinstance(value.type, Pointer) and isinstance(target, Struct) and target.name in _ALWAYS_MAPPED
    return fixed(replace(value, node=Mapped(value.word)) if is_mapped else value)


def unreadable(why: str) -> Operand:
    """An operand that fails the probe that uses it."""

    def refuse(types: Types) -> Value:
        raise ProbeError(Reason.MISMATCH, why)

    return refuse


def may_be_absent(value: Value, absent_as: int = 0) -> Value:
    """A number that only some of a probe's sites have. At all of them it may fail, so that their layouts agree.

    Where it is absent, `absent_as` is a number above 0 that tells it from the other values that are absent there.
    """
    if not isinstance(value.node, Word):
        return value
    return replace(value, node=FailUnlessZero(Literal(absent_as), Literal(0) if absent_as else value.node))


def is_wide(pattern: str, sites: int, wanted: Wanted) -> bool:
    """Whether a glob's sites in the kernel are worth a multi-link."""
    return wanted.may_use_multi_links and is_glob(pattern) and sites >= WIDE_GLOB


def check_site_count(target: str, count: int) -> None:
    """Raise ProbeError if a target matches more sites than a probe may have."""
    if count > MAX_SITES:
        raise ProbeError(Reason.LIMIT, f"{target} matches {count} sites; the limit is {MAX_SITES}", "narrow the glob")


def _likely_module(facts: Facts, name: str) -> str:
    """The installed module whose name is the longest run of words at the start of `name`, if there is one."""
    stem = name
    while stem and stem not in facts.installed_modules:
        stem = stem.rpartition("_")[0]
    return stem


def missing_target(facts: Facts, name: str, message: str, *hints: str, module: str = "") -> ProbeError:
    """The error for a name that the kernel lacks. If a module that is not loaded seems to own it, the probe waits."""
    likely = module or _likely_module(facts, name)
    if likely and not facts.has_module(likely):
        return ProbeError(Reason.MODULE, f"waiting for module {likely}: {message}", f"load it with: modprobe {likely}")
    return ProbeError(Reason.ABSENT, message, *hints)


def in_module(point: AttachPoint, facts: Facts, module: str) -> AttachPoint:
    """The point, tied to this load of its module: a hook dies with its module, and stays dead when that returns."""
    if not module:
        return point
    return replace(point, identity=f"{point.identity}@{facts.module_instance(module)}", module=module)
