"""What pip installs does the main job, in a plain environment and far from the checkout."""

from __future__ import annotations

import contextlib
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.support.daemon import PATIENCE, ROOT, get, wait_for
from tests.support.metrics import Metrics

CALLS = 1000
PROGRAM = f"""
__attribute__((noinline)) void work(void) {{ __asm__ volatile(""); }}
int main(void) {{ for (int n = 0; n < {CALLS}; n++) work(); }}
"""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source: Path) -> str:
    # By way of the source archive, which must be complete too.
    run(sys.executable, "-m", "build", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return str(built)


def git_url(source: Path) -> str:
    settings = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message", "test"]):
        run("git", *settings, *command, cwd=source)
    return f"git+{source.as_uri()}"


def data_files(package: Path) -> set[Path]:
    paths = (path for path in package.rglob("[!.]*[!~]") if path.is_file())
    return {path.relative_to(package) for path in paths if "__pycache__" not in path.parts}


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_installed_copy_counts_calls(requirement: Callable[[Path], str], tmp_path: Path) -> None:
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"))
    expected = data_files(source / "perfbpfd")
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "install", "--no-compile", requirement(source), cwd=tmp_path)
    shutil.rmtree(source)
    (installed,) = environment.glob("lib/*/site-packages/perfbpfd")
    assert data_files(installed) == expected

    program, config = tmp_path / "program", tmp_path / "calls.yaml"
    program.with_suffix(".c").write_text(PROGRAM)
    run("gcc", "-o", program, program.with_suffix(".c"))
    config.write_text(f'inventory: false\nprobes: {{calls: {{uprobe: "{program}:work"}}}}\n')
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]

    def is_ready() -> bool:
        assert daemon.poll() is None, "the daemon has exited"
        with contextlib.suppress(ConnectionError):
            return get(port, "/-/ready").status == 200
        return False

    def counted() -> int:
        return Metrics(get(port).body.decode()).value("calls_total")

    options = ["--config", config, "--listen", f"127.0.0.1:{port}", "--control", "control.sock"]
    daemon = subprocess.Popen([environment / "bin/perfbpfd", "run", *options], cwd=tmp_path)
    try:
        wait_for(is_ready, "/-/ready")
        assert counted() == 0
        run(program)
        wait_for(lambda: counted() >= CALLS, f"{CALLS} calls")
        assert counted() == CALLS
        daemon.terminate()
        assert daemon.wait(PATIENCE) == 0
    finally:
        daemon.kill()
        daemon.wait()
