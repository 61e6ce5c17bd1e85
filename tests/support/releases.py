"""Earlier releases, unpacked from the repository's own history, to test upgrades against."""

import compileall
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import ROOT

# The commit that released version 1 of the cache and of the restart state.
FIRST_RELEASE = "0701fe5"


def release(commit=FIRST_RELEASE):
    """The source tree of a commit. It is unpacked once and kept in build/."""
    tree = ROOT / "build" / "releases" / commit
    if not tree.exists():
        tree.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"the history lacks {commit}; in a shallow clone, run: git fetch --unshallow"
        with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
            partial = Path(scratch, commit)
            partial.mkdir()
            subprocess.run(["tar", "--extract", "--directory", partial], input=archive.stdout, check=True)
            compileall.compile_dir(partial / "perfbpfd", ddir=str(tree / "perfbpfd"), quiet=1)
            partial.rename(tree)
    return tree


if __name__ == "__main__":
    release()
