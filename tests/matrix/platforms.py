"""The columns of the matrix: where the trials run."""

from dataclasses import dataclass

# The suite of Debian that has each bcc.
BCC_SUITES = {"0.18": "bullseye", "0.26": "bookworm", "0.31": "trixie", "newest": "sid"}
# The options of scripts/guest for each kernel.
_6_1 = "--suite bookworm+bookworm-security"
_6_12 = "--suite trixie+trixie-security"
_NEWEST = "--suite trixie-backports"
# Linux 6.1 finds the function of an fentry by its name alone.
_REFUSED_BY_6_1 = ("calm: module_fentry",)
_REFUSED_WITHOUT_FENTRY = (
    *(f"calm: {name}" for name in ("fentry", "fexit", "stack_fentry", "module_fentry", "doctor")),
    "stacks: in_fexit",
    *(f"catalog: {name}" for name in ("http_requests", "postgres_queries", "redis_commands", "dns_queries")),
    *(f"crowded: {name}" for name in ("count_fentry", "time_fentry")),
)


@dataclass(frozen=True)
class Guest:
    """A guest that runs the trials. Any refusal but those in `refusals` fails the matrix.

    The group `load` is slow, so unless it is asked for by name, it runs only where `runs_load` is set.
    """

    name: str
    options: str
    bcc: str
    architecture: str = "amd64"
    refusals: tuple[str, ...] = ()
    runs_load: bool = False


@dataclass(frozen=True)
class Native:
    """The native tier on this machine's kernel, with the oldest or the newest libraries that pyproject.toml allows."""

    name: str
    bcc: str
    libraries: str


@dataclass(frozen=True)
class Runtimes:
    """The tests of Python's and Java's frames on this machine's kernel, with these packages of conda-forge's."""

    name: str
    pythons: tuple[str, ...]
    javas: tuple[str, ...]


@dataclass(frozen=True)
class TooOld:
    """A guest in which `doctor` and `run` must exit with 1, and say these words."""

    name: str
    options: str
    bcc: str
    words: tuple[str, ...]


PLATFORMS = (
    Guest("6.1", f"{_6_1} --append preempt=voluntary", "0.26", refusals=_REFUSED_BY_6_1, runs_load=True),
    Guest("6.1-full", f"{_6_1} --append preempt=full", "newest", refusals=_REFUSED_BY_6_1),
    Guest("6.12", f"{_6_12} --append preempt=voluntary", "0.31", runs_load=True),
    Guest("6.12-128cpu", f"{_6_12} --append preempt=voluntary --cpus 128 --online 70,127", "0.31"),
    Guest("6.12-full", f"{_6_12} --append preempt=full", "newest"),
    Guest("6.12-rt", f"{_6_12} --kernel linux-image-rt-amd64", "0.31"),
    Guest("newest-lazy", f"{_NEWEST} --append preempt=lazy", "newest", runs_load=True),
    Guest("newest-full", f"{_NEWEST} --append preempt=full", "0.26"),
    Guest("arm64-6.1", _6_1, "0.26", "arm64", refusals=_REFUSED_WITHOUT_FENTRY),
    Guest("arm64-6.12", _6_12, "newest", "arm64"),
    Native("bcc-0.26", "0.26", "oldest"),
    Native("bcc-0.31", "0.31", "newest"),
    Native("bcc-newest", "newest", "newest"),
    Runtimes(
        "runtimes",
        (*(f"python=3.{minor}" for minor in range(9, 16)), "python-freethreading=3.13", "python-freethreading=3.14"),
        tuple(f"openjdk={version}" for version in (11, 17, *range(20, 26))),
    ),
    TooOld("5.10", "--suite bullseye+bullseye-security", "0.26", ("no atomic compare-and-swap", "use Linux 5.15")),
    TooOld("bcc-0.18", _6_1, "0.18", ("no atomic compare-and-swap", "install bcc 0.26")),
)
