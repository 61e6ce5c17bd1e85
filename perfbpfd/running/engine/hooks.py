"""The programs of a probe that are attached to the kernel, and switched on and off together."""

from __future__ import annotations

import contextlib
import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from perfbpfd.base.digest import digest
from perfbpfd.base.errors import ProbeError, Reason, Stopped
from perfbpfd.compiling.compiler.links import with_links
from perfbpfd.compiling.compiler.plan import Hook, SiteHooks
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.loaders.attachment import Attachment
from perfbpfd.compiling.loaders.bytecode import Gate
from perfbpfd.kernel import bpf
from perfbpfd.kernel.program_info import Statistics, statistics
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.kernel.uprobe_places import uprobe_places
from perfbpfd.probes.config.variants import Choice
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import AttachPoint, Occupied
from perfbpfd.reading.readers.misses import miss_readers
from perfbpfd.running.context import Context
from perfbpfd.running.engine import scope
from perfbpfd.running.engine.generation import Generation
from perfbpfd.running.engine.handover import Handover
from perfbpfd.running.engine.switch import Switch, new_token
from perfbpfd.running.state import names
from perfbpfd.running.state.names import HASH_LENGTH, HookName, StoredName


class Refused(ProbeError):
    """The kernel would not attach to a target. If that was a `choice` of `any`, there may be another to try."""

    def __init__(self, error: ProbeError, choice: Choice | None) -> None:
        super().__init__(error.reason, error.message, *error.hints, place=error.place)
        self.choice = choice
        self.is_occupied = isinstance(error, Occupied)


class _TooManyProcesses(ProbeError):
    """A probe that hooks each process by itself has as many hooks as it may."""


def is_stale(name: HookName, identities: Mapping[str, str]) -> bool:
    """Whether a hook was made for another content of its file, given the identity that some inodes have now."""
    return identities.get(name.inode, name.file) != name.file


def _choice(build: Build) -> str:
    """A hash of the options that decide where hooks go, and how."""
    chosen = (*build.plan.chosen, *dict.fromkeys(route.kind for route in build.plan.routes))
    return digest(chosen if build.plan.spec.multi_links else [chosen, "perf events"])[:8]


def _path_of(point: AttachPoint) -> str:
    if point.linked_places and point.multi_link:
        return point.multi_link.name
    return "the perf_kprobe PMU" if point.is_kprobe else "the perf_uprobe PMU" if point.copy else ""


def _one_per_program(attachments: Iterable[Attachment]) -> Iterable[tuple[Attachment, Statistics]]:
    """One attachment of each program, with the program's statistics. Some hooks share theirs."""
    by_program = {}
    for attachment in attachments:
        counts = statistics(attachment.program)
        by_program[counts.program_id] = attachment, counts
    return by_program.values()


