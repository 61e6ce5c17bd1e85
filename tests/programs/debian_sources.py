"""Debian's source packages. They come through a private list of sources, so the host's apt is left as it is."""

import os
import subprocess

from tests.support.daemon import ROOT

FOLDER = ROOT / "build" / "programs" / "apt"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# The recipes in builds.py are written for this release's versions.
SUITE = "bookworm"


def _mirror():
    """DEBIAN_MIRROR, or else the mirror that apt uses."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = os.environ.get("DEBIAN_MIRROR", "").split() or subprocess.check_output(query, text=True).split()
    if not mirrors:
        raise SystemExit("apt uses no mirror of Debian; set DEBIAN_MIRROR to one")
    return mirrors[0]


def _apt_get(*arguments, folder):
    settings = {
        "Dir::Etc::SourceList": FOLDER / "sources.list",
        "Dir::Etc::SourceParts": FOLDER / "none",
        "Dir::State::Lists": FOLDER / "lists",
        "Dir::Cache": FOLDER / "cache",
        "APT::Sandbox::User": "root",
    }
    options = [f"--option={name}={value}" for name, value in settings.items()]
    subprocess.run(["apt-get", "-qq", *options, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def unpack(package, folder):
    """Unpacks a source package below an empty folder, with Debian's patches. Returns the top of its tree."""
    if not any(FOLDER.glob("lists/*Sources*")):
        for name in ("none", "lists/partial", "cache"):
            (FOLDER / name).mkdir(parents=True, exist_ok=True)
        (FOLDER / "sources.list").write_text(f"deb-src [signed-by={KEYRING}] {_mirror()} {SUITE} main\n")
        _apt_get("update", folder=FOLDER)
    _apt_get("source", "--only-source", package, folder=folder)
    [tree] = (path for path in folder.iterdir() if path.is_dir())
    return tree
