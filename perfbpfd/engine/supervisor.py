"""Making the live probes fit the configuration and the host. All changes are made on the worker."""

from __future__ import annotations

import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence

from perfbpfd.base.errors import HostError, ProbeError, Stopped
from perfbpfd.compiler.plan import Plan, plan_all
from perfbpfd.config.spec import ProbeSpec
from perfbpfd.engine import budget, live_inventory
from perfbpfd.engine.host import Host
from perfbpfd.engine.probe import Probe, Refused
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.host.files import FileWatch
from perfbpfd.host.kallsyms import is_glob
from perfbpfd.kernel.syscalls import release_memory
from perfbpfd.loaders.build import Build, Builder
from perfbpfd.sources import sources
from perfbpfd.sources.uprobe import FileSource
from perfbpfd.state.v1.names import content_name

log = logging.getLogger(__name__)


def paths_of(spec: ProbeSpec) -> set[str]:
    found = ((sources()[targets.source], name) for targets in spec.targets for name in targets.names)
    return {source.path(name) for source, name in found if isinstance(source, FileSource)}


def follows_modules(probe: Probe) -> bool:
    """Whether loading or removing a module could change its sites."""
    if all(isinstance(sources()[each.source], FileSource) for each in probe.spec.targets):
        return False
    flexible = any(each.first or any(map(is_glob, each.names)) for each in probe.spec.targets)
    in_module = any(each.point.module for each in probe.attached.values())
    return flexible or in_module or probe.state in ("waiting", "failed")


def is_sampling(probe: Probe) -> bool:
    return any(targets.source == "perf_event" for targets in probe.spec.targets)


def _sites(plan: Plan) -> str:
    return f"{len(plan.groups)} site{'s' * (len(plan.groups) != 1)}"


