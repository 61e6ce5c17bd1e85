"""The programs of `make test-programs`, and the work that each is given.

A breakpoint takes some microseconds, so each piece of work is broad and short: a few hundred thousand calls.
The slowest programs come first, so that the workers end together.
"""

import shutil
from pathlib import Path

from tests.programs.builds import built
from tests.programs.running import Program

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
LOADER = "ld-linux-x86-64.so.2"
_JDK = Path("/usr/lib/jvm/default-java")


def _installed(name):
    return lambda: {name: Path(shutil.which(name)).resolve()}


def _built(name):
    return lambda: {name: built(name)}


def _libraries(*names):
    return lambda: {name: (LIBRARIES / name).resolve() for name in names}


def _llvm():
    library = next(Path(shutil.which("llc")).resolve().parent.parent.glob("lib/libLLVM-*.so")).resolve()
    return {library.name: library}


_ALL = [
    # Each of Node's hooks is a perf event of its own, which takes the kernel a tenth of a second to close.
    Program("node", "./node --predictable work.js", _installed("node"), waits=True, races=True, sample_size=300),
    # The launcher finds the JVM beside itself, so the two and their library are copied into a tree of links.
    # The options keep it from work that depends on the time.
    Program(
        "jvm",
        "jdk/bin/java -Xbatch -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Xmx32m "
        "-XX:+UnlockDiagnosticVMOptions -XX:GuaranteedSafepointInterval=0 Work",
        lambda: {"jdk/lib/server/libjvm.so": _JDK / "lib/server/libjvm.so"},
        setup=f"""
            cp --recursive --symbolic-link {_JDK}/ jdk
            for file in bin/java lib/libjli.so; do cp --remove-destination {_JDK}/$file jdk/$file; done
            {_JDK}/bin/javac Work.java
        """,
        races=True,
    ),
    Program("llvm", "/usr/bin/llc -O2 -o - work.ll", _llvm, environment={"LD_LIBRARY_PATH": "."}),
    Program("ocaml", "./ocamlc.opt -nopervasives -dinstr -c work.ml", _installed("ocamlc.opt")),
    Program(
        "python",
        "./python -S -B work.py",
        _built("python"),
        environment={"PYTHONHOME": "/usr", "PYTHONHASHSEED": "0"},
    ),
    Program(
        "ripgrep", r"./rg -j1 --no-ignore -n -C1 --color=always -i \b(ret|fun)[a-z]+ work.js work.lua", _built("rg")
    ),
    # Go preempts by signals at any instruction, but under ptrace they arrive only at breakpoints.
    Program("gofmt", "./gofmt -s -r a+0->a work.go", _built("gofmt"), environment={"GODEBUG": "asyncpreemptoff=1"}),
    Program("sqlite", "./sqlite3 -init work.sql :memory: .quit", _built("sqlite3")),
    Program("perl", "./perl work.pl", _installed("perl"), environment={"PERL_HASH_SEED": "0"}),
    Program("bash", "./bash work.sh", _installed("bash")),
    Program(
        "glibc",
        f"./{LOADER} --library-path . /usr/bin/perl libc.pl",
        _libraries("libc.so.6", "libm.so.6", LOADER),
        environment={"PERL_HASH_SEED": "0", "LC_ALL": "C.UTF-8"},
    ),
    Program(
        "ninja",
        "./ninja -f work.ninja -n -v -j1 -d explain",
        lambda: {**_built("ninja")(), **_libraries("libstdc++.so.6")()},
        environment={"LD_LIBRARY_PATH": "."},
    ),
    Program("jq", "./jq -n -f work.jq", _built("jq")),
    Program("luajit", "./luajit work.lua", _built("luajit")),
    Program("lua", "./lua work.lua", _built("lua")),
]
PROGRAMS = {program.name: program for program in _ALL}
