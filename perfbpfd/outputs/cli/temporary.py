"""Running probes for the moment, with no daemon, for `top`, `tail` and `profile`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from perfbpfd.base.errors import ProbeState
from perfbpfd.base.text import printable
from perfbpfd.base.worker import Worker
from perfbpfd.outputs.cli.terminal import progress
from perfbpfd.outputs.export.event_bus import Listener
from perfbpfd.probes.config.spec import Config, ProbeSpec
from perfbpfd.probes.language.syntax import terms
from perfbpfd.running.engine.engine import Engine

_PROGRESS_EVERY = 0.05


def _run_with_progress(engine: Engine, job: Callable[[], None]) -> None:
    """Run a slow job of the Engine's while showing what it is busy with."""
    done = Worker("temporary").submit(job)
    with progress(engine.progress) as update:
        while not concurrent.futures.wait([done], _PROGRESS_EVERY).done:
            update(engine.progress)
        done.result()


def _names_kernel_code(spec: ProbeSpec) -> bool:
    """Whether a probe prints names of kernel code. That may be a BPF program, which only the inventory can name."""
    in_columns = any("ksym(" in str(expr) or "stack" in terms(expr) for expr in spec.expressions())
    return in_columns or (spec.profile is not None and spec.profile.has_kernel)


@contextlib.contextmanager
def temporary_probes(
    config: Config, cache_dir: str | None, listener: Listener | None = None, warns: bool = False
) -> Iterator[Engine]:
    """Run a configuration's probes, whose events go to the listener. The command exits if they all fail."""
    logging.getLogger("perfbpfd").addHandler(logging.NullHandler())
    needs_inventory = any(map(_names_kernel_code, config.probes))
    engine = Engine(cache_dir)
    try:
        if listener:
            engine.bus.listen(listener)
        _run_with_progress(engine, lambda: engine.apply(replace(config, inventory=needs_inventory, event_log="")))
        probes = engine.snapshot().probes
        if probes and all(probe.state is ProbeState.FAILED for probe in probes):
            print("\n".join(probe.cause for probe in probes), file=sys.stderr)
            raise SystemExit(1)
        if warns:
            for note in (note for probe in probes for note in (probe.cause, *probe.warnings) if note):
                print(printable(f"warning: {note}", keep="\n"), file=sys.stderr)
        yield engine
    finally:
        _run_with_progress(engine, engine.close)
