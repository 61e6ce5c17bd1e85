"""Running one platform. Each kind gives a Column, and leaves all that it printed in build/logs."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

from perfbpfd.kernel.syscalls import MACHINE
from tests.matrix.load import programs as load_programs
from tests.matrix.platforms import BCC_SUITES, Guest, Native, Runtimes, TooOld
from tests.matrix.survey import GROUPS
from tests.support.counts import Verdict
from tests.support.daemon import ROOT
from tests.support.workloads import build_all

MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_INSTALLING = threading.Lock()


@dataclass(frozen=True)
class Column:
    """What a platform turned out to be, a verdict and a few words for each of its rows, and whether all is well.

    `load_rows` is its share of the table of the group `load`.
    """

    description: str
    cells: dict[str, tuple[Verdict, str]]
    passed: bool
    load_rows: list[dict] = field(default_factory=list)


def _with_bcc(platform, *command):
    return ["scripts/with-bcc", BCC_SUITES[platform.bcc], *map(str, command)]


def _bcc_version(platform):
    ask = '"$PERFBPFD_BCC_PYTHON" -I -c "import bcc; print(bcc.__version__)"'
    return "bcc " + subprocess.check_output(_with_bcc(platform, "sh", "-c", ask), text=True).strip()


def _run_logged(platform, command):
    """The command's exit status, and all that it printed."""
    log = ROOT / "build" / "logs" / f"matrix-{platform.name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        status = subprocess.run(command, stdout=output, stderr=subprocess.STDOUT).returncode
    return status, log.read_text(errors="replace")


def _in_guest(platform, architecture, out, *command):
    options = [*platform.options.split(), "--arch", architecture, "--host-compiler", "--out", out]
    return _with_bcc(platform, "scripts/guest", *options, "--", *command)


def _python_for(architecture):
    """A guest of another architecture has the distribution's libraries, and cannot run those of .venv."""
    return sys.executable if MACHINES[architecture] == MACHINE else "python3"


def _groups_for(platform, asked):
    """The loads are this machine's own programs, and some are for x86-64 alone."""
    can_load = MACHINES[platform.architecture] == MACHINE == "x86_64" and (asked or platform.runs_load)
    return [group for group in asked or GROUPS if group != "load" or can_load]


def run_guest(platform, options):
    groups = _groups_for(platform, options.groups)
    build_all(MACHINES[platform.architecture])
    if "load" in groups:
        with _INSTALLING:
            load_programs.prepare()
    with tempfile.TemporaryDirectory() as out:
        survey = (_python_for(platform.architecture), "-m", "tests.matrix.survey", *groups)
        survey += ("--loads", *options.loads, "--probes", *options.probes)
        status, printed = _run_logged(platform, _in_guest(platform, platform.architecture, out, *survey))
        if status:
            return Column("did not finish", {"ran to its end": (Verdict.WRONG, printed[-2000:])}, passed=False)
        found = json.loads(Path(out, "survey.json").read_text())
        load_rows = json.loads(Path(out, "load.json").read_text()) if "load" in groups else []
    cells = {row: (Verdict(verdict), words) for row, (verdict, words) in found["cells"].items()}
    for row, (verdict, words) in cells.items():
        if verdict is Verdict.REFUSED and row not in platform.refusals:
            cells[row] = Verdict.WRONG, f"refused, as it should not be here: {words}"
    passed = all(verdict is not Verdict.WRONG for verdict, _ in cells.values())
    return Column(f"{found['host']}, {_bcc_version(platform)}", cells, passed, load_rows)


def _environment_with(libraries, folder):
    """Make a virtual environment, and return the versions of the libraries in it."""
    listed = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    oldest = dict(re.findall(r'"(\S+)>=(\S+)"', listed[1]))
    pins = [f"{name}=={version}" for name, version in oldest.items()] if libraries == "oldest" else []
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    # Two installations at once would both write the checkout's metadata.
    with _INSTALLING:
        subprocess.run([folder / "bin/pip", "install", "-qq", "--editable", ".[test]", *pins], check=True)
    installed = subprocess.check_output([folder / "bin/pip", "freeze"], text=True).splitlines()
    return [line.replace("==", " ") for line in installed if line.partition("==")[0].replace("_", "-") in oldest]


def run_native(platform, _options):
    folder = ROOT / "build" / "matrix" / platform.name
    versions = _environment_with(platform.libraries, folder)
    tier = ("scripts/with-bcc", BCC_SUITES[platform.bcc], "scripts/kernel-tests", "native", "-q")
    status, printed = _run_logged(platform, ["scripts/as-root", "env", f"PERFBPFD_VENV={folder}", *tier])
    cell = (Verdict.WRONG, printed[-2000:]) if status else (Verdict.EXACT, "")
    description = ", ".join((printed.splitlines()[-1].strip("= "), _bcc_version(platform), *versions))
    return Column(description, {"native tier": cell}, passed=not status)


def _from_conda_forge(package, program):
    folder = ROOT / "build" / "matrix" / "runtimes" / package.replace("=", "-")
    if not (folder / program).exists():
        # A JDK needs its dependencies only for windows and sound.
        options = ["--no-deps"] if "jdk" in package else []
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *options, package], check=True
        )
    return str(folder / program)


def run_runtimes(platform, _options):
    row = "frames of Python and Java"
    if not shutil.which("micromamba"):
        return Column("did not run", {row: (Verdict.WRONG, "it needs micromamba")}, passed=False)
    pythons = ":".join(_from_conda_forge(package, "bin/python3") for package in platform.pythons)
    javas = ":".join(_from_conda_forge(package, "lib/jvm/bin/java") for package in platform.javas)
    tests = ("scripts/kernel-tests", "native", "-q", "tests/native/test_runtimes.py")
    environment = (f"PERFBPFD_PYTHONS={pythons}", f"PERFBPFD_JAVAS={javas}")
    status, printed = _run_logged(platform, ["scripts/as-root", "env", *environment, *tests])
    cell = (Verdict.WRONG, printed[-2000:]) if status else (Verdict.EXACT, "")
    return Column(printed.splitlines()[-1].strip("= "), {row: cell}, passed=not status)


def run_too_old(platform, _options):
    script = """
        for command in doctor run; do
            "$0" -m perfbpfd $command >"$OUT/$command" 2>&1
            echo "status $?" >>"$OUT/$command"
        done
        uname -r
    """
    with tempfile.TemporaryDirectory() as out:
        command = _in_guest(platform, "amd64", out, "sh", "-c", script, _python_for("amd64"))
        status, printed = _run_logged(platform, command)
        said = {
            name: printed if status else " ".join(Path(out, name).read_text().split()) for name in ("doctor", "run")
        }
    cells = {}
    for name, text in said.items():
        is_clear = text.endswith("status 1") and all(words in text for words in platform.words)
        cells[f"too old: {name}"] = (Verdict.REFUSED, platform.words[0]) if is_clear else (Verdict.WRONG, text)
    passed = all(verdict is Verdict.REFUSED for verdict, _ in cells.values())
    return Column(f"Linux {printed.split()[-1]}, {_bcc_version(platform)}", cells, passed)


RUNNERS = {Guest: run_guest, Native: run_native, Runtimes: run_runtimes, TooOld: run_too_old}
