"""What a load works with: the daemon's figures, and units, networks and disks that are removed when it ends."""

import contextlib
import re
from dataclasses import dataclass

from tests.matrix.load.disks import Disks
from tests.matrix.load.growth import Growth
from tests.matrix.load.networks import Network
from tests.matrix.load.rows import between
from tests.matrix.load.units import Unit
from tests.support.daemon import get
from tests.support.metrics import Metrics

# Most of a scrape is buckets, which no row needs, and parsing is slow in a guest.
_BUCKET = re.compile(r"^\w+_bucket\{.*\n", re.MULTILINE)


@dataclass(frozen=True)
class Reading:
    """A scrape, and counters of the kernel's from just before and just after it."""

    low: dict
    metrics: Metrics
    high: dict

    def growth_since(self, start):
        return Growth(start.metrics, self.metrics)

    def since(self, start):
        """The daemon's growth, and the least and the most by which each counter can have grown meanwhile."""
        least = {name: max(count - start.high.get(name, 0), 0) for name, count in self.low.items()}
        most = {name: count - start.low.get(name, 0) for name, count in self.high.items()}
        return self.growth_since(start), {name: between(least.get(name, 0), most[name]) for name in most}


class Scraper:
    """Remembers the last scrape, since each takes a guest seconds."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.last = None

    def read(self, counters=dict, tries=1):
        """A Reading. It tries that often for one during which the counters stand still."""
        for _ in range(tries):
            low, response, high = counters(), get(self.daemon.port), counters()
            if low == high:
                break
        assert response.status == 200, self.daemon.log
        self.last = Metrics(_BUCKET.sub("", response.body.decode()))
        return Reading(low, self.last, high)


class Rig(contextlib.ExitStack):
    """Each load has its own."""

    def __init__(self, scraper, folder, database):
        super().__init__()
        self.read, self.daemon = scraper.read, scraper.daemon
        self.folder, self.database = folder, database
        self._scraper = scraper
        folder.mkdir()
        self.disks = self.enter_context(Disks(folder))

    def growth(self):
        """Scrape, and return the growth since the scrape before."""
        before = self._scraper.last
        return Growth(before, self.read().metrics)

    def unit(self, name, **options):
        unit = Unit(re.sub(r"\W+", "-", f"{self.folder.name}-{name}"), self.folder, **options)
        self.callback(unit.remove)
        return unit

    def network(self):
        network = Network()
        self.callback(network.remove)
        return network
