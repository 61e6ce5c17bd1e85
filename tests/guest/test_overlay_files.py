"""Finding the file behind a mapping on an overlay, where `stat` and the mapping may give different inodes."""

import os
import subprocess
import time

import pytest

from perfbpfd.host import maps
from perfbpfd.reading.stacks.messages import WantsMappedFile
from tests.support.daemon import sh
from tests.support.unwinding import look_up


@pytest.mark.parametrize(("xino", "change"), [("off", "chmod 700 all/cat"), ("on", "true")], ids=["copy_up", "xino"])
def test_a_program_is_found_and_the_one_that_replaces_it_is_not(tmp_path, xino, change):
    program = tmp_path / "all" / "cat"
    sh(f"cd {tmp_path} && mkdir low top all && mount -t tmpfs none low && mount -t tmpfs none top")
    try:
        sh(f"cd {tmp_path} && mkdir top/up top/work && cp /bin/cat low")
        options = f"lowerdir=low,upperdir=top/up,workdir=top/work,xino={xino}"
        sh(f"cd {tmp_path} && mount -t overlay none -o {options} all && {change}")
        with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
            child.stdin.write(b"\n")
            child.stdout.readline()
            # A later time keeps the time of the second file from telling it apart.
            mappings = maps.parse(b"\n".join(maps.code_lines(child.pid)), time.monotonic_ns() + 10**12)
        [wanted] = [WantsMappedFile(each, (child.pid,)) for each in mappings if each.path == str(program)]
        found = look_up(wanted).file
        assert found
        os.close(found.fd)
        sh(f"cp /bin/cat {program}.new && mv {program}.new {program}")
        assert look_up(wanted).file is None
    finally:
        sh(f"cd {tmp_path} && umount --quiet --lazy all low top")
