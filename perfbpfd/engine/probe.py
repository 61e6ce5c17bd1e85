"""One live probe: its maps, programs, sites and state."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Mapping

from perfbpfd.base.errors import PRIVILEGE_REMEDY, ProbeError, Reason, Stopped
from perfbpfd.base.text import digest
from perfbpfd.compiler.arena import LOSSES
from perfbpfd.compiler.plan import Hook, SiteHooks
from perfbpfd.config.spec import HookSpec, ProbeSpec
from perfbpfd.engine.arena_recorder import ArenaRecorder
from perfbpfd.engine.attachment import Attachment
from perfbpfd.engine.host import Host
from perfbpfd.engine.program_recorder import ProgramRecorder
from perfbpfd.engine.recorder import Reading, Recorder
from perfbpfd.engine.throttle import Throttle
from perfbpfd.export.snapshot import ProbeStatus
from perfbpfd.host.binaries import Copy
from perfbpfd.kernel import bpf, cpus
from perfbpfd.kernel.syscalls import Handle, describe
from perfbpfd.loaders.build import Build
from perfbpfd.sources import sources
from perfbpfd.state import journal
from perfbpfd.state.handover import MAX_STORED_HOOKS
from perfbpfd.state.v1.names import content_name

_NOT_STORED = f"it will miss the hits during a restart: systemd keeps at most {MAX_STORED_HOOKS} hooks for the daemon"

log = logging.getLogger(__name__)


class Refused(ProbeError):
    """A target would not attach. `any` may have another."""

    def __init__(self, error: ProbeError, target: str) -> None:
        super().__init__(error.reason, error.message, *error.hints, place=error.place)
        self.target = target


def _hook_name(hook: Hook, build: Build) -> str:
    return digest(hook.point.identity, hook.site_id, build.code[hook.body].code)


class Probe:
    """The worker changes it, and swaps what the loop reads by way of the loop. `status` is for the loop."""

    def __init__(self, spec: ProbeSpec, host: Host) -> None:
        self.spec = spec
        self.state, self.reason, self.cause = "waiting", "starting", ""
        self.warnings: tuple[str, ...] = ()
        self.recorder: Recorder | None = None
        self.attached: dict[str, Attachment] = {}
        self.refused: set[str] = set()
        # The files, by path, and the modules that it was last planned for.
        self.files: dict[str, list[Copy]] = {}
        self.modules: object = None
        self.throttle = Throttle()
        self.swept_at = 0.0
        self._host = host
        self._prefix = ""
        self._counts_misses = False

    def bring_up(self, build: Build) -> None:
        """Make the probe fit the build, changing only what differs. Raises ProbeError."""
        recording = build.plan.recording
        layouts = recording and (recording.arena.layout, recording.event and recording.event.layout)
        prefix = f"{self.spec.name}.{content_name(self.spec, build.plan.maps, repr(layouts))}"
        inherited = self._host.handover.claim(prefix)
        hooks = {_hook_name(hook, build): hook for group in build.plan.groups for hook in group.hooks}
        try:
            if prefix != self._prefix:
                self.close()
                self._prefix = prefix
                if self._open_recorder(build, inherited):
                    adopted = (Attachment.adopt(name, hook.point, inherited) for name, hook in hooks.items())
                    self.attached = {each.name: each for each in adopted if each}
        finally:
            # Old code must be off the maps before new code comes on, or both would count.
            self._release(inherited)
        recorder = self.recorder
        assert recorder
        self._detach([name for name, each in self.attached.items() if name not in hooks or not each.is_alive()])

        def update() -> None:
            # What the old code counted is read under the old plan's names.
            recorder.drain()
            recorder.read()
            if not self.attached:
                recorder.detached()
            recorder.update(build)

        self._host.loop.call(update)

        skipped = []
        for group in build.plan.groups:
            try:
                self._attach(group, build, recorder)
            except ProbeError as error:
                if not group.optional or error.reason in ("permission", "resources"):
                    raise Refused(error, group.target) from None
                self._detach([_hook_name(hook, build) for hook in group.hooks])
                skipped.append(error)
        if len(skipped) == len(build.plan.groups):
            raise Refused(skipped[0], build.plan.groups[0].target)
        self._counts_misses = all(hook.point.counts_misses for hook in hooks.values())
        self._warn([*build.plan.warnings, *(f"skipped: {error.message}" for error in skipped[:8])])
        self.store_hooks(last_try=False)
        self._host.loop.call(lambda: self._set_state("attached", "", ""))

    def _open_recorder(self, build: Build, inherited: dict[str, Handle]) -> bool:
        """Returns whether it goes on from the last daemon's maps. What it does not use stays in `inherited`."""
        host, specs, count = self._host, build.plan.maps, len(cpus.possible())
        maps = {n: bpf.Map(spec, inherited[f"map-{n}"], count) for n, spec in specs.items() if f"map-{n}" in inherited}
        whole = "journal" in inherited and len(maps) == len(specs) and all(each.fits() for each in maps.values())
        adopted = journal.Journal.adopt(inherited["journal"]) if whole else None
        try:
            if adopted:
                for role in ("journal", *(f"map-{n}" for n in maps)):
                    del inherited[role]
            else:
                if inherited:
                    log.warning('probe "%s": what was stored is damaged, so it starts afresh', self.spec.name)
                self._release(inherited)
                with contextlib.ExitStack() as undo:
                    for n, spec in specs.items():
                        maps[n] = bpf.Map.create(spec, count)
                        undo.enter_context(maps[n].handle)
                    adopted = journal.Journal.create(), {}
                    undo.pop_all()
                whole = False
            kind = ArenaRecorder if build.plan.recording else ProgramRecorder
            recorder = kind(build, maps, adopted[0], host.names, host.bus)
            with contextlib.ExitStack() as undo:
                undo.callback(recorder.close)
                undo.callback(self._unstore, recorder)
                recorder.open(build, adopted[1], inherited)
                undo.pop_all()
        except OSError as error:
            self._prefix = ""
            reason, remedy = (
                (Reason.PERMISSION, PRIVILEGE_REMEDY) if isinstance(error, PermissionError) else (Reason.RESOURCES, "")
            )
            raise ProbeError(reason, f"cannot set up its maps and rings: {describe(error)}", remedy) from None
        except ProbeError:
            self._prefix = ""
            raise
        recorder.journal.is_kept = host.handover.keep(self._prefix, _roles(recorder))
        host.prepare(recorder.topics())

        def start() -> None:
            recorder.start(host.loop)
            host.recorders.add(recorder)
            self.recorder = recorder

        host.loop.call(start)
        return whole

    def _attach(self, group: SiteHooks, build: Build, recorder: Recorder) -> None:
        for hook in group.hooks:
            name = _hook_name(hook, build)
            if self._host.stopping.is_set():
                raise Stopped
            if name not in self.attached:
                try:
                    program = build.code[hook.body].load(hook.point, self.spec.name, recorder.descriptors, hook.site_id)
                    self.attached = {**self.attached, name: Attachment.open(name, hook.point, program)}
                except OSError as error:
                    raise sources()[group.source].explain(group.function, error) from None

    def store_hooks(self, last_try: bool = True) -> None:
        """Hand the hooks to systemd. Those of a probe that is on its way out may still fill the store."""
        handover = self._host.handover
        if not (handover.is_active and self.recorder):
            return
        handles = {role: handle for each in self.attached.values() for role, handle in each.roles.items()}
        kept = self.recorder.journal.is_kept and handover.keep(self._prefix, handles)
        if not kept and last_try:
            handover.drop(self._prefix, handles)
        self._warn([text for text in self.warnings if text != _NOT_STORED] + [_NOT_STORED] * (not kept and last_try))

    def store_rings(self) -> None:
        recorder = self.recorder
        if recorder and recorder.readers and recorder.journal.is_kept:
            # With no descriptors to spare, the next daemon opens its own rings.
            with contextlib.suppress(OSError), contextlib.ExitStack() as borrower:
                rings = self._host.loop.call(lambda: recorder.lend_rings(borrower))
                self._host.handover.keep_rings(self._prefix, rings)

    def _unstore(self, recorder: Recorder) -> None:
        self._host.handover.keep_rings(self._prefix, {})
        self._host.handover.drop(self._prefix, _roles(recorder))

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                log.warning('probe "%s": %s', self.spec.name, warning)
        self.warnings = tuple(warnings)

    def _release(self, handles: dict[str, Handle]) -> None:
        self._host.handover.drop(self._prefix, handles)
        while handles:
            handles.pop(next(iter(handles))).close()

    def _detach(self, names: Iterable[str]) -> None:
        """Starts go before their ends."""
        doomed = set(names)
        leaving = [each for each in reversed(self.attached.values()) if each.name in doomed]

        def withdraw() -> None:
            self._count_misses()
            self.attached = {name: each for name, each in self.attached.items() if name not in doomed}
            self._count_misses()  # lowers the mark to what the remaining programs show

        if leaving:
            self._host.loop.call(withdraw)
            self._release({role: handle for each in leaving for role, handle in each.roles.items()})
            if self.recorder and not self.attached:
                self._host.loop.call(self.recorder.detached)

    def take_down(self, state: str, reason: str, cause: str) -> None:
        """The totals stay."""
        self._host.loop.call(lambda: self._set_state(state, reason, cause))
        self.detach()

    def detach(self) -> None:
        self._detach(self.attached)

    def close(self) -> None:
        self.detach()
        if recorder := self.recorder:
            self._unstore(recorder)

            def stop() -> None:
                self._host.recorders.discard(recorder)
                self.recorder = None
                with contextlib.closing(recorder):
                    recorder.drain()

            self._host.loop.call(stop)
        self._prefix = ""

    def _set_state(self, state: str, reason: str, cause: str) -> None:
        self.state, self.reason, self.cause = state, reason, cause

    def _count_misses(self) -> None:
        """The mark is what the attached programs showed last. It is stored, as they count on through a restart."""
        if self.recorder and self._counts_misses:
            record = self.recorder.journal
            growth = sum(each.misses() for each in self.attached.values()) - record["missed_mark"]
            record.add("missed_mark", growth)
            record.add("missed", max(growth, 0))

    def status(self) -> ProbeStatus:
        spec, recorder, reading = self.spec, self.recorder, Reading()
        if recorder:
            try:
                reading = recorder.reading()
                reading.books["map_bytes"] = recorder.memory
                if self._counts_misses:
                    self._count_misses()
                    reading.books["missed"] = recorder.journal["missed"]
            except Exception:
                log.exception('probe "%s" cannot be read; please report it', spec.name)
                return ProbeStatus(
                    spec.name, spec.help, spec.hook_text, "failed", "internal", "it cannot be read; see the log"
                )
        elif isinstance(spec.body, HookSpec) and not self._host.handover.has_inherited(spec.name):
            books = (
                "hits",
                "recorded",
                "filtered",
                "pending",
                "series",
                *("events_delivered", "events_lost") * bool(spec.events),
            )
            reading = Reading(dict.fromkeys(books, 0), dict.fromkeys(LOSSES, 0))
        chosen = recorder.plan.chosen if recorder and self.state == "attached" else ()
        return ProbeStatus(
            spec.name,
            spec.help,
            spec.hook_text,
            self.state,
            self.reason,
            self.cause,
            self.warnings,
            chosen,
            **vars(reading),
        )


def _roles(recorder: Recorder) -> Mapping[str, Handle]:
    """The journal goes last: where it is, the maps are too."""
    return {
        **{f"map-{n}": each.handle for n, each in recorder.maps.items()},
        "journal": recorder.journal.handle,
    }
