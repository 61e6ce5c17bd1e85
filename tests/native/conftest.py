"""These tests run as root on the machine's own kernel, so they probe nothing but their own program."""

import contextlib
import gc
import os
import shutil
import textwrap
from pathlib import Path

import pytest

from perfbpfd import Engine
from perfbpfd.host.facts import Facts
from perfbpfd.outputs.export.exposition import Exposition
from perfbpfd.outputs.export.negotiation import ScrapeFormat
from tests.support import workloads
from tests.support.clock import JumpingClock
from tests.support.confinement import in_own_cgroup
from tests.support.daemon import Daemon, wait_for
from tests.support.keeper import Keeper
from tests.support.metrics import Metrics

LONGEST_FILES = ("test_failures.py", "test_install.py")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker begins one when the others have nothing left to do."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def frozen_heap():
    """An Engine collects garbage after each `apply`, and need not walk all of pytest's objects each time."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cgroup():
    with in_own_cgroup() as folder:
        yield folder


@pytest.fixture
def target(tmp_path):
    """A copy for each test, so that no other test's calls are counted."""
    return shutil.copy(workloads.build("target"), tmp_path / "target")


@pytest.fixture
def configure(target):
    """From the text under `probes`, with TARGET for the program, to a whole file."""

    def whole(probes, top=""):
        body = textwrap.indent(textwrap.dedent(probes).replace("TARGET", str(target)), "  ")
        return f"inventory: false\nevent_log: stdout\n{top}\nprobes:\n{body}"

    return whole


@pytest.fixture
def start(tmp_path, configure):
    with contextlib.ExitStack() as stack:

        def begin(probes, *arguments, top="", **options):
            return stack.enter_context(Daemon(tmp_path, configure(probes, top), *arguments, **options))

        yield begin


@pytest.fixture
def keeper(tmp_path):
    with contextlib.closing(Keeper(tmp_path)) as made:
        yield made


@pytest.fixture
def clock():
    return JumpingClock()


@pytest.fixture
def new_engine(clock):
    """Makes an Engine with the shared compile cache and the test's clock."""
    return lambda **options: Engine(os.environ["CACHE_DIRECTORY"], clock=clock, **options)


@pytest.fixture
def engine(new_engine):
    with new_engine() as made:
        yield made


@pytest.fixture
def own_slice(tmp_path):
    """The name of the test's topmost cgroup. A test that runs beside it may have a folder of the same name."""
    return f"{tmp_path.name}_{os.getpid()}.slice"


@pytest.fixture
def in_cgroup(target, own_slice):
    """Runs the program in a cgroup that is gone again before anybody scrapes."""
    top = Path(Facts().cgroup_root, own_slice)

    def run_in(path, *steps):
        folder = top / path
        folder.mkdir(parents=True)
        try:
            workloads.run(target, "join", folder / "cgroup.procs", *steps)
        finally:
            for each in (folder, *folder.parents[: len(Path(path).parts)]):
                each.rmdir()
        return f"/{top.name}/{path}"

    return run_in


@pytest.fixture
def scrape(engine):
    return lambda: Metrics(Exposition().render(engine.snapshot(), ScrapeFormat.TEXT).decode())


@pytest.fixture
def as_time_passes(clock, scrape):
    """Lets seconds pass in steps, until the condition holds of a scrape. Returns that scrape."""

    def wait(condition, step):
        def look():
            clock.jump(step)
            metrics = scrape()
            return condition(metrics) and metrics

        return wait_for(look)

    return wait
