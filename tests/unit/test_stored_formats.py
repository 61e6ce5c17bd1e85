"""The restart journal. The literal files here are format version 1, which must keep opening."""

import os
import struct
import zlib

import pytest

from perfbpfd.kernel.syscalls import Handle
from perfbpfd.state.journal import Journal
from perfbpfd.state.v1.names import content_name, hash_of
from tests.support.recorded import plan_of


def stored_journal(version=1, body=b'{"a":1}', checksum=None):
    header = struct.pack("=8sQQ40x2Q", b"perfbpfd", version, 4096, 5, 6).ljust(4096, b"\0")
    handle = Handle(os.memfd_create("test"))
    os.write(
        handle.fd, header + struct.pack("=QQ", len(body), zlib.crc32(body) if checksum is None else checksum) + body
    )
    return handle


def test_a_journal_opens_and_each_save_replaces_the_last():
    journal, state = Journal.adopt(stored_journal())
    assert (state, journal["delivered"], journal["orphaned"]) == ({"a": 1}, 5, 6)
    journal.is_kept = True
    for size in (5000, 10, 3, 9000, 9000, 1) * 5:
        journal.save({"a": "x" * size})
        again, state = Journal.adopt(Handle(os.dup(journal.handle.fd)))
        again.close()
        assert state == {"a": "x" * size}
    assert os.fstat(journal.handle.fd).st_size < 4096 + 3 * 9100
    journal.close()


@pytest.mark.parametrize("damage", [{"version": 2}, {"checksum": 1}, {"body": b"{"}])
def test_a_damaged_journal_is_not_adopted(damage):
    with stored_journal(**damage) as handle:
        assert Journal.adopt(handle) is None


def test_an_upgrade_finds_the_maps_that_this_version_stored():
    """The fingerprint names a probe's stored maps. If it must change, migrate them: else every total resets."""
    made = plan_of(kprobe="vfs_write", filter="uid == 0", labels=["comm"], events=["pid"], latency=None)
    layouts = repr((made.recording.arena.layout, made.recording.event.layout))
    assert content_name(made.spec, made.maps, layouts) == hash_of("1", "'64adfae6d4023616deeb8777'")
