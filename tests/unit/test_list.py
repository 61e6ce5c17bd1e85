"""`perfbpfd list` on binaries."""

import subprocess

import pytest

from perfbpfd.host.facts import Facts
from perfbpfd.outputs.cli.search import search


@pytest.mark.parametrize("typed", ["first", "second"])
def test_a_function_has_its_types_if_any_of_its_files_has_them(tmp_path, typed):
    source = b"int twice(int number) { return 2 * number; } int main(void) { return twice(0); }"
    for name in ("first", "second"):
        command = ["gcc", "-g" if name == typed else "-g0", "-x", "c", "-o", tmp_path / name, "-"]
        subprocess.run(command, input=source, check=True)
    facts = Facts()
    [[entry]] = search(f"uprobe:{tmp_path}/*:twice", None, facts)
    facts.close_binaries()
    assert entry.description == "int twice(int number)"
