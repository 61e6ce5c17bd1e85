"""Running the compiler: when it is broken, slow or cancelled, and when its last result will do."""

import json
import os
import sys
import threading
from dataclasses import replace

import pytest

from perfbpfd.base.errors import HostError, Reason, Stopped
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.builder import Builder
from perfbpfd.compiling.loaders import toolchain
from perfbpfd.compiling.loaders.cache import Cache
from tests.support.daemon import wait_for
from tests.support.recorded import plan_of

REAL_BCC = f'exec {toolchain.interpreters()[0]} "$@"'
# An answer with a function for each of up to 40 bodies, for tests that count runs and never load the code.
ANY_RESULT = json.dumps({"functions": {f"p{n}": "95" + "00" * 7 for n in range(40)}, "tables": []})


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Put a shell script in the place of bcc's interpreter. That returns a function which counts its runs."""
    script, runs = tmp_path / "python", tmp_path / "runs"

    def install(commands):
        runs.write_text("")
        script.write_text(f"#!/bin/sh\nulimit -c 0\necho $$ >>{runs}\n{commands}\n")
        script.chmod(0o755)
        monkeypatch.setenv("PERFBPFD_BCC_PYTHON", str(script))
        return lambda: len(runs.read_text().split())

    return install


def generated_plans(count):
    return [plan_of(kprobe="vfs_write", labels={"n": f"arg0 + {777000 + n}"}) for n in range(count)]


def own_plan(folder, text, headers=(), **changes):
    (folder / "own.c").write_text(text)
    plan = plan_of(program={"file": str(folder / "own.c"), "attach": {"f": {"kprobe": "vfs_write"}}})
    return replace(plan, spec=replace(plan.spec, body=replace(plan.spec.body, headers=headers, **changes)))


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        ("kill -SEGV $$", "killed by SIGSEGV"),
        ("kill -KILL $$", "killed by SIGKILL"),
        ("exit 7", "ended with status 7"),
        ("echo 'helpers.h:1:1: error: rotten' >&2; exit 5", "error: rotten"),
        ("echo 'a.c:1:1: error: x' >&2; echo MemoryError >&2; exit 1", "ended with status 1"),
        ("echo nonsense", "without a result"),
        ("exit 0", "without a result"),
    ],
)
def test_a_broken_compiler_runs_twice_and_every_probe_gets_the_cause(compiler, tmp_path, commands, cause):
    runs = compiler(commands)
    plans = [*generated_plans(40), own_plan(tmp_path, "int f(void *ctx) { return 0; }")]
    errors = Builder(Cache(None)).build(plans)
    assert runs() == 2
    assert [error.reason for error in errors] == [Reason.COMPILE] * 41
    assert all(cause in error.cause and "even on an empty program" in error.cause for error in errors)


@pytest.mark.parametrize("culprit", [0, 17, 39])
def test_a_program_that_crashes_the_compiler_fails_alone(compiler, culprit):
    compiler(f"grep -qiE '{777000 + culprit}|{777000 + culprit:x}' && kill -ABRT $$; echo '{ANY_RESULT}'")
    results = Builder(Cache(None)).build(generated_plans(40))
    assert [n for n, result in enumerate(results) if not isinstance(result, Build)] == [culprit]
    assert results[culprit].message == "the compiler was killed by SIGABRT"


def test_a_compiler_that_crashes_on_every_real_program_is_soon_given_up(compiler):
    runs = compiler(f"grep -q 'int p0' && kill -ABRT $$; echo '{ANY_RESULT}'")
    errors = Builder(Cache(None)).build(generated_plans(40))
    assert {error.message for error in errors} == {"the compiler was killed by SIGABRT"}
    assert runs() <= 14


