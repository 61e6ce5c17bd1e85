"""A scrape, parsed."""

import functools
import re

_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def _unescaped(text):
    if "\\" not in text:
        return text
    return re.sub(r"\\(.)", lambda found: "\n" if found[1] == "n" else found[1], text)


@functools.lru_cache(1 << 15)
def _pairs(labels):
    """The names and values of a sample's labels. Most come again in each scrape, and parsing is slow in a guest."""
    return tuple((key, _unescaped(content)) for key, content in _LABEL.findall(labels))


class Metrics:
    """Names are given without `perfbpfd_`. The official parser is too slow for the guest; other tests use it."""

    def __init__(self, text):
        self.text = text
        self.samples = {}
        for name, labels, value in _SAMPLE.findall(text):
            pairs = _pairs(labels)
            series = self.samples.setdefault(name.removeprefix("perfbpfd_"), {})
            assert pairs not in series, f"{name}{pairs} is repeated"
            series[pairs] = int(value) if value.lstrip("-").isdigit() else float(value)

    def select(self, name, /, **labels):
        wanted = {(key, str(value)) for key, value in labels.items()}
        return [(dict(pairs), value) for pairs, value in self.samples.get(name, {}).items() if wanted <= set(pairs)]

    def value(self, name, /, **labels):
        """The sum of the series with these labels; None if there is none."""
        found = self.select(name, **labels)
        return sum(value for _, value in found) if found else None

    def by(self, name, /, *keys, **labels):
        """Sums by one label's value, or by a tuple of several."""
        sums = {}
        for pairs, value in self.select(name, **labels):
            key = pairs[keys[0]] if len(keys) == 1 else tuple(pairs[each] for each in keys)
            sums[key] = sums.get(key, 0) + value
        return sums

    def state(self, probe):
        return next(iter(self.by("probe_state", "state", "reason", probe=probe)), None)

    def books(self, probe):
        """Without the books that are 0."""
        names = ("hits", "recorded", "filtered", "events_delivered", "events_lost")
        books = {name: self.value(f"probe_{name}_total", probe=probe) for name in names}
        books["pending"] = self.value("probe_pending_calls", probe=probe)
        books |= self.by("probe_lost_total", "reason", probe=probe)
        return {name: value for name, value in books.items() if value}

    def counters(self):
        """Every sample of the daemon's that may never fall."""
        return {
            (name, pairs): value
            for name, series in self.samples.items()
            if name.endswith(("_total", "_bucket", "_sum", "_count")) and not name.startswith("process_")
            for pairs, value in series.items()
        }


def falls(before, after):
    """The counters that are lower in the later scrape, or missing from it (None), with both values."""
    later = after.counters()
    pairs = {key: (value, later.get(key)) for key, value in before.counters().items()}
    return {key: (old, new) for key, (old, new) in pairs.items() if new is None or new < old}
