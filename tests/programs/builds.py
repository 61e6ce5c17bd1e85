"""Programs that we build from others' source, since Debian strips its own builds of their symbols."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.programs import debian_sources
from tests.support.daemon import ROOT

FOLDER = ROOT / "build" / "programs" / "built"


class Recipe(NamedTuple):
    """A shell script that leaves the program at $OUT. It runs in the tree of a source package, if it names one."""

    package: str | None
    script: str


_DEBIAN_FLAGS = 'eval "$(DEB_BUILD_MAINT_OPTIONS=hardening=+all dpkg-buildflags --export=sh)"'
# What dh_dwz and dh_strip do. dwz moves what two programs share into a third file.
_SPLIT_DEBUG_INFO = """
    cp "$OUT" twin
    dwz --multifile "$OUT.dwz" --multifile-name "$(basename "$OUT").dwz" "$OUT" twin
    objcopy --only-keep-debug --compress-debug-sections "$OUT" "$OUT.debug"
    strip --remove-section=.comment --remove-section=.note "$OUT"
    objcopy --add-gnu-debuglink "$OUT.debug" "$OUT"
"""

RECIPES = {
    "lua": Recipe(
        "lua5.4",
        """
        cd src && rm luac.c
        echo '#define DEB_HOST_MULTIARCH "none"' >lua5.4-deb-multiarch.h
        gcc -O3 -flto=auto -fcf-protection -DLUA_USE_POSIX -o "$OUT" *.c -lm
        """,
    ),
    "luajit": Recipe("luajit", 'make -j2 -C src BUILDMODE=static TARGET_STRIP=: luajit && cp src/luajit "$OUT"'),
    "jq": Recipe(
        "jq",
        r"""
        cd src && rm inject_errors.c
        echo '#define JQ_VERSION "1.6"' >version.h
        # With its whole library, jq makes millions of calls as it starts.
        grep -E '^def (map|add|error|group_by|sort_by|del|to_entries|range|_modify)\b.*;$' builtin.jq |
            sed -e 's/\\/\\\\/g' -e 's/"/\\"/g' -e 's/^/"/' -e 's/$/\\n"/' >builtin.inc
        # jq calls its built-in functions through pointers of another type.
        echo fun:jq_next >unchecked
        clang -O2 -w -flto=thin -fuse-ld=lld -fvisibility=hidden -fsanitize=cfi-icall \
            -fsanitize-ignorelist=unchecked \
            -I.. -D_GNU_SOURCE -DIEEE_8087 -DHAVE_ALLOCA_H -DHAVE_FLOOR -DHAVE_SQRT -o "$OUT" *.c -lm
        """,
    ),
    "sqlite3": Recipe(
        "sqlite3",
        """
        tclsh tool/mkshellc.tcl >shell.c
        gcc -O2 -w -o "$OUT" shell.c -l:libsqlite3.a -lm
        """,
    ),
    "python": Recipe(
        None,
        """
        cd "$(/usr/bin/python3-config --configdir)"
        gcc -no-pie -o "$OUT" python.o libpython3.*[0-9].a -lexpat -lz -lm
        """,
    ),
    "ninja": Recipe(
        "ninja-build",
        """
        mkdir -p objects && cd src
        rm -f *test.cc *_bench.cc *.in.cc *-win32.cc browse.cc
        g++ -O2 -w -DNDEBUG -DUSE_PPOLL -flto=auto -o "$OUT" *.cc
        """,
    ),
    "rg": Recipe(
        "rust-ripgrep",
        """
        # Debian's crates lack this feature, which is off anyway.
        rm -f Cargo.lock && sed -i /^simd-accel/d Cargo.toml
        CARGO_PROFILE_RELEASE_LTO=thin CARGO_PROFILE_RELEASE_DEBUG=0 CARGO_PROFILE_RELEASE_STRIP=none \
            cargo build --quiet --release --offline --config 'source.crates-io.replace-with="debian"' \
            --config 'source.debian.directory="/usr/share/cargo/registry"'
        cp target/release/rg "$OUT"
        """,
    ),
    "gofmt": Recipe(None, 'GOCACHE="$PWD/cache" go build -ldflags=-w -o "$OUT" cmd/gofmt'),
    "redis-server": Recipe(
        "redis",
        f"""
        export DEB_CFLAGS_MAINT_APPEND=-I/usr/include/liblzf
        export DEB_LDFLAGS_MAINT_APPEND='-Wl,-no-as-needed -ldl -latomic -llzf'
        {_DEBIAN_FLAGS}
        make -j2 -C src BUILD_TLS=yes USE_SYSTEM_JEMALLOC=yes USE_SYSTEMD=yes USE_JEMALLOC=yes redis-server
        cp src/redis-server "$OUT"
        {_SPLIT_DEBUG_INFO}
        """,
    ),
    "nginx": Recipe(
        "nginx",
        f"""
        {_DEBIAN_FLAGS}
        ./configure --with-cc-opt="$CFLAGS -fPIC $CPPFLAGS" --with-ld-opt="$LDFLAGS -fPIC" --error-log-path=stderr \
            --with-compat --with-debug --with-pcre-jit --with-threads --with-http_ssl_module --with-http_v2_module \
            --with-http_stub_status_module --with-http_realip_module --with-http_auth_request_module
        make -j2 -f objs/Makefile binary
        cp objs/nginx "$OUT"
        {_SPLIT_DEBUG_INFO}
        """,
    ),
}


def built(name):
    """The path of a program of RECIPES. It is built at the first call, and again when its recipe has changed."""
    recipe = RECIPES[name]
    folder = FOLDER / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if not folder.exists():
        print(f"Building {name}", flush=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            sources, results = Path(scratch, "sources"), Path(scratch, "results")
            sources.mkdir()
            results.mkdir()
            tree = debian_sources.unpack(recipe.package, sources) if recipe.package else sources
            environment = {**os.environ, "OUT": str(results / name), "MAKEFLAGS": ""}
            command = ["nice", "sh", "-ec", recipe.script]
            done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"cannot build {name}:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
            results.rename(folder)
    return folder / name
