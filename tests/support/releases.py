"""Earlier releases, unpacked from the repository's own history, to test upgrades against."""

import compileall
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import ROOT

# The commit that released version 1 of the cache and of the restart state.
FIRST_RELEASE = "0701fe5"


def release():
    """The source tree of the first release. It is unpacked once and kept in build/."""
    tree = ROOT / "build" / "releases" / FIRST_RELEASE
    if not tree.exists():
        tree.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"no {FIRST_RELEASE} here; in a shallow clone, run: git fetch --unshallow"
        with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
            partial = Path(scratch, FIRST_RELEASE)
            partial.mkdir()
            subprocess.run(["tar", "--extract", "--directory", partial], input=archive.stdout, check=True)
            compileall.compile_dir(partial / "perfbpfd", ddir=str(tree / "perfbpfd"), quiet=1)
            partial.rename(tree)
    return tree


if __name__ == "__main__":
    release()
