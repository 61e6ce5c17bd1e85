"""Compiling generated programs. All that are not in the cache share one run of the compiler."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from perfbpfd.base.errors import HostError, ProbeError, Reason
from perfbpfd.compiling.compiler.prelude import prelude
from perfbpfd.compiling.compiler.routines import functions_of
from perfbpfd.compiling.loaders.cache import Cache, cache_key
from perfbpfd.compiling.loaders.linking import link
from perfbpfd.compiling.loaders.toolchain import (
    BrokenCompiler,
    CompileError,
    Compiler,
    CompilerFailure,
    CompilerTimeout,
)
from perfbpfd.kernel.instructions import code_from_hex
from perfbpfd.kernel.syscalls import MACHINE

# What prelude/helpers.h makes an old compiler say.
_TOO_OLD = "error: no compare-and-swap"
# Each hook and each routine of the source `request` has one of these.
_OF_REQUESTS = ("#define PROTOCOL(", "(struct run *)")


def source_of(bodies: Iterable[str]) -> str:
    """One C source: the prelude, then a function for each body, named p0, p1 and so on."""
    functions = [f"int p{n}(char *ctx)\n{{\n{textwrap.indent(body, '    ')}\n}}\n" for n, body in enumerate(bodies)]
    has_requests = any(mark in function for function in functions for mark in _OF_REQUESTS)
    return "\n".join((*(["#define WITH_REQUESTS"] if has_requests else ()), prelude(), *functions))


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


def explain(error: CompileError) -> ProbeError:
    """Why a probe's generated program has no code."""
    if isinstance(error, CompilerFailure):
        return error.for_probe()
    return ProbeError(Reason.COMPILE, "its program does not compile", *error.error_lines)


def _code_of_functions(bodies: Iterable[str], cache: Cache, compiler: Compiler) -> dict[str, bytes | CompileError]:
    common_key = cache_key(prelude(), MACHINE)
    keys = {body: cache_key(common_key, body) for body in bodies}
    known = {}
    for body, key in keys.items():
        if code := cache.get(key, code_from_hex):
            known[body] = code
    compiled = _compile([body for body in keys if body not in known], compiler)
    cache.put({keys[body]: code.hex() for body, code in compiled.items() if isinstance(code, bytes)})
    return {**known, **compiled}


def code_of(
    bodies: Sequence[str], remembered: Mapping[str, bytes], cache: Cache, compiler: Compiler
) -> dict[str, bytes | CompileError]:
    """The code of each body: from what is `remembered`, or else from the cache, or else from the compiler."""
    results: dict[str, bytes | CompileError] = {body: remembered[body] for body in bodies if body in remembered}
    needed = {body: functions_of(body) for body in bodies if body not in results}
    compiled = _code_of_functions((text for each in needed.values() for text in each.values()), cache, compiler)
    for body, functions in needed.items():
        code = {routine: each for routine, text in functions.items() if isinstance(each := compiled[text], bytes)}
        errors = (compiled[text] for routine, text in functions.items() if routine not in code)
        results[body] = next(errors, None) or link(code)
    return results
