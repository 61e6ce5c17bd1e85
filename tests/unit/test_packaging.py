"""The .deb, the unit and pyproject.toml agree with each other and with the code."""

from __future__ import annotations

import gzip
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from perfbpfd.outputs.cli import COMMANDS
from tests.support.daemon import PATIENCE, ROOT, cli

VERSION = "9.8.7~rc1"


def run(*command: str | Path, **options) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def setting(unit: Path, name: str) -> list[str]:
    return " ".join(re.findall(rf"^{name}=(.*)", unit.read_text(), re.MULTILINE)).split()


@pytest.fixture(scope="module")
def package(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The unpacked .deb, built under a umask that would lock the daemon's user out."""
    folder = tmp_path_factory.mktemp("deb")
    built = run(ROOT / "packaging/build-deb", "--version", VERSION, "--output", folder, umask=0o077)
    assert built.returncode == 0, built.stderr
    run("dpkg-deb", "--raw-extract", folder / f"perfbpfd_{VERSION}_all.deb", folder / "tree", check=True)
    return folder / "tree"


@pytest.fixture
def unit(package: Path) -> Path:
    return package / "usr/lib/systemd/system/perfbpfd.service"


def python_dependencies() -> dict[str, str]:
    needed = (text for text in metadata.requires("perfbpfd") or () if "extra ==" not in text)
    return {name.lower(): least for name, _, least in (text.partition(">=") for text in needed)}


def test_the_unrelated_bcc_on_pypi_is_not_a_dependency() -> None:
    assert "bcc" not in python_dependencies()


def test_the_deb_depends_on_what_pip_would_install_and_on_bcc(package: Path) -> None:
    debian_names = {"pyyaml": "yaml"}
    expected = {f"python3-{debian_names.get(name, name)} (>= {least})" for name, least in python_dependencies().items()}
    (depends,) = re.findall(r"^Depends: (.*)", (package / "DEBIAN/control").read_text(), re.MULTILINE)
    assert {entry for entry in depends.split(", ") if "python3-" in entry} == expected | {"python3-bpfcc (>= 0.26)"}
    assert "libatomic1" in depends.split(", ")


def test_the_deb_holds_every_source_and_data_file_and_no_bytecode(package: Path) -> None:
    def files(folder: Path) -> set[Path]:
        return {path.relative_to(folder) for path in folder.rglob("[!.]*[!~]") if path.is_file()}

    sources = {path for path in files(ROOT / "perfbpfd") if "__pycache__" not in path.parts}
    assert files(package / "usr/lib/python3/dist-packages/perfbpfd") == sources


def test_everyone_may_read_the_files_and_only_root_may_write_them(package: Path) -> None:
    modes = {path: path.stat().st_mode & 0o7777 for path in package.glob("[eu]*/**/*")}
    assert set(modes.values()) == {0o644, 0o755}
    assert [path.name for path, mode in modes.items() if path.is_file() and mode == 0o755] == ["perfbpfd"]


def test_the_code_knows_the_version_of_its_package(package: Path) -> None:
    script = "import perfbpfd; print(perfbpfd.__version__)"
    shown = run(sys.executable, "-B", "-c", script, cwd=package / "usr/lib/python3/dist-packages")
    assert shown.stdout == f"{VERSION}\n"


@pytest.mark.parametrize("version", ["", "v1", "1 2", "1/../2", '1"'])
def test_a_wrong_version_is_refused(version: str, tmp_path: Path) -> None:
    built = run(ROOT / "packaging/build-deb", "--version", version, "--output", tmp_path)
    assert built.returncode == 2
    assert "not a Debian version" in built.stderr
    assert not list(tmp_path.iterdir())


def test_an_upgrade_keeps_the_administrators_configuration(package: Path) -> None:
    shipped = [f"/{path.relative_to(package)}" for path in package.glob("etc/**/*") if path.is_file()]
    assert (package / "DEBIAN/conffiles").read_text().split() == sorted(shipped)
    assert "/etc/perfbpfd/perfbpfd.yaml" in shipped


@pytest.mark.parametrize("with_examples", [False, True])
def test_the_shipped_configuration_is_valid(package: Path, tmp_path: Path, with_examples: bool) -> None:
    text = (package / "etc/perfbpfd/perfbpfd.yaml").read_text()
    if with_examples:
        text = re.sub(r"^#(?=\w| +\w+:)", "", text, flags=re.MULTILINE)
        assert "\nprobes:\n  clones:\n" in text
    (tmp_path / "perfbpfd.yaml").write_text(text)
    checked = cli("check", "--offline", "--config", tmp_path)
    assert checked.returncode == 0, checked.stderr


def test_the_daemon_is_told_the_true_size_of_the_descriptor_store(unit: Path) -> None:
    (size,) = setting(unit, "FileDescriptorStoreMax")
    assert f"PERFBPFD_FDSTORE={size}" in setting(unit, "Environment")


def test_the_unit_grants_four_capabilities_and_gives_a_reason_for_each(unit: Path) -> None:
    explained = re.findall(r"^# (CAP_\w+): ", unit.read_text(), re.MULTILINE)
    assert explained == ["CAP_SYS_ADMIN", "CAP_DAC_READ_SEARCH", "CAP_SYSLOG", "CAP_SYS_PTRACE"]
    assert setting(unit, "AmbientCapabilities") == setting(unit, "CapabilityBoundingSet") == explained


@pytest.mark.parametrize("tier", ["guest", "soak", "kubernetes"])
def test_tiers_that_change_the_machine_refuse_one_that_is_not_disposable(tier: str) -> None:
    refused = run(ROOT / "scripts/kernel-tests", tier, "--collect-only", env={"PATH": os.environ["PATH"]})
    assert refused.returncode == 2
    assert "only in scripts/guest or Vagrant" in refused.stderr


def test_lintian_finds_no_error(package: Path) -> None:
    checked = run("lintian", "--fail-on", "error", package.with_name(f"perfbpfd_{VERSION}_all.deb"))
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_manual_page_and_the_completion_have_every_command_and_its_options(package: Path) -> None:
    def completed(*words: str) -> list[str]:
        script = 'source "$0"; COMP_WORDS=(perfbpfd "$@"); COMP_CWORD=$#; _perfbpfd; echo "${COMPREPLY[@]}"'
        return run(
            "bash", "-c", script, package / "usr/share/bash-completion/completions/perfbpfd", *words
        ).stdout.split()

    page = gzip.decompress((package / "usr/share/man/man1/perfbpfd.1.gz").read_bytes()).decode()
    assert re.findall(r"^\.SS (\w+)", page, re.MULTILINE) == list(COMMANDS)
    assert r"\-\-watch\-config" in page
    assert completed("pro") == ["profile", "programs"]
    assert completed("run", "--c") == ["--config", "--cache-dir", "--control"]
