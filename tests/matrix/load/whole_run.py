"""Rows for the counters that the kernel keeps only for the whole host. They span all loads.

These counters never stand still, so each reference is a pair of bounds. The longer the run, the closer those lie.
"""

from tests.matrix.load import counters

PROBES = ("forks", "softirq_duration", "hardirq_duration", "major_faults")


def host_counters():
    """By probe and label."""
    found = {("forks", None): counters.forks(), ("major_faults", None): counters.vmstat("pgmajfault")}
    found |= {("softirq_duration", kind): runs for kind, runs in counters.softirqs().items()}
    return found | {("hardirq_duration", handler): runs for handler, runs in counters.device_interrupts().items()}


def rows(first, last):
    """The rows for the time between two readings of `host_counters`."""
    ours, grown = last.since(first)

    def of(probe):
        return {label: count for (owner, label), count in grown.items() if owner == probe}

    yield ours.row("forks", "forks", ours.value("forks_total"), grown["forks", None], "/proc/stat processes")
    faults = ours.value("major_faults_total")
    yield ours.row("major_faults", "faults", faults, grown["major_faults", None], "/proc/vmstat pgmajfault")
    runs = ours.by("softirq_duration_seconds_count", "kind")
    yield ours.row("softirq_duration", "runs by kind", runs, of("softirq_duration"), "/proc/softirqs")
    runs = ours.by("hardirq_duration_seconds_count", "handler")
    yield ours.row("hardirq_duration", "runs by handler", runs, of("hardirq_duration"), "/proc/interrupts")
