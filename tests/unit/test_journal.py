"""The journal's formats. The literal files here are versions 1 and 2, which must keep opening."""

import os
import resource
import struct
import zlib

import pytest

from perfbpfd.base.memfd import create_memfd
from perfbpfd.host.skip_counters import SkipCounterFinder
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.readers.misses import MissCounter, miss_readers
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.journal import Contents, Damaged, Journal, Tally
from perfbpfd.running.state.v1.journal import OldJournal
from tests.support.recorded import plan_of

OLD_STATE = b'{"ledger":{"series":[["a"]],"columns":[[7]]},"slots":[[[[0]],[-1]],[[[3,7]],[-1,0]]]}'
CHANGES = b'[["add","t",["a"],[1,2]],["add","t",["a"],[1,2]],["set","u",5,"x"],["set","v",1,2],["drop","v",null,null]]'


def stored(header, body, checksum=None):
    handle = Handle(create_memfd("test"))
    record = struct.pack("=QQ", len(body), zlib.crc32(body) if checksum is None else checksum) + body
    os.write(handle.fd, header.ljust(4096, b"\0") + record)
    return handle


def version_1(version=1, body=OLD_STATE, checksum=None):
    return stored(struct.pack("=8sQQ40x3Q", b"perfbpfd", version, 4096, 5, 6, 1), body, checksum)


def version_2(version=2, body=CHANGES, checksum=None, end=None):
    header = struct.pack("=8sQQQ32x2q", b"perfbpfd", version, 4096, end or 4096 + 16 + len(body), 5, 6)
    return stored(header, body, checksum)


def reopened(journal):
    again, tables = Journal.open(Handle(os.dup(journal.handle.fd)))
    again.close()
    return tables


def test_version_1_opens():
    plan = plan_of(kprobe="vfs_write", labels=["comm"])
    spec, maps = plan.spec, MapsDescription({}, 1, plan.arena)
    with version_1() as handle:
        contents = OldJournal(handle).of_probe(spec, "c", maps)
    assert [contents.tallies[tally] for tally in (Tally.DELIVERED, Tally.ORPHANED, Tally.WRITTEN)] == [5, 6, 4]
    assert contents.tables == {
        "probe": {"current": "c"},
        "maps": {"c": maps.dump()},
        "totals/0": {("a",): [7]},
        "c/cpus/0": {0: [None, [0]]},
        "c/slots/0": {0: [None, [3]], 1: [("a",), [7]]},
    }


def test_version_2_opens():
    journal, tables = Journal.open(version_2())
    assert (journal[Tally.DELIVERED], journal[Tally.ORPHANED]) == (5, 6)
    assert tables == {"t": {("a",): [2, 4]}, "u": {5: "x"}}
    journal.close()


@pytest.mark.parametrize("damage", [{"version": 3}, {"checksum": 1}, {"body": b"{"}])
@pytest.mark.parametrize(("write", "read"), [(version_1, OldJournal), (version_2, Journal.open)])
def test_a_damaged_journal_is_known_for_one(write, read, damage):
    with write(**damage) as handle, pytest.raises(Damaged):
        read(handle)


@pytest.mark.parametrize("end", [1, 4100, 2**40, 2**64 - 1])
def test_so_is_one_whose_log_is_not_where_it_says(end):
    with version_2(end=end) as handle, pytest.raises(Damaged):
        Journal.open(handle)


def test_compacting_keeps_the_tables_and_bounds_the_size():
    journal = Journal.create(Contents())
    changes = journal.new_changes()
    for round_ in range(1, 201):
        for key in range(100):
            changes.add("sums", key, [key, 1])
        changes.set("last", "round", round_)
        assert journal.write(changes)
        journal.compact()
        assert os.fstat(journal.handle.fd).st_size < 200_000
    assert reopened(journal) == {"sums": {key: [200 * key, 200] for key in range(100)}, "last": {"round": 200}}
    journal.close()


def test_changes_that_cannot_be_written_wait_for_the_next_try(caplog):
    journal = Journal.create(Contents())
    changes = journal.new_changes()
    changes.add("sums", "a", [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4100, limits[1]))
    try:
        was_written = journal.write(changes)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (was_written, reopened(journal), "cannot write a journal" in caplog.text) == (False, {}, True)
    changes.add("sums", "a", [2])
    assert (journal.write(changes), reopened(journal)) == (True, {"sums": {"a": [3]}})
    journal.close()


def test_the_count_of_skipped_hits_stays_when_the_kernel_cannot_be_asked():
    with Handle(os.open(os.devnull, os.O_RDONLY)) as no_program:
        readers = miss_readers(no_program, no_program, SkipCounterFinder(), books_lost_returns=False)
        assert MissCounter(Journal(None, {Tally.MISSED: 5}), readers).total() == 5
