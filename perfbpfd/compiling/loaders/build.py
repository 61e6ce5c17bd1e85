"""Turning plans into bytecode. All generated programs that are not in the cache share one run of the compiler."""

from __future__ import annotations

import textwrap
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import HostError, ProbeError, Reason
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.compiler.prelude import prelude
from perfbpfd.compiling.loaders import user_program
from perfbpfd.compiling.loaders.built import Build
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.compiling.loaders.cache import Cache, cache_key
from perfbpfd.compiling.loaders.objects.relocated import Relocated
from perfbpfd.compiling.loaders.short_records import with_sender
from perfbpfd.compiling.loaders.tables import describe_exports
from perfbpfd.compiling.loaders.toolchain import (
    BrokenCompiler,
    CompileError,
    Compiler,
    CompilerFailure,
    CompilerTimeout,
)
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.instructions import code_from_hex
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.config.spec import ObjectSpec, ProgramSpec

# What prelude/helpers.h makes an old compiler say.
_TOO_OLD = "error: no compare-and-swap"


def source_of(bodies: Iterable[str]) -> str:
    """One C source: the prelude, then a function for each body, named p0, p1 and so on."""
    functions = (f"int p{n}(char *ctx)\n{{\n{textwrap.indent(body, '    ')}\n}}\n" for n, body in enumerate(bodies))
    return "\n".join((prelude(), *functions))


def _compile_together(bodies: Sequence[str], compiler: Compiler) -> dict[str, bytes]:
    try:
        result, _ = compiler.run(source_of(bodies))
    except CompileError as error:
        if _TOO_OLD in str(error):
            problem = "this bcc is too old: its LLVM has no atomic compare-and-swap for BPF"
            raise HostError(problem, "install bcc 0.26 or later, as Debian 12 and Ubuntu 24.04 have") from None
        raise
    return {body: bytes.fromhex(result["functions"][f"p{n}"]) for n, body in enumerate(bodies)}


def check_compiler() -> None:
    """Compile the instructions that are hardest on a compiler. Raises HostError or CompileError."""
    body = "u64 *word = THE_ARENA; return FETCH_AND_ADD(word[0], 1) + SWAP_IF(word[1], 0, 1);"
    _compile_together([body], Compiler())


def _compile(bodies: Sequence[str], compiler: Compiler) -> dict[str, bytes | CompileError]:
    """The code of each body, or why it has none.

    After a failure the halves are compiled apart, so that a program fails alone. That goes for a program that
    crashes the compiler too, but only for as many crashes as it takes to find one such program.
    """
    results: dict[str, bytes | CompileError] = {}
    batches = [bodies] if bodies else []
    crashes_left = len(bodies).bit_length()
    while batches:
        batch = batches.pop()
        try:
            results.update(_compile_together(batch, compiler))
        except (BrokenCompiler, CompilerTimeout) as error:
            # Its halves would fail as well, or take far too long to try.
            results.update(dict.fromkeys(batch, error))
        except CompileError as error:
            is_crash = isinstance(error, CompilerFailure)
            if len(batch) == 1 or (is_crash and not crashes_left):
                results.update(dict.fromkeys(batch, error))
                continue
            if is_crash:
                crashes_left -= 1
            middle = len(batch) // 2
            batches += [batch[middle:], batch[:middle]]
    return results


def _explain(error: CompileError) -> ProbeError:
    """Why a probe's generated program has no code."""
    if isinstance(error, CompilerFailure):
        return error.for_probe()
    return ProbeError(Reason.COMPILE, "its program does not compile", *error.error_lines)


