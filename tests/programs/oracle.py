"""One program's whole trial: its copies, its reference, and then its functions counted and timed."""

import tempfile
from pathlib import Path

from tests.programs.comparison import Comparison
from tests.programs.probing import Mode, Prober
from tests.programs.reference import Reference
from tests.programs.running import Stage


def examine(program, cache_dir):
    """The verdicts on the functions that a program calls, by mode. perfbpfd keeps what it compiles in `cache_dir`."""
    with tempfile.TemporaryDirectory(prefix="programs-") as folder:
        stage = Stage(program, Path(folder).resolve())
        reference = Reference(stage)
        probers = {mode: Prober(stage, reference.functions, mode, cache_dir) for mode in Mode}
        return {mode: Comparison(reference, prober, program.races).verdicts for mode, prober in probers.items()}
