"""The programs of a probe that are attached to the kernel, and switched on and off together."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping

from perfbpfd.attach import attach, set_bpf
from perfbpfd.base.errors import ProbeError, Reason, Stopped
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.links import with_links
from perfbpfd.compiling.compiler.plan import Hook, SiteHooks
from perfbpfd.compiling.compiler.watches import WITNESS_POINT
from perfbpfd.compiling.loaders.built import Build
from perfbpfd.compiling.loaders.bytecode import Gate
from perfbpfd.host.skip_counters import SkipCounterFinder
from perfbpfd.kernel import bpf, perf
from perfbpfd.kernel.program_info import ProgramInfo, Statistics, program_info, statistics
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.config.spec import ProgramSpec
from perfbpfd.probes.config.variants import Choice
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import ON_REQUEST, AttachPoint, Occupied
from perfbpfd.reading.readers.misses import miss_readers
from perfbpfd.running.engine import scope
from perfbpfd.running.engine.context import Context
from perfbpfd.running.engine.maps import ProbeMaps
from perfbpfd.running.engine.switch import Switch, new_token
from perfbpfd.running.state import names
from perfbpfd.running.state.digest import digest
from perfbpfd.running.state.names import StoredName
from perfbpfd.running.state.v1 import names as old_names

# The length of each half of a hook's name: the hash of its place, and that of its code.
_HALF = 16
# The largest context that the kernel takes for a program that the daemon runs itself.
_NO_ARGUMENTS = bytes(96)


class Refused(ProbeError):
    """The kernel would not attach to a target. If that was a `choice` of `any`, there may be another to try."""

    def __init__(self, error: ProbeError, choice: Choice | None) -> None:
        super().__init__(error.reason, error.message, *error.hints, place=error.place)
        self.choice = choice
        self.is_occupied = isinstance(error, Occupied)


class _TooManyProcesses(ProbeError):
    """A probe with `only` has as many hooks as it may."""


@frozen
class Attachment:
    """A loaded program, and the perf event or link that attaches it."""

    program: Handle
    event: Handle

    @classmethod
    def open(cls, point: AttachPoint, program: Handle) -> Attachment:
        """Attach a program. If that fails, the program is closed."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(program)
            if point.open_event:
                event = undo.enter_context(attach(point.open_event, program))
            elif point.open_link:
                event = undo.enter_context(point.open_link(program))
            else:
                event = undo.enter_context(bpf.open_raw_tracepoint(program, point.raw_tracepoint))
            if point.sampled_cpu is not None:
                perf.enable(event)
            undo.pop_all()
        return cls(program, event)

    def works_at(self, point: AttachPoint) -> bool:
        """Whether hits at this point still reach the program. A sampling event dies when its CPU goes offline."""
        if point.open_event:
            try:
                # The answer is EEXIST, unless a stored event has come back without its program.
                set_bpf(self.event, self.program)
            except OSError:
                return False
        return point.sampled_cpu is None or perf.is_running(self.event, point.sampled_cpu)

    def close(self) -> None:
        self.event.close()
        self.program.close()


def _choice(build: Build) -> str:
    """A hash of the options that decide where hooks go, and how."""
    return digest(build.plan.chosen if build.plan.spec.multi_links else [build.plan.chosen, "perf events"])[:8]


def _path_of(point: AttachPoint) -> str:
    if point.linked_places and point.multi_link:
        return point.multi_link.name
    return "the perf_kprobe PMU" if point.is_kprobe else "the perf_uprobe PMU" if point.copy else ""