class HookSet:
    """Programs that count into a generation of maps while the probe's switch holds their token.

    The worker owns it. In the store, `name` is the generation of its descriptors.
    """

    def __init__(
        self, probe: str, name: str, generation: Generation, attachments: Mapping[HookName, Attachment]
    ) -> None:
        self.name = name
        self.token = names.token_of(name)
        self.generation = generation
        # While it is prepared to take over from uprobes that are on.
        self.handover: Handover | None = None
        self._probe = probe
        self._attachments: dict[HookName, Attachment] = {}
        # The hooks of each process that has its own, and the process of each thread to which some are tied.
        self._of_processes: dict[int, list[HookName]] = {}
        self.threads: dict[int, int] = {}
        # The ids of the programs that several hooks share, by their code, their site and their process.
        self._shared_programs: dict[tuple[bytes, int, int, int | None], int] = {}
        self._add(attachments)

    @classmethod
    def create(cls, build: Build, generation: Generation) -> HookSet:
        """An empty set, with a token of its own."""
        return cls(build.plan.spec.name, names.hooks_generation(new_token(), _choice(build)), generation, {})

    def __bool__(self) -> bool:
        return bool(self._attachments)

    @property
    def names(self) -> list[HookName]:
        return list(self._attachments)

    @property
    def inodes(self) -> set[str]:
        """The files in which it has hooks."""
        return {name.inode for name in self._attachments if name.file}

    def of_process(self, pid: int) -> list[HookName]:
        return self._of_processes.get(pid, [])

    def _add(self, attachments: Mapping[HookName, Attachment]) -> None:
        self._attachments |= attachments
        for name in attachments:
            if name.pid:
                self._of_processes[name.pid] = [*self.of_process(name.pid), name]
                self.threads[name.thread] = name.pid

    def _remove(self, name: HookName) -> Attachment:
        if others := [each for each in self._of_processes.pop(name.pid, ()) if each != name]:
            self._of_processes[name.pid] = others
        if not any(each.thread == name.thread for each in others):
            self.threads.pop(name.thread, None)
        return self._attachments.pop(name)

    def miss_readers(self, context: Context, without: Collection[HookName] = ()) -> list[Callable[[], int]]:
        """Functions that tell how many hits the kernel has skipped at these hooks, for as long as they are attached."""
        books_lost_returns = any(part.books_lost_returns for part in self.generation.parts.values())
        finder, readers = context.skip_counters, []
        # The kernel counts none at a uprobe.
        counted = (each for name, each in self._attachments.items() if name not in without and not name.file)
        for attachment, _ in _one_per_program(counted):
            readers += miss_readers(attachment.program, attachment.event, finder, books_lost_returns)
        return readers

    def handles(self, hooks: Iterable[HookName] | None = None) -> dict[StoredName, Handle]:
        """The descriptors of these hooks, or of all, by their names in the store."""
        found = {}
        for name in self._attachments if hooks is None else hooks:
            found[StoredName(self.name, names.PROGRAM_ROLE + str(name))] = self._attachments[name].program
            found[StoredName(self.name, names.EVENT_ROLE + str(name))] = self._attachments[name].event
        return found

    def _name(self, hook: Hook, build: Build) -> HookName:
        """A name that changes with the hook's place, with the module or file there, and with its code."""
        code = build.code[hook.body].code
        if hook.site_number is not None:
            code += str(hook.site_number).encode()
        if hook.point.linked_places:
            code += str(hook.point.linked_places).encode()
        mark = "" if hook.point.sampled_cpu is None else names.SAMPLING_MARK
        place = (mark + digest([hook.point.identity, hook.site_id]))[:HASH_LENGTH]
        file, pid, thread = hook.point.copy.identity if hook.point.copy else "", hook.point.pid, hook.point.thread
        return HookName(place, hashlib.sha256(code).hexdigest()[:HASH_LENGTH], file, pid or 0, thread or 0)

    def names_of(self, groups: Iterable[SiteHooks], build: Build) -> set[HookName]:
        return {self._name(hook, build) for group in groups for hook in group.hooks}

    def _groups(self, build: Build) -> list[SiteHooks]:
        """The groups that it should have. Sites for which the kernel has once refused a multi-link stay apart."""
        groups: list[SiteHooks] = []
        for group in with_links(scope.groups_now(build.plan)):
            of_members = (self._name(hook, build) for member in group.members for hook in member.hooks)
            groups += group.members if self._attachments and any(map(self._attachments.get, of_members)) else [group]
        return groups

    def _wanted(self, build: Build) -> dict[HookName, Hook]:
        return {self._name(hook, build): hook for group in self._groups(build) for hook in group.hooks}

    def paths(self, build: Build) -> tuple[str, ...]:
        """How its system calls, and the kprobes and uprobes of its globs, are attached, in words."""
        paths = [route.text for route in build.plan.routes]
        if any(group.optional for group in build.plan.groups):
            points = (hook.point for group in self._groups(build) if group.optional for hook in group.hooks)
            paths += (_path_of(point) for point in points if not point.is_system_call)
        return tuple(dict.fromkeys(filter(None, paths)))

    def _attached_sites(self, build: Build) -> Iterator[list[tuple[Hook, Attachment]]]:
        """For each site, those of its hooks that are attached."""
        for group in self._groups(build):
            named = ((hook, self._name(hook, build)) for hook in group.hooks)
            yield [(hook, self._attachments[name]) for hook, name in named if name in self._attachments]

    def statistics(self) -> list[Statistics]:
        """The kernel's counts for each of its programs, however many hooks share one."""
        return [counts for _, counts in _one_per_program(self._attachments.values())]

    def runs_before(self, old: HookSet, build: Build) -> bool:
        """Whether each of its uprobes is alone at the place of an old one, so that a hit meets it first.

        End hooks do not count, since they never look at the switch. It is False if the kernel does not tell a place.
        """
        gated = [name for name, hook in self._wanted(build).items() if name.file and not hook.is_end]
        try:
            old_places = {place for each in old._attachments.values() for place in uprobe_places(each.event)}
            places = {name: uprobe_places(self._attachments[name].event) for name in gated if name in self._attachments}
        except OSError:
            return False
        whole_places = [(name.inode, name.pid, place) for name in places for place in places[name]]
        is_each_alone = len(set(whole_places)) == len(whole_places)
        return is_each_alone and all(each and old_places.issuperset(each) for each in places.values())

    def end_handover(self) -> None:
        """Close the handover's map, if it has one. Hooks that join it later are loaded without that."""
        if self.handover:
            self.handover.close()
        self.handover = None

    def can_follow(self, build: Build) -> bool:
        """Whether adding and removing hooks is enough for this build.

        It is not if a place needs other code, or `any` has chosen another target: a hit could then meet both
        the old hook and the new one, or neither. The same goes for hooks that do not tell their file, as 0.1.0's.
        """
        wanted = self._wanted(build)
        wanted_places, leaving = {name.place for name in wanted}, self._attachments.keys() - wanted.keys()
        if any(name.place in wanted_places for name in leaving):
            return False
        if any(not name.file for name in leaving) and any(
            name.file for name in wanted.keys() - self._attachments.keys()
        ):
            return False
        return self.name == names.hooks_generation(self.token, _choice(build))

    def outdated(self, build: Build, kept_inodes: Collection[str]) -> set[HookName]:
        """The hooks that have died, or that the build does not have and that are in none of these files."""
        wanted = self._wanted(build)
        members = scope.processes_now(build.plan) if kept_inodes and build.plan.spec.only else None

        def is_kept(name: HookName) -> bool:
            return name.inode in kept_inodes and (members is None or name.pid in members)

        return {
            name
            for name, attachment in self._attachments.items()
            if not (attachment.works_at(wanted[name].point) if name in wanted else is_kept(name))
        }

    def attach_missing(self, build: Build, switch: Switch, context: Context) -> list[ProbeError]:
        """Attach the build's hooks that are not attached. Returns why optional sites were skipped; raises Refused."""
        return self.attach_groups(self._groups(build), build, switch, context)

    def attach_groups(
        self, groups: Iterable[SiteHooks], build: Build, switch: Switch, context: Context
    ) -> list[ProbeError]:
        """The same for some of its groups."""
        try:
            return self._attach_sites(deque(groups), build, switch, context)
        finally:
            for part in self.generation.parts.values():
                part.follow_hooks(self._attached_sites(build))

    def _attach_sites(
        self, waiting: deque[SiteHooks], build: Build, switch: Switch, context: Context
    ) -> list[ProbeError]:
        skipped: list[ProbeError] = []
        has_a_site = False
        while waiting:
            group = waiting.popleft()
            if context.closing.is_set():
                raise Stopped
            try:
                self._attach_site(group, build, switch)
                has_a_site |= not group.is_auxiliary
            except ProcessLookupError:
                has_a_site = True
            except _TooManyProcesses as error:
                return [error, *skipped]
            except ProbeError as error:
                if group.members:
                    # One site that the kernel refuses fails a whole link, so each gets a try of its own.
                    waiting += group.members
                elif group.hooks[0].point.is_twin:
                    # Many calls share a multiplexer, whose trampoline has room for only so many programs.
                    skipped.append(ProbeError(error.reason, f"for 32-bit callers, {error.message}", *error.hints))
                elif not group.optional or error.reason in (Reason.PERMISSION, Reason.RESOURCES):
                    raise Refused(error, group.choice) from None
                else:
                    skipped.append(error)
        if skipped and not has_a_site:
            raise Refused(skipped[0], build.plan.sites[0].choice)
        return skipped

    def _load(self, hook: Hook, build: Build, switch: Switch) -> Handle:
        """Load a hook's program. Those with a user stack are slow to verify, so some are shared.

        All CPUs' sampling events have one, and so have all the exits of a function in a process with hooks of its own.
        """
        code, site, point = build.code[hook.body], (hook.site_id, hook.site_number or 0), hook.point
        is_own_exit = hook.is_end and point.pid is not None
        may_share = code.generated and (point.sampled_cpu is not None or is_own_exit)
        key = code.code, *site, point.pid
        if may_share and key in self._shared_programs:
            # It gets a file of its own, since systemd stores only one descriptor of each.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return bpf.by_id("program", self._shared_programs[key])
        gate = Gate(switch.handle.fd, self.token, self.handover.handle.fd if self.handover else None)
        descriptors = self.generation.around.descriptors
        program = code.load(hook.point, self._probe, descriptors, *site, None if hook.is_end else gate)
        if may_share:
            self._shared_programs[key] = statistics(program).program_id
        return program

    def _attach_site(self, group: SiteHooks, build: Build, switch: Switch) -> None:
        """Attach all the hooks of one site, or none. Raises ProcessLookupError if their process has ended."""
        attached: dict[HookName, Attachment] = {}
        with contextlib.ExitStack() as undo:
            for hook in group.hooks:
                name = self._name(hook, build)
                if name in self._attachments:
                    continue
                if hook.point.pid and not attached and len(self._attachments) + len(group.hooks) > scope.most_hooks():
                    message = (
                        f"some processes, since a probe may have {scope.most_hooks()} hooks for all of them together"
                    )
                    raise _TooManyProcesses(Reason.LIMIT, message)
                try:
                    attached[name] = Attachment.open(hook.point, self._load(hook, build, switch))
                except ProcessLookupError:
                    raise
                except OSError as error:
                    raise sources()[group.source].explain(group.function, error) from None
                undo.callback(attached[name].close)
            undo.pop_all()
        self._add(attached)

    def detach(self, context: Context, hooks: Collection[HookName] | None = None) -> None:
        """Detach these hooks, or all. Entry hooks go first, so that no call is left without its return hook."""
        self._detach(context, [name for name in reversed(self._attachments) if hooks is None or name in hooks])

    def detach_process(self, context: Context, pid: int) -> None:
        """Detach the hooks of one process, at a cost that does not grow with the number of others."""
        self._detach(context, self.of_process(pid)[::-1])

    def _detach(self, context: Context, leaving: list[HookName]) -> None:
        context.store.discard(self._probe, self.handles(leaving))
        for name in leaving:
            self._remove(name).close()
        if any(name.pid for name in leaving):
            living = {None, *self._of_processes}
            self._shared_programs = {key: each for key, each in self._shared_programs.items() if key[-1] in living}
            self.tell_processes()

    def tell_processes(self) -> None:
        """Tell the parts which processes have hooks of their own."""
        for part in self.generation.parts.values():
            part.follow_processes(self._of_processes.keys())

    def close(self) -> None:
        """Close this process's descriptors. Hooks that systemd holds stay attached."""
        self.end_handover()
        while self._attachments:
            self._attachments.popitem()[1].close()
