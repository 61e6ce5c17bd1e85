"""usym() as a label, while generated code is replaced and while the unwinder does not answer."""

import itertools
import os
import shutil
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import wait_for
from tests.support.workloads import build

FUNCTIONS = 4096


class Generator:
    """A running generator.c, whose functions are one byte long and at first called `old`."""

    def __init__(self, child, perf_map):
        self._child, self._perf_map = child, perf_map
        self._start = int(child.stdout.readline())
        for number in range(FUNCTIONS):
            self.name(number, "old")

    def name(self, number, name, size=1):
        print(f"{self._start + number:x} {size:x} {name}", file=self._perf_map, flush=True)

    def touch_map(self):
        os.utime(self._perf_map.name)

    def rename_in_place(self, number, name):
        """The name must have three letters, so that the map keeps its size."""
        line = f"{self._start + number:x} 1 ".encode()
        with Path(self._perf_map.name).open("r+b") as file:
            file.seek(file.read().index(line) + len(line))
            file.write(name.encode())

    def call(self, count):
        print(count, file=self._child.stdin, flush=True)
        self._child.stdout.readline()


@pytest.fixture
def generator(engine, configure, tmp_path):
    program = shutil.copy(build("generator"), tmp_path)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        path = Path(f"/tmp/perf-{child.pid}.map")
        try:
            with path.open("w") as perf_map:
                made = Generator(child, perf_map)
                probe = f'uprobe: "{program}:hit", only: {{pid: {child.pid}}}, labels: {{function: usym(arg0)}}'
                engine.apply(configure(f"calls: {{{probe}}}"))
                yield made
        finally:
            path.unlink()


def test_each_scrape_has_all_hits_however_often_functions_are_replaced(generator, scrape):
    is_done = threading.Event()

    def replace_functions():
        for number in itertools.cycle(range(FUNCTIONS // 2)):
            generator.name(number, "new")
            if is_done.wait(0.002):
                return

    replacing = threading.Thread(target=replace_functions)
    replacing.start()
    try:
        for rounds in range(1, 4):
            generator.call(FUNCTIONS)
            metrics = scrape()
            assert metrics.books("calls") == {"hits": rounds * FUNCTIONS, "recorded": rounds * FUNCTIONS}
    finally:
        is_done.set()
        replacing.join()
    by_function = metrics.by("calls_total", "function")
    assert by_function.keys() == {"old", "[unknown]"} and by_function["old"] >= 3 * FUNCTIONS // 2


def test_a_name_that_was_just_given_does_not_outlast_its_function(generator, scrape):
    generator.call(3)
    assert scrape().by("calls_total", "function") == {"old": 3}
    generator.name(0, "new")
    generator.call(3)
    assert scrape().by("calls_total", "function") == {"old": 5, "[unknown]": 1}


def test_a_map_with_a_new_time_keeps_its_names(generator, scrape):
    """Linux sets the time before it appends, so a look may find only that changed."""
    generator.call(3)
    assert scrape().by("calls_total", "function") == {"old": 3}
    generator.touch_map()
    generator.call(4)
    assert scrape().by("calls_total", "function") == {"old": 7}


def test_a_map_that_changes_only_in_the_middle_is_in_doubt(generator, scrape):
    generator.call(FUNCTIONS)
    assert scrape().by("calls_total", "function") == {"old": FUNCTIONS}
    generator.rename_in_place(FUNCTIONS // 2, "new")
    generator.call(FUNCTIONS)
    assert scrape().by("calls_total", "function") == {"old": FUNCTIONS, "[unknown]": FUNCTIONS}


def test_only_the_addresses_of_replaced_functions_are_in_doubt(generator, scrape):
    generator.name(FUNCTIONS, "wide", size=10)
    generator.name(FUNCTIONS + 2, "narrow", size=2)
    generator.name(FUNCTIONS + 2, "narrow", size=2)
    generator.name(FUNCTIONS + 10, "next", size=3)
    generator.name(7, "new")
    generator.call(FUNCTIONS + 13)
    assert scrape().by("calls_total", "function") == {"old": FUNCTIONS - 1, "[unknown]": 11, "next": 3}


def test_hits_wait_while_there_is_no_unwinder(generator, scrape):
    for rounds in (1, 2):
        [unwinder] = [each for each in psutil.Process().children() if "stacks.child" in " ".join(each.cmdline())]
        unwinder.kill()
        generator.call(10 * rounds)
        expected = sum(range(10, 10 * rounds + 1, 10))
        wait_for(lambda expected=expected: scrape().value("calls_total") == expected)
        assert scrape().by("calls_total", "function") == {"old": expected}
