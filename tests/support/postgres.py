"""The distribution's PostgreSQL. Making a cluster is slow in a guest, so that is done beforehand, and it is copied."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import PATIENCE, ROOT, sh, wait_for

PROGRAMS = "/usr/lib/postgresql/*/bin"
AS_OWNER = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]


def program(name):
    return max(Path("/").glob(f"{PROGRAMS[1:]}/{name}"))


def empty_cluster():
    """An archive of one, which is made at the first call."""
    archive = ROOT / "build" / f"postgres-{program('initdb').parts[4]}.tar"
    if not archive.exists():
        with tempfile.TemporaryDirectory() as folder:
            is_root = os.geteuid() == 0
            if is_root:
                shutil.chown(folder, "nobody")
            options = ["--no-sync", "--no-locale", "--auth=trust", "--username=tester", "--wal-segsize=1", folder]
            subprocess.run([*AS_OWNER * is_root, program("initdb"), *options], check=True, capture_output=True, cwd="/")
            # Only template1 is needed.
            sh(f"tar -cf {archive}.new -C {folder} --exclude=./base/[2-9]* . && mv {archive}.new {archive}")
    return archive


@contextlib.contextmanager
def postgres(*prefix, host="", preload=""):
    """A server on a socket of its own, and on TCP at `host`. Yields the options with which a client reaches it."""
    with tempfile.TemporaryDirectory() as folder:
        sh(f"tar -xf {empty_cluster()} -C {folder} && chown -R nobody {folder}")
        log = Path(folder, "log")
        settings = ["-h", host, "-k", folder, "-c", "fsync=off", "-c", "autovacuum=off", "-c", "jit=off"]
        settings += ["-c", f"shared_preload_libraries={preload}"]
        with log.open("w") as output:
            command = [*prefix, *AS_OWNER, program("postgres"), "-D", folder, *settings]
            server = subprocess.Popen(command, stderr=output, cwd="/")
        try:
            wait_for(lambda: "ready to accept" in log.read_text(), log.read_text)
            yield f"-h {host or folder} -U tester template1"
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait(PATIENCE)


if __name__ == "__main__":
    empty_cluster()
