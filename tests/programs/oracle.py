"""One program's whole trial: its copies, its reference, and then its functions counted and timed."""

import contextlib
import tempfile
from pathlib import Path

from tests.programs.comparison import Comparison
from tests.programs.counter import Tracer
from tests.programs.probing import Mode, Prober
from tests.programs.reference import Reference
from tests.programs.running import Stage


@contextlib.contextmanager
def staged(program, cache_folder):
    """Yields a program's Stage, in a temporary folder, and its Reference, whose counts are kept in `cache_folder`."""
    with tempfile.TemporaryDirectory(prefix="programs-") as temporary:
        folder = Path(temporary).resolve()
        stage = Stage(program, folder / "stage")
        yield stage, Reference(stage, Tracer(stage, folder), cache_folder)


def examine(program, cache_folder):
    """The verdicts on the functions that a program calls, by mode."""
    with staged(program, cache_folder / "counts") as (stage, reference):
        probers = {mode: Prober(stage, reference.functions, mode, cache_folder / "compiled") for mode in Mode}
        return {mode: Comparison(program, reference, prober).verdicts for mode, prober in probers.items()}
