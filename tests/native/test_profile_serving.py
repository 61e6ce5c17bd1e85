"""A daemon's profile as its clients get it: its notes in `status`, and its text in gzip or not."""

import gzip
import json
import shutil
from pathlib import Path

from tests.support.daemon import get
from tests.support.profiles import held, parse_folded
from tests.support.workloads import build

NAME_IN_PERF_MAP = b"</script><img src=x onerror=document.title=1>;jit"


def test_a_note_reaches_the_profile_in_either_encoding_and_status(start, tmp_path):
    paths, note = Path(shutil.copy(build("paths"), tmp_path)), "jit: ".ljust(len(NAME_IN_PERF_MAP) - 2, "x")
    paths.write_bytes(paths.read_bytes().replace(NAME_IN_PERF_MAP, f"[{note}]".encode()))
    with held(paths, "generated", 3) as process:
        try:
            daemon = start(f"hits: {{uprobe: {paths}:leaf, profile: user, only: {{pid: {process.pid}}}}}")
            process.run()
            plain = get(daemon.port, "/profile/hits?format=folded").body
        finally:
            Path(f"/tmp/perf-{process.pid}.map").unlink(missing_ok=True)
    assert [weight for frames, weight in parse_folded(plain.decode()).items() if f"[{note}]" in frames] == [3]
    assert gzip.decompress(get(daemon.port, "/profile/hits?format=folded", {"Accept-Encoding": "gzip"}).body) == plain
    assert json.loads(daemon.cli("status", "--json").stdout)["probes"][0]["profile_notes"] == [note]