class HookSet:
    """Programs that count into `maps` while the probe's switch holds their token. The worker owns it.

    It is stored under `content`. Hooks that version 1 attached have no token, and are always on.
    """

    def __init__(self, probe: str, content: str, maps: ProbeMaps, attachments: Mapping[str, Attachment]) -> None:
        self.content = content
        self.token = names.token_of(content)
        self.maps = maps
        self._probe = probe
        self._attachments = dict(attachments)

    @classmethod
    def create(cls, build: Build, maps: ProbeMaps) -> HookSet:
        """An empty set, with a token of its own."""
        return cls(build.plan.spec.name, names.hooks_content(new_token(), _choice(build)), maps, {})

    def __bool__(self) -> bool:
        return bool(self._attachments)

    @property
    def attached(self) -> frozenset[str]:
        """The names of its hooks. Any thread may ask."""
        return frozenset(self._attachments)

    @property
    def is_always_on(self) -> bool:
        """Whether version 1 attached these hooks, so that no switch stops them from counting and sending events."""
        return self.token is None

    def miss_readers(self, context: Context, without: Collection[str] = ()) -> list[Callable[[], int]]:
        """Functions that tell how many hits the kernel has skipped at these hooks, for as long as they are attached."""
        calls = self.maps.description.arena.calls if self.maps.description.arena else None
        books_lost_returns = calls is not None and calls.cells is not None
        finder, readers = context.skip_counters, []
        for name, attachment in self._attachments.items():
            if name not in without:
                readers += miss_readers(attachment.program, attachment.event, finder, books_lost_returns)
        return readers

    def handles(self, hooks: Iterable[str] | None = None) -> dict[StoredName, Handle]:
        """The descriptors of these hooks, or of all, by their names in the store."""
        found = {}
        for name in self._attachments if hooks is None else hooks:
            found[StoredName(self.content, names.PROGRAM_ROLE + name)] = self._attachments[name].program
            found[StoredName(self.content, names.EVENT_ROLE + name)] = self._attachments[name].event
        return found

    def _name(self, hook: Hook, build: Build) -> str:
        """A name that changes with the hook's place, with the module or file there, and with its code."""
        code = build.code[hook.body].code
        if self.token is None:
            return old_names.hook_name(hook.point.identity, hook.site_id, code)
        if hook.site_number is not None:
            code += str(hook.site_number).encode()
        if hook.point.linked_places:
            code += str(hook.point.linked_places).encode()
        mark = "" if hook.point.sampled_cpu is None else names.SAMPLING_MARK
        return (mark + digest([hook.point.identity, hook.site_id]))[:_HALF] + hashlib.sha256(code).hexdigest()[:_HALF]

    def _groups(self, build: Build) -> list[SiteHooks]:
        """The groups that it should have. Sites for which the kernel has once refused a multi-link stay apart."""
        groups: list[SiteHooks] = []
        for group in with_links(scope.groups_now(build.plan)):
            of_members = (self._name(hook, build) for member in group.members for hook in member.hooks)
            groups += group.members if self._attachments and any(map(self._attachments.get, of_members)) else [group]
        return groups

    def _wanted(self, build: Build) -> dict[str, Hook]:
        return {self._name(hook, build): hook for group in self._groups(build) for hook in group.hooks}

    def paths(self, build: Build) -> tuple[str, ...]:
        """How the kprobes and uprobes of its globs are attached, in words."""
        points = (hook.point for group in self._groups(build) if group.optional for hook in group.hooks)
        return tuple(dict.fromkeys(filter(None, map(_path_of, points))))

    def programs(self, build: Build) -> tuple[tuple[str, ProgramInfo], ...]:
        """For each attached program: its hook's body, and what the kernel says of it."""
        attached = ((hook, self._attachments.get(name)) for name, hook in self._wanted(build).items())
        return tuple((hook.body, program_info(each.program)) for hook, each in attached if each)

    def statistics(self) -> list[Statistics]:
        return [statistics(each.program) for each in self._attachments.values()]

    def run_starters(self, build: Build) -> None:
        """Run the programs of an object that are to run once, when the others have been attached."""
        body = build.plan.spec.body
        for name in body.object.starters if isinstance(body, ProgramSpec) and body.object else ():
            with build.code[name].load(ON_REQUEST, self._probe, self.maps.descriptors) as program:
                bpf.run_once(program, _NO_ARGUMENTS)

    def can_follow(self, build: Build) -> bool:
        """Whether adding and removing hooks is enough for this build.

        It is not if a place needs other code, or `any` has chosen another target: a hit could then meet both
        the old hook and the new one, or neither.
        """
        if self.token is None:
            return True
        wanted = self._wanted(build)
        wanted_places = {name[:_HALF] for name in wanted}
        needs_other_code = any(name[:_HALF] in wanted_places for name in self._attachments.keys() - wanted.keys())
        return self.content == names.hooks_content(self.token, _choice(build)) and not needs_other_code

    def outdated(self, build: Build) -> set[str]:
        """The hooks that the build does not have, or that have died."""
        wanted = self._wanted(build)
        return {
            name
            for name, attachment in self._attachments.items()
            if name not in wanted or not attachment.works_at(wanted[name].point)
        }

    def attach_missing(self, build: Build, switch: Switch, context: Context) -> list[ProbeError]:
        """Attach the build's hooks that are not attached. Returns why optional sites were skipped; raises Refused."""
        try:
            return self._attach_sites(build, switch, context)
        finally:
            self._fill_watches(build, context.skip_counters)

    def _attach_sites(self, build: Build, switch: Switch, context: Context) -> list[ProbeError]:
        skipped: list[ProbeError] = []
        waiting, has_a_site = deque(self._groups(build)), False
        while waiting:
            group = waiting.popleft()
            if context.closing.is_set():
                raise Stopped
            try:
                self._attach_site(group, build, switch)
                has_a_site |= group.hooks[0].point is not WITNESS_POINT
            except ProcessLookupError:
                has_a_site = True
            except _TooManyProcesses as error:
                return [error, *skipped]
            except ProbeError as error:
                if group.members:
                    # One site that the kernel refuses fails a whole link, so each gets a try of its own.
                    waiting += group.members
                elif not group.optional or error.reason in (Reason.PERMISSION, Reason.RESOURCES):
                    raise Refused(error, group.choice) from None
                else:
                    skipped.append(error)
        if skipped and not has_a_site:
            raise Refused(skipped[0], build.plan.sites[0].choice)
        return skipped

    def _attach_site(self, group: SiteHooks, build: Build, switch: Switch) -> None:
        """Attach all the hooks of one site, or none. Raises ProcessLookupError if their process has ended."""
        attached: dict[str, Attachment] = {}
        with contextlib.ExitStack() as undo:
            for hook in group.hooks:
                name = self._name(hook, build)
                if name in self._attachments:
                    continue
                if hook.point.pid and not attached and len(self._attachments) + len(group.hooks) > scope.most_hooks():
                    message = f"some processes, since `only` allows {scope.most_hooks()} hooks for all of them together"
                    raise _TooManyProcesses(Reason.LIMIT, message)
                gate = None if self.token is None or hook.is_end else Gate(switch.handle.fd, self.token)
                try:
                    code = build.code[hook.body]
                    program = code.load(
                        hook.point, self._probe, self.maps.descriptors, hook.site_id, hook.site_number or 0, gate
                    )
                    attached[name] = Attachment.open(hook.point, program)
                except ProcessLookupError:
                    raise
                except OSError as error:
                    raise sources()[group.source].explain(group.function, error) from None
                undo.callback(attached[name].close)
            undo.pop_all()
        self._attachments |= attached

    def _fill_watches(self, build: Build, finder: SkipCounterFinder) -> None:
        """Tell the programs where the kernel counts its skips of them. compiler/watches.py gives the order."""
        plan = build.plan
        if plan.watches is None:
            return
        addresses: list[list[int]] = [[] for _ in plan.counter_addresses]
        for hook in (hook for group in plan.groups for hook in reversed(group.hooks)):
            attachment, watch = self._attachments.get(self._name(hook, build)), addresses[hook.site_number or 0]
            if attachment and hook.point.counts_misses:
                watch += finder.of_program(attachment.program)
            if attachment and plan.watches.has_kprobe_counters:
                watch += finder.of_kprobe(attachment.program, attachment.event) or ()
        for words, watch in zip(plan.counter_addresses, addresses, strict=True):
            for position, address in itertools.zip_longest(range(words.count), watch[: words.count], fillvalue=0):
                self.maps.words[words.at(position)] = address

    def detach(self, context: Context, hooks: Collection[str] | None = None) -> None:
        """Detach these hooks, or all. Entry hooks go first, so that no call is left without its return hook."""
        leaving = [name for name in reversed(self._attachments) if hooks is None or name in hooks]
        context.store.discard(self._probe, self.handles(leaving))
        for name in leaving:
            self._attachments.pop(name).close()

    def close(self) -> None:
        """Close this process's descriptors. Hooks that systemd holds stay attached."""
        while self._attachments:
            self._attachments.popitem()[1].close()