class Builder:
    """Compiles plans. It remembers code for as long as some probe uses it, so planning again needs no compiler."""

    def __init__(self, cache: Cache, cancelled: threading.Event | None = None) -> None:
        """Once `cancelled` is set, a running compiler is killed and `build` raises Stopped."""
        self._cache = cache
        self._cancelled = cancelled
        # By each probe's name: the code of its bodies, or its user's program.
        self._generated: dict[str, dict[str, bytes]] = {}
        self._programs: dict[str, user_program.Compiled] = {}
        # Or its object, with the content and the kernel's modules that it was relocated for.
        self._objects: dict[str, tuple[object, Relocated]] = {}

    def keep_only(self, names: Iterable[str]) -> None:
        """Forget the code of all probes but these."""
        kept = set(names)
        self._generated = {name: code for name, code in self._generated.items() if name in kept}
        self._programs = {name: compiled for name, compiled in self._programs.items() if name in kept}
        self._objects = {name: relocated for name, relocated in self._objects.items() if name in kept}

    def build(self, plans: Sequence[Plan]) -> list[Build | ProbeError]:
        """A result for each plan, in their order. Raises HostError if bcc is needed and cannot be run."""
        compiler = Compiler(self._cancelled)
        generated_plans = [plan for plan in plans if plan.arena]
        code = self._code_of([body for plan in generated_plans for body in plan.bodies], compiler)
        results: list[Build | ProbeError] = []
        for plan in plans:
            try:
                if isinstance(plan.spec.body, ProgramSpec) and plan.spec.body.object:
                    results.append(self._build_object(plan, plan.spec.body, plan.spec.body.object))
                elif isinstance(plan.spec.body, ProgramSpec):
                    results.append(self._build_user_program(plan, plan.spec.body, compiler))
                else:
                    results.append(self._build_generated(plan, code))
            except ProbeError as error:
                error.at(plan.spec.place, plan.spec.name)
                results.append(error)
        return results

    def _code_of(self, bodies: Sequence[str], compiler: Compiler) -> dict[str, bytes | CompileError]:
        """The code of each body: from memory, or else from the cache, or else from the compiler."""
        remembered = {body: code for of_probe in self._generated.values() for body, code in of_probe.items()}
        common_key = cache_key(prelude(), MACHINE)
        keys = {body: cache_key(common_key, body) for body in bodies}
        known = {}
        for body, key in keys.items():
            if code := remembered.get(body) or self._cache.get(key, code_from_hex):
                known[body] = code
        compiled = _compile([body for body in keys if body not in known], compiler)
        self._cache.put({keys[body]: code.hex() for body, code in compiled.items() if isinstance(code, bytes)})
        return {**known, **compiled}

    def _build_generated(self, plan: Plan, all_code: Mapping[str, bytes | CompileError]) -> Build:
        own_code = {}
        for body in plan.bodies:
            code = all_code[body]
            if isinstance(code, CompileError):
                raise _explain(code)
            own_code[body] = code
        self._generated[plan.spec.name] = own_code
        return Build(plan, {body: Bytecode(code) for body, code in own_code.items()})

    def _build_user_program(self, plan: Plan, program: ProgramSpec, compiler: Compiler) -> Build:
        name = plan.spec.name
        compiled = user_program.compile_program(program, self._cache, compiler, previous=self._programs.get(name))
        self._programs[name] = compiled
        code = {function: compiled.function(function, targets.place) for function, targets in program.hooks}
        maps = {table.placeholder: table.spec for table in compiled.tables}
        exports = describe_exports(program, compiled.tables)
        code, maps = with_sender(code, maps, exports.record_sizes)
        return Build(replace(plan, maps=maps, warnings=plan.warnings + exports.warnings), code, exports)

    def _build_object(self, plan: Plan, program: ProgramSpec, compiled: ObjectSpec) -> Build:
        # Imported here, so that a daemon without objects does without their memory.
        from perfbpfd.compiling.loaders.objects.build import build_object
        from perfbpfd.compiling.loaders.objects.relocation import relocate

        name, inputs = plan.spec.name, (compiled.content, Facts().loaded_modules)
        if name not in self._objects or self._objects[name][0] != inputs:
            self._objects[name] = inputs, relocate(program.path, compiled)
        return build_object(plan, program, compiled, self._objects[name][1])
