"""Earlier releases, unpacked from the repository's own history, to test upgrades against."""

import compileall
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import ROOT

# Both call themselves 0.1.0. The early one wrote version 1 of the restart state, and the other version 2.
EARLY, LATEST = "early-0.1.0", "0.1.0"
COMMITS = {EARLY: "0701fe5", LATEST: "c796282"}


def release(name=EARLY):
    """The source tree of a release. It is unpacked once and kept in build/."""
    commit = COMMITS[name]
    tree = ROOT / "build" / "releases" / commit
    if not tree.exists():
        tree.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"no {commit} here; in a shallow clone, run: git fetch --unshallow"
        with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
            partial = Path(scratch, commit)
            partial.mkdir()
            subprocess.run(["tar", "--extract", "--directory", partial], input=archive.stdout, check=True)
            compileall.compile_dir(partial / "perfbpfd", ddir=str(tree / "perfbpfd"), quiet=1)
            partial.rename(tree)
    return tree


if __name__ == "__main__":
    for name in COMMITS:
        release(name)
