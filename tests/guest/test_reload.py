"""Reloads of probes on the kernel: from one kind of hook to another, and while its symbols cannot be read."""

import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, sh, wait_for
from tests.support.workloads import paused

# Each of these sees every write of the workload, whose sizes count up from FIRST_SIZE.
HOOKS = ("kprobe: vfs_write", "tracepoint: syscalls:sys_enter_write", "kprobe: ksys_write", "kprobe: vfs_write")
FIRST_SIZE = 1000


def config(hook):
    return f"""
        inventory: false
        event_log: stdout
        probes:
          writes:
            {hook}
            filter: comm == numberer, args.count >= {FIRST_SIZE}
            events: {{size: args.count}}
    """


@pytest.mark.one_kernel(1)
def test_a_changed_hook_takes_over_with_no_gap_and_no_duplicate(tmp_path, work):
    # On separate CPUs, because the kernel skips probes on a CPU where the daemon is putting a ring into its map.
    with Daemon(tmp_path, config(HOOKS[0]), prefix=["taskset", "--cpu-list", "0"]) as daemon:

        def wait_for_more_events():
            delivered = daemon.scrape().value("probe_events_delivered_total", probe="writes")
            daemon.wait(lambda metrics: metrics.value("probe_events_delivered_total", probe="writes") > delivered)

        with paused(work, "cpu", 1, "name", "numberer", "numbered", 10_000) as load:
            for reloads, hook in enumerate(HOOKS[1:], start=1):
                wait_for_more_events()
                daemon.write(config(hook))
                daemon.process.send_signal(signal.SIGHUP)
                wait_for(lambda reloads=reloads: daemon.log.count("reloaded: ") == reloads, lambda: daemon.log)
            wait_for_more_events()
        written = range(FIRST_SIZE, FIRST_SIZE + int(load.output))
        wait_for(lambda: any(event["size"] == written[-1] for event in daemon.events("writes")), "the last write")
        logged = Counter(event["size"] for event in daemon.events("writes"))

    # A write that is between the old hook and the new one at a switch is seen by both, or by neither.
    wrong = {size: logged[size] for size in written if logged[size] != 1}
    assert len(wrong) <= len(HOOKS) - 1, wrong
    assert not any(size + 1 in wrong or times > 2 for size, times in wrong.items()), wrong
    assert logged.keys() <= set(written)


@pytest.mark.one_kernel(1)
def test_probes_run_on_while_the_kernels_symbols_cannot_be_read(tmp_path, work):
    with Daemon(tmp_path, config(HOOKS[0]), prefix=["unshare", "--mount"]) as daemon:
        # Reading that file from its start gives EIO.
        sh(f"nsenter --mount --target {daemon.process.pid} mount --bind /proc/1/mem /proc/kallsyms")
        # Another setting of the kernel makes the daemon plan the probe again.
        setting = Path("/proc/sys/kernel/perf_event_max_sample_rate")
        usual = int(setting.read_text())
        setting.write_text(str(usual - 1))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_for_log("reloaded: 1 of 1")
        setting.write_text(str(usual))
        assert "cannot read /proc/kallsyms" in daemon.log
        with paused(work, "name", "numberer", "numbered", 10_000) as load:
            daemon.wait(lambda metrics: metrics.value("writes_total"))
        assert daemon.scrape().value("writes_total") == int(load.output)