@pytest.mark.parametrize("how", ["KILL", "STOP"])
def test_a_compiler_that_is_killed_gets_another_try_and_the_program_is_not_blamed(compiler, tmp_path, monkeypatch, how):
    monkeypatch.setattr(toolchain, "_MOST_IDLE_SECONDS", 1)
    builder, plans = Builder(Cache(tmp_path / "cache")), generated_plans(1)
    compiler(f"grep -q 'int p0' && kill -{how} $$; echo '{ANY_RESULT}'")
    [error] = builder.build(plans)
    assert (error.reason, error.reason.leaves_hooks_valid) == (Reason.RESOURCES, True)

    compiler(f"mkdir {tmp_path}/once && kill -{how} $$; echo '{ANY_RESULT}'")
    assert isinstance(builder.build(plans)[0], Build)


def test_a_timeout_says_so_and_is_not_tried_in_halves(compiler, monkeypatch):
    monkeypatch.setattr(toolchain, "TIMEOUT_SECONDS", 0)
    runs = compiler(f"grep -q 'int p0' && sleep 1000; echo '{ANY_RESULT}'")
    errors = Builder(Cache(None)).build(generated_plans(40))
    assert all(error.reason == Reason.COMPILE and "did not answer within" in error.message for error in errors)
    assert runs() <= 2


def test_cancelling_ends_one_builders_compiler_and_no_other(compiler, tmp_path):
    runs = compiler("sleep 1000")
    cancelled = threading.Event()
    threads = threading.enumerate()
    canceller = threading.Thread(target=lambda: wait_for(runs) and cancelled.set())
    canceller.start()
    with pytest.raises(Stopped):
        Builder(Cache(None), cancelled).build(generated_plans(1))
    canceller.join()
    assert not os.path.exists(f"/proc/{(tmp_path / 'runs').read_text().strip()}")
    assert threading.enumerate() == threads

    compiler(REAL_BCC)
    assert isinstance(Builder(Cache(None)).build(generated_plans(1))[0], Build)


def test_bcc_that_cannot_be_loaded_is_not_called_missing(compiler):
    compiler(f"ulimit -v 100000; {REAL_BCC}")
    with pytest.raises(HostError, match=r"bcc is installed but cannot be loaded: lib\S+: ") as caught:
        toolchain.run_bcc("")
    assert "memory" in caught.value.remedy

    compiler(f'exec {sys.executable} -S "$@"')
    with pytest.raises(HostError) as caught:
        toolchain.run_bcc("")
    assert caught.value.problem == "bcc is missing"


def result_of_f(build):
    """The constant in the first instruction of `int f() { return CONSTANT; }`."""
    return int.from_bytes(build.code["f"].code[4:8], "little")


def test_a_program_is_compiled_again_only_when_it_or_a_header_changes(compiler, tmp_path):
    runs, builder = compiler(REAL_BCC), Builder(Cache(None))
    outer = '#include "inner.h"\n'
    (tmp_path / "outer.h").write_text(outer)

    def build(step, **changes):
        inner = f"#define STEP {step}\n"
        (tmp_path / "inner.h").write_text(inner)
        text = '#include "outer.h"\nint f(void *ctx) { return STEP; }\n'
        [built] = builder.build([own_plan(tmp_path, text, (outer, inner), **changes)])
        return result_of_f(built), runs()

    assert build(1) == (1, 1)
    assert build(1, hooks=(("f", plan_of(kprobe="vfs_read").spec.targets[0]),)) == (1, 1)
    assert build(1000) == (1000, 2)


@pytest.mark.parametrize("include", ['#include "step.h"', '#define NAME "FOLDER/step.h"\n#include NAME'])
def test_a_header_that_the_spec_does_not_hold_is_read_each_time(tmp_path, include):
    builder = Builder(Cache(tmp_path / "cache"))
    plan = own_plan(tmp_path, include.replace("FOLDER", str(tmp_path)) + "\nint f(void *ctx) { return STEP; }\n")
    for step in (1, 1000):
        (tmp_path / "step.h").write_text(f"#define STEP {step}\n")
        assert result_of_f(builder.build([plan])[0]) == step
