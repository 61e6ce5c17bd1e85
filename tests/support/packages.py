"""The .deb files of the upgrade tests. They are built beforehand and kept, since building is slow in a guest."""

import hashlib
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.support.daemon import ROOT
from tests.support.releases import COMMITS, release

LEFT_TO_THE_PACKAGE = "cli/__pycache__/schema.*.pyc"


def _fingerprint(tree):
    """Changes whenever a file is edited that decides how the package behaves."""
    files = []
    for top in ("perfbpfd", "packaging", "systemd"):
        for folder, subfolders, names in os.walk(tree / top):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            files += [(folder, name, os.stat(f"{folder}/{name}").st_mtime_ns) for name in names]
    return hashlib.sha256(repr(sorted(files)).encode()).hexdigest()[:12]


def _package(tree, name, fingerprint):
    """The package that a source tree's own build-deb makes. Only the latest of each name is kept."""
    folder = ROOT / "build" / "packages" / name
    package = folder / f"{fingerprint}.deb"
    if not package.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = [tree / "packaging/build-deb", "--output", scratch]
            built = subprocess.check_output(command, text=True).strip()
            _archive_bytecode(built, Path(scratch, "files"), package.with_suffix(".tar"))
            os.rename(built, package)
    return package


def _archive_bytecode(package, root, archive):
    subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    subprocess.run(["/usr/bin/python3", "-m", "compileall", "-q", "-s", root, "-p", "/", root], check=True)
    with tarfile.open(archive, "w") as tar:
        for path in root.rglob("*.pyc"):
            if not path.match(LEFT_TO_THE_PACKAGE):
                tar.add(path, path.relative_to(root))


def place_bytecode(package):
    """Spare the package's py3compile all its modules but one. They would take it half a minute in a guest."""
    subprocess.run(
        ["tar", "--extract", "--no-same-owner", "--file", package.with_suffix(".tar"), "-C", "/"], check=True
    )


def released_package(name):
    return _package(release(name), name, COMMITS[name])


def checkout_package():
    return _package(ROOT, "checkout", _fingerprint(ROOT))


if __name__ == "__main__":
    for name in COMMITS:
        released_package(name)
    checkout_package()
