"""Lines written = events delivered - events unwritten, whatever happens to the daemon or to its output."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.daemon import wait_for
from tests.support.workloads import paused, run

PROBE = 'seen: {uprobe: "TARGET:call", ring_pages: 512, events: {n: arg0}}'
LAST = 999_999


def numbers(content):
    """Of each line, which must be a whole event."""
    assert content.endswith(b"\n")
    return [json.loads(line)["n"] for line in content.splitlines()]


def written(daemon):
    """The fewest and the most lines that the daemon says there are."""
    metrics = daemon.scrape()
    fewest = metrics.value("probe_events_delivered_total") - metrics.value("probe_events_unwritten_total")
    return fewest, fewest + metrics.value("probe_events_uncertain_total")


def has_last(content):
    return content.endswith(b'"n":%d}\n' % LAST)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_while_a_pipe_is_blocked(keeper, configure, target, tmp_path, how):
    os.mkfifo(tmp_path / "pipe")
    config = configure(PROBE).replace("stdout", str(tmp_path / "pipe"))
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        daemon = keeper.start(config)
        run(target, "count", 10_000)
        assert daemon.scrape().books("seen")["events_delivered"] == 10_000
        daemon.stop(how)
        with keeper.start(config) as daemon:
            run(target, "one", LAST)
            content = bytearray()
            wait_for(lambda: content.extend(pipe.read() or b"") or has_last(content))
            fewest, most = written(daemon)
    assert fewest <= len(numbers(content)) <= most < 10_000
    assert fewest == most or how == signal.SIGKILL


def test_crashes_under_load(keeper, configure, target, tmp_path):
    log = tmp_path / "log"
    config = configure(PROBE).replace("stdout", str(log))
    daemon = keeper.start(config)
    with paused(target, "numbered", 0):
        for _ in range(3):
            size = log.stat().st_size
            wait_for(lambda size=size: log.stat().st_size > size)
            daemon.stop(signal.SIGKILL)
            daemon = keeper.start(config)
    with daemon:
        daemon.scrape()
        run(target, "one", LAST)
        wait_for(lambda: has_last(log.read_bytes()))
        fewest, most = written(daemon)
    logged = numbers(log.read_bytes())
    assert fewest <= len(logged) == len(set(logged)) <= most


def test_a_disk_that_fills_up_and_has_room_again(start, target, tmp_path):
    (tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=64k none {tmp_path}/disk && exec "$@"'
    daemon = start(PROBE, prefix=["unshare", "--mount", "sh", "-c", mount, "sh"])
    assert daemon.reload(daemon.config.read_text().replace("stdout", "disk/log")).returncode == 0
    run(target, "count", 5000)
    daemon.wait_for_log("No space left on device")
    inside = ["nsenter", "--mount", "--target", str(daemon.process.pid)]
    subprocess.run([*inside, "mount", "-o", "remount,size=4m", tmp_path / "disk"], check=True)
    run(target, "one", LAST)
    content = wait_for(
        lambda: has_last(found := subprocess.check_output([*inside, "cat", tmp_path / "disk/log"])) and found
    )
    assert written(daemon) == (len(numbers(content)),) * 2
    assert len(numbers(content)) < 5001


@pytest.mark.parametrize(("torn", "kept"), [(b'{"timestamp":17', []), (b"somebody else's", [b"somebody else's"])])
def test_a_torn_line_is_never_joined_to_the_next(engine, configure, target, tmp_path, torn, kept):
    log = tmp_path / "log"
    log.write_bytes(b"whole\n" + torn)
    engine.apply(configure(PROBE).replace("stdout", str(log)))
    run(target, "one", LAST)
    engine.close()
    *earlier, last = log.read_bytes().splitlines()
    assert (earlier, json.loads(last)["n"]) == ([b"whole", *kept], LAST)
