"""The name under which the first release stored a probe's maps."""

from perfbpfd.running.state.v1.layouts import recognise
from perfbpfd.running.state.v1.names import hash_of
from tests.support.recorded import facts, plan_of


def test_an_upgrade_finds_the_maps_that_this_version_stored():
    """The fingerprint names a probe's stored maps. If it must change, migrate them: else every total resets."""
    made = plan_of(kprobe="vfs_write", filter="uid == 0", labels=["comm"], events=["pid"], latency=None)
    content = hash_of("1", "'64adfae6d4023616deeb8777'")
    assert recognise(made.spec, facts(), [content]).content == content