class Supervisor:
    def __init__(self, host: Host, builder: Builder, progress: Callable[[str], None]) -> None:
        self._host, self._builder, self._progress = host, builder, progress
        # The loop reads this, so it is only ever replaced whole.
        self.probes: dict[str, Probe] = {}
        self._watch = FileWatch()

    def _build(self, wanted: Sequence[tuple[ProbeSpec, set[str]]], facts: Facts) -> list[Build | ProbeError]:
        names = {spec.name for spec, _ in wanted}
        others = sum(
            len(each.recorder.plan.groups) for name, each in self.probes.items() if each.recorder and name not in names
        )
        self._progress("resolving")
        facts.loaded_modules  # noqa: B018 (read before the symbols, so that a module in between counts as new)
        plans = plan_all(wanted, facts, others)
        self._progress("compiling")
        built = iter(self._builder.build([each for each in plans if isinstance(each, Plan)]))
        return [next(built) if isinstance(each, Plan) else each for each in plans]

    def _bring_up(self, probe: Probe, result: Build | ProbeError, facts: Facts) -> ProbeError | None:
        probe.modules = facts.loaded_modules
        probe.files = {path: facts.copies(path) for path in paths_of(probe.spec)}
        while isinstance(result, Build):
            self._progress(f"attaching {probe.spec.name}: {_sites(result.plan)}")
            try:
                if not probe.recorder:
                    locked = (
                        budget.locked_memory(each.recorder.plan, facts)
                        for each in self.probes.values()
                        if each.recorder
                    )
                    budget.check(result.plan, facts, sum(locked))
                was = probe.state
                probe.bring_up(result)
                if was != "attached":
                    log.info('probe "%s": attached at %s', probe.spec.name, _sites(result.plan))
                return None
            except Refused as error:
                if error.target not in result.plan.chosen:
                    result = error
                    break
                log.info('probe "%s": trying the next target: %s', probe.spec.name, error.message)
                probe.refused.add(error.target)
                [result] = self._build([(probe.spec, probe.refused)], facts)
            except ProbeError as error:
                result = error
        assert isinstance(result, ProbeError)
        result.at(probe.spec.place, probe.spec.name)
        probe.refused.clear()
        if (probe.state, probe.cause) != (result.state, result.cause):
            log.log(logging.ERROR if result.state == "failed" else logging.WARNING, "%s", result)
        probe.take_down(result.state, result.reason, result.cause)
        return result

    def apply(self, specs: Sequence[ProbeSpec], starting: bool) -> None:
        """Raises ProbeError if a required or running probe is at fault, or HostError; nothing has changed then."""
        facts = Facts()
        old = self.probes
        same = {
            spec.name
            for spec in specs
            if spec.name in old and content_name(old[spec.name].spec, {}) == content_name(spec, {})
        }
        probes = {spec.name: old[spec.name] if spec.name in same else Probe(spec, self._host) for spec in specs}
        results = dict(
            zip(probes, self._build([(spec, probes[spec.name].refused) for spec in specs], facts), strict=True)
        )
        errors = [result for result in results.values() if isinstance(result, ProbeError)]
        if starting and errors and len(errors) == len(specs) and all(error.reason == "no_pmu" for error in errors):
            raise HostError(errors[0].message)

        fresh = [spec.name for spec in specs if spec.required and spec.name not in same]
        required = {spec.name for spec in specs if spec.required}
        # A slip of the pen must not cost a running probe its totals.
        running = {name for name, probe in old.items() if probe.state == "attached"}
        slips = (error for error in errors if error.probe in running and error.reason in ("mismatch", "compile"))
        failure = next((error for error in errors if error.probe in required), next(slips, None))
        for name in fresh:
            failure = failure or self._bring_up(probes[name], results[name], facts)
        if failure:
            # A restarted daemon leaves what it has adopted as it is: the next may do better.
            for name in () if starting else fresh:
                probes[name].close()
            raise failure

        self._publish({name: probe for name, probe in old.items() if name in probes})
        for spec in specs:
            probe = probes[spec.name]
            held_back = probe.state == "suspended" and spec.max_rate == probe.spec.max_rate
            probe.spec = spec
            if spec.name in old and spec.name not in same:
                old[spec.name].detach()  # or both would send events under one name
            if spec.name not in fresh and not held_back:
                self._bring_up(probe, results[spec.name], facts)
            self._publish({**self.probes, spec.name: probe})
        self._publish(probes)
        for name, probe in old.items():
            if name not in same:
                probe.close()
        self._builder.keep_only(probes)
        self._host.handover.discard_unclaimed(
            [live_inventory.OWNER, *(name for name in probes if not probes[name].recorder)]
        )
        for probe in probes.values():
            probe.store_hooks()
        self.store_rings()
        if self.watched_paths() and "CAP_SYS_PTRACE" not in privileges.capabilities():
            log.warning("without CAP_SYS_PTRACE, uprobes do not reach other mount namespaces or replaced binaries")

    def store_rings(self) -> None:
        for probe in self.probes.values():
            probe.store_rings()

    def _publish(self, probes: dict[str, Probe]) -> None:
        self._host.loop.call(lambda: setattr(self, "probes", probes))

    def refresh(self, concerns: Callable[[Probe], bool], resuming: bool = False) -> None:
        """Plan some probes again, as the host has changed."""
        probes = [
            probe for probe in self.probes.values() if concerns(probe) and resuming == (probe.state == "suspended")
        ]
        if not probes:
            return
        try:
            facts = Facts()
            for probe, result in zip(
                probes, self._build([(each.spec, each.refused) for each in probes], facts), strict=True
            ):
                self._bring_up(probe, result, facts)
                probe.store_hooks()
                probe.store_rings()
            del facts
        except HostError as error:
            log.error("%s", error)
        except Stopped:
            return
        tidy()

    def watched_paths(self) -> set[str]:
        return {path for probe in self.probes.values() for path in probe.files}

    def stirrings(self) -> Iterator[None]:
        """For a thread of its own: yields whenever `follow_files` may find something."""
        return self._watch.stirrings(self.watched_paths)

    def follow_modules(self) -> None:
        loaded = Facts().loaded_modules
        self.refresh(lambda probe: follows_modules(probe) and probe.modules != loaded)

    def follow_files(self) -> None:
        changed = self._watch.changed({name: probe.files for name, probe in self.probes.items()})
        self.refresh(lambda probe: probe.spec.name in changed)

    def suspend(self, probe: Probe, rate: float) -> None:
        if probe.state == "attached" and self.probes.get(probe.spec.name) is probe:
            probe.throttle.suspend(time.monotonic())
            cause = (
                f"{rate:,.0f} hits a second is over max_rate ({probe.spec.max_rate:,}); "
                f"trying again in {probe.throttle.pause:.0f} s"
            )
            log.warning('probe "%s": suspended: %s', probe.spec.name, cause)
            probe.take_down("suspended", "max_rate", cause)

    def resume(self) -> None:
        self.refresh(lambda probe: probe.throttle.resume_at <= time.monotonic(), resuming=True)

    def close(self) -> None:
        for probe in self.probes.values():
            if probe.recorder:
                self._progress(f"detaching {probe.spec.name}: {_sites(probe.recorder.plan)}")
            probe.close()


def tidy() -> None:
    """Planning reads megabytes of BTF and symbols. Give them back."""
    gc.collect()
    release_memory()
