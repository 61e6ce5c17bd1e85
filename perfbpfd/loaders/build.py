"""From plans to bytecode: all generated programs in one run of the compiler, less those in the cache."""

from __future__ import annotations

import functools
import textwrap
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.base.text import digest
from perfbpfd.compiler.plan import Plan
from perfbpfd.config.spec import ProgramSpec
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.loaders import toolchain, user_program
from perfbpfd.loaders.bytecode import Bytecode
from perfbpfd.loaders.cache import Cache
from perfbpfd.loaders.tables import Exports, describe_exports
from perfbpfd.loaders.toolchain import CompileError, run_bcc


@dataclass(frozen=True)
class Build:
    plan: Plan
    # By each hook's body.
    code: Mapping[str, Bytecode]
    # For a user's program: how to read its tables and outputs.
    exports: Exports | None = None


@functools.cache
def _prelude() -> str:
    return (Path(__file__).parents[1] / "compiler/prelude.h").read_text()


def source_of(bodies: Iterable[str]) -> str:
    functions = (f"int p{n}(char *ctx)\n{{\n{textwrap.indent(body, '    ')}\n}}\n" for n, body in enumerate(bodies))
    return "\n".join((_prelude(), *functions))


def _compile(bodies: Sequence[str]) -> dict[str, str | CompileError]:
    """Code in hexadecimal. After a failure the halves are compiled apart, so that a program fails alone."""
    if not bodies:
        return {}
    try:
        functions = run_bcc(source_of(bodies))[0]["functions"]
        return {body: functions[f"p{n}"] for n, body in enumerate(bodies)}
    except CompileError as error:
        if len(bodies) == 1:
            return {bodies[0]: error}
    return {**_compile(bodies[: len(bodies) // 2]), **_compile(bodies[len(bodies) // 2 :])}


class Builder:
    """Remembers what it has compiled for as long as some probe uses it, so replanning needs no compiler."""

    def __init__(self, cache: Cache, cancelled: threading.Event = toolchain.stopping) -> None:
        """Once `cancelled` is set, a running compiler is killed and `build` raises Stopped."""
        toolchain.stopping = cancelled
        self._cache = cache
        self._by_probe: dict[str, dict[str, str]] = {}
        self._programs: dict[str, tuple[ProgramSpec, user_program.Compiled]] = {}

    def keep_only(self, names: Iterable[str]) -> None:
        self._by_probe = {name: self._by_probe[name] for name in names if name in self._by_probe}
        self._programs = {name: self._programs[name] for name in names if name in self._programs}

    def build(self, plans: Sequence[Plan]) -> list[Build | ProbeError]:
        """A result for each plan. Raises HostError if bcc is needed and missing."""
        prelude = digest(_prelude(), MACHINE)
        keys = {body: digest(prelude, body) for plan in plans if plan.recording for body in plan.bodies}
        remembered = {key: code for codes in self._by_probe.values() for key, code in codes.items()}
        found = {body: remembered.get(key) or self._cache.get(key) for body, key in keys.items()}
        fresh = _compile([body for body, code in found.items() if code is None])
        self._cache.put({keys[body]: code for body, code in fresh.items() if isinstance(code, str)})
        found.update(fresh)

        results: list[Build | ProbeError] = []
        for plan in plans:
            try:
                if isinstance(plan.spec.body, ProgramSpec):
                    results.append(self._program(plan, plan.spec.body))
                    continue
                for body in plan.bodies:
                    if isinstance(found[body], CompileError):
                        said = [line for line in str(found[body]).splitlines() if "error" in line.lower()]
                        raise ProbeError(Reason.COMPILE, "its program does not compile", *said[:3])
                self._by_probe[plan.spec.name] = {keys[body]: found[body] for body in plan.bodies}
                results.append(Build(plan, {body: Bytecode(bytes.fromhex(found[body])) for body in plan.bodies}))
            except ProbeError as error:
                error.at(plan.spec.place, plan.spec.name)
                results.append(error)
        return results

    def _program(self, plan: Plan, program: ProgramSpec) -> Build:
        name = plan.spec.name
        if name not in self._programs or self._programs[name][0] != program:
            self._programs[name] = program, user_program.compile_program(program, self._cache)
        compiled = self._programs[name][1]
        code = {function: compiled.function(function, targets.place) for function, targets in program.hooks}
        maps = {table.placeholder: table.spec for table in compiled.tables}
        return Build(replace(plan, maps=maps), code, describe_exports(program, compiled.tables))
