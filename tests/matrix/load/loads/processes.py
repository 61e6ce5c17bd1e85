"""Loads that start processes, end them, and load modules."""

from tests.matrix.load import counters
from tests.matrix.load.registry import load
from tests.matrix.load.tools import stress_ng, traced
from tests.support.daemon import sh

FAULT_SIGNALS = ("SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGSEGV", "SIGSYS")


@load("forks")
def forks(rig):
    def counter():
        return {"forks": counters.forks()}

    unit, start = rig.unit("stress"), rig.read(counter, tries=3)
    unit.run(
        *stress_ng("--fork 1 --fork-ops 60 --vfork 1 --vfork-ops 60 --pthread 1 --pthread-ops 100 --pthread-max 10")
    )
    ours, kernels = rig.read(counter, tries=3).since(start)
    yield ours.row(
        "forks", "processes and threads", ours.value("forks_total"), kernels["forks"], "/proc/stat processes"
    )


@load("execs", "exec_events")
def execs(rig):
    """stress-ng does not run this stressor as root. Some of its calls are meant to fail."""
    unit = rig.unit("stress")
    rig.folder.chmod(0o777)
    as_nobody = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    stressor = stress_ng("--exec 1 --exec-ops 12 --exec-max 3 --exec-no-pthread --exec-fork-method fork")
    started = sum(call.result == 0 for call in traced(unit, *as_nobody, *stressor, only="execve,execveat"))
    ours = rig.growth()
    yield ours.row("execs", "programs", ours.value("execs_total", unit=unit.name), started, "strace")
    delivered = rig.read().metrics.value("probe_events_delivered_total", probe="exec_events")
    events = sum(event["unit"] == unit.name for event in rig.daemon.events("exec_events", delivered))
    yield ours.row("exec_events", "events", events, started, "strace")


@load("fault_signals")
def crashes(rig):
    """Most of stress-ng's signals are handled, and must not count."""
    unit = rig.unit("stress")
    handled = " ".join(f"--{name} 1 --{name}-ops 20" for name in ("sigsegv", "sigfpe", "sigtrap", "sigabrt"))
    names = " ".join(name.removeprefix("SIG") for name in (*FAULT_SIGNALS, "SIGTERM"))
    with counters.deaths_by_signal(rig.folder) as deaths:
        unit.run(*stress_ng(f"{handled} --bad-altstack 1 --bad-altstack-ops 10 --timeout 20"))
        unit.run("sh", "-c", f'for name in {names}; do sh -c "kill -$name \\$\\$"; done; true')
    ours, true = rig.growth(), {name: deaths[name] for name in FAULT_SIGNALS}
    yield ours.row(
        "fault_signals", "deaths by signal", ours.by("fault_signals_total", "signal", unit=unit.name), true, "acct(2)"
    )


@load("oom_kills")
def out_of_memory(rig):
    """When a whole group is killed, memory.events may count the first victim twice, so there the deaths are counted."""
    single, group = rig.unit("single"), rig.unit("group")
    greedy = stress_ng("--bigheap 2 --bigheap-growth 1M --oomable --timeout 60")
    for unit in (single, group):
        unit.set("memory.max", "48M")
    single.run(*greedy, check=False)
    group.set("memory.oom.group", 1)
    with counters.deaths_by_signal(rig.folder) as deaths:
        group.run(*greedy, check=False)
        group.kill()
    ours, killed = rig.growth(), single.statistic("memory.events", "oom_kill")
    yield ours.row("oom_kills", "kills", ours.value("oom_kills_total", unit=single.name), killed, "memory.events")
    yield ours.row(
        "oom_kills", "kills of a group", ours.value("oom_kills_total", unit=group.name), deaths["SIGKILL"], "acct(2)"
    )


@load("module_loads")
def modules(rig):
    """One module has a parameter that it refuses, and another fails as it starts, for want of its hardware."""
    before = counters.modules()
    sh("modprobe -a veth nls_utf8 sch_tbf; modprobe dummy numdummies=many; modprobe speedstep-centrino; true")
    added = counters.modules() - before
    rig.callback(sh, f"modprobe --remove {' '.join(added)}")
    ours = rig.growth()
    loaded = ours.by("module_loads_total", "module")
    yield ours.row("module_loads", "loads by module", loaded, dict.fromkeys(added, 1), "/proc/modules")
