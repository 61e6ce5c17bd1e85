"""By how much the daemon's metrics have grown between two scrapes."""

from tests.matrix.load.rows import compare


def difference(before, after):
    """By how much each number of a dictionary has grown. Those that have not are left out."""
    return {key: value - before.get(key, 0) for key, value in after.items() if value != before.get(key, 0)}


class Growth:
    """`value` and `by` are those of Metrics, but give 0 or nothing for a series that is absent."""

    def __init__(self, before, after):
        self._before, self._after = before, after

    def value(self, name, /, **labels):
        return (self._after.value(name, **labels) or 0) - (self._before.value(name, **labels) or 0)

    def by(self, name, /, *keys, **labels):
        return difference(self._before.by(name, *keys, **labels), self._after.by(name, *keys, **labels))

    def books(self, *probes):
        """How many more hits are lost or pending, and how many more were skipped: None if the kernel counts none.

        A probe's companions are included. Their names begin with its own.
        """
        probes = [name for name in self._after.by("probe_state", "probe") if name.startswith(probes)]
        lost = sum(self.value("probe_lost_total", probe=probe) for probe in probes)
        pending = sum(max(self.value("probe_pending_calls", probe=probe), 0) for probe in probes)
        counted = [probe for probe in probes if self._after.value("probe_missed_total", probe=probe) is not None]
        missed = sum(self.value("probe_missed_total", probe=probe) for probe in counted) if counted else None
        return lost + pending, missed

    row = compare
