"""Finding the right file and the right functions for a uprobe."""

import os
import random
import subprocess

import pytest

from perfbpfd.host import binaries
from perfbpfd.host.elf import Binary
from perfbpfd.host.facts import Facts
from perfbpfd.sources import sources
from tests.support import workloads


def test_a_file_replaced_after_planning_is_not_opened(tmp_path):
    for name in ("program", "upgrade"):
        (tmp_path / name).write_text(name)
    [copy] = binaries.distinct(str(tmp_path / "program"), ())
    with copy.pinned() as path:
        os.replace(tmp_path / "upgrade", tmp_path / "program")
        with open(path) as file:
            assert file.read() == "program"
    with pytest.raises(OSError, match="replaced"), copy.pinned():
        pass


def test_links_under_another_root_stay_there(tmp_path):
    (tmp_path / "usr/bin").mkdir(parents=True)
    (tmp_path / "bin").symlink_to("usr/bin")
    (tmp_path / "usr/bin/java").symlink_to("/etc/../../alternative")
    (tmp_path / "alternative").symlink_to("/opt/java")
    (tmp_path / "loop").symlink_to("/loop")
    assert binaries.inside(str(tmp_path), "/bin/java") == f"{tmp_path}/opt/java"
    assert binaries.distinct(binaries.inside(str(tmp_path), "/loop"), ()) == []


def test_a_glob_takes_no_piece_of_a_function_and_no_clone_beside_it(tmp_path):
    names = ("work", "work.part.0", "work.cold", "work.isra.0", "worker.constprop.0", "works.part.1.isra.0")
    source = "".join(f'void f{n}(void) asm("{name}"); void f{n}(void) {{}}\n' for n, name in enumerate(names))
    subprocess.run(["gcc", "-shared", "-xc", "-o", tmp_path / "lib.so", "-"], input=source.encode(), check=True)
    found = sources()["uprobe"].find(f"{tmp_path}/lib.so:work*", Facts(), at_return=False)
    assert {site.function for site in found.sites} == {"work", "worker.constprop.0"}


def test_a_damaged_file_is_read_or_refused(tmp_path):
    whole, damaged, rng, refused = workloads.build("target").read_bytes(), tmp_path / "damaged", random.Random(5), 0
    for _ in range(300):
        content = bytearray(whole)
        # The headers and the tables are at the two ends.
        for _ in range(30):
            content[rng.randrange(-8000, 1000)] = rng.randrange(256)
        damaged.write_bytes(content)
        try:
            Binary(str(damaged)).functions("*")
        except ValueError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize("size", [0, 10, 64, 5000])
def test_a_file_that_is_cut_short_is_refused(tmp_path, size):
    (tmp_path / "short").write_bytes(workloads.build("target").read_bytes()[:size])
    with pytest.raises(ValueError, match="not a 64-bit ELF file"):
        Binary(str(tmp_path / "short"))
