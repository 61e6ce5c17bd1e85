"""`perfbpfd profile` with a command, on a probe of the daemon's."""

import shutil

from tests.support.daemon import cli
from tests.support.profiles import among, held, parse_folded
from tests.support.workloads import build


def test_a_window_has_only_its_own_hits(start, tmp_path):
    paths = shutil.copy(build("paths"), tmp_path)
    with held(paths, "direct", 4, "pause", 0, "direct", 7) as process:
        daemon = start(f"hits: {{uprobe: {paths}:leaf, profile: user, only: {{pid: {process.pid}}}}}")
        process.until_pause()
        go_on = f"echo > /proc/{process.pid}/fd/0; while ! grep -q zombie /proc/{process.pid}/status; do :; done"
        done = cli("profile", "hits", "--control", daemon.control, "--all", "--", "sh", "-c", go_on)
    assert among(parse_folded(done.stdout), "direct", "leaf") == {"direct;leaf": 7}, done.stderr
