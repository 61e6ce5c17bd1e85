"""The files of a configuration: those that are cut short, large, named many times, or changed during a load."""

import contextlib
import os
import time

import pytest

from perfbpfd.base.errors import ConfigError
from perfbpfd.outputs.daemon.config_watch import ConfigWatch
from perfbpfd.probes.config.load import load, load_text
from tests.support.daemon import cli

NOTHING = ["", "\n \n", "# a comment\n", "null", "---\n", "\ufeff"]
PROGRAM = "{program: {file: own.c, attach: {f: {kprobe: g}}}}"
TLS = "tls_server_config: {cert: a, key: b, client_auth_type: RequireAndVerifyClientCert, %s}"


def write(folder, **texts):
    """`a_yaml` stands for a.yaml. Each file is replaced in one step."""
    for name, text in texts.items():
        (folder / "new").write_text(text)
        (folder / "new").rename(folder / name.replace("_", "."))


def refusal(path):
    with pytest.raises(ConfigError) as raised:
        load(path)
    return str(raised.value)


@pytest.mark.parametrize(
    ("web", "words"),
    [
        *((text, "is empty\n  restore it; to serve with no TLS and no password, write {}") for text in NOTHING),
        ("basic_auth_users:\n", "found nothing"),
        ("tls_server_config:\n", "found nothing"),
        (TLS % "client_ca: ''", '"client_ca_file" is missing'),
        (TLS % "client_ca_file: ''", '"client_ca_file" is missing'),
    ],
)
def test_a_web_file_that_is_cut_short_is_refused(tmp_path, web, words):
    write(tmp_path, a_yaml="web_config_file: web.yaml", web_yaml=web)
    assert words in refusal(tmp_path)
    write(tmp_path, web_yaml="{}")
    assert load(tmp_path).web.users == ()


@pytest.mark.parametrize("text", ["", "\n \n", "null", "---\n", "\ufeff", "# Mine\nprobes:\n", "listen: :1\ninclude:"])
def test_a_file_that_is_cut_short_is_refused_alone_and_in_a_folder(tmp_path, text):
    write(tmp_path, a_yaml="include: [forks]\nprobes:\n", b_yaml=text)
    assert refusal(tmp_path) == refusal(tmp_path / "b.yaml")
    assert refusal(tmp_path).startswith(f"{tmp_path}/b.yaml:1: the file is empty or cut short")


@pytest.mark.parametrize("text", ["probes: {}", "# probes:\n#   p: {kprobe: f}", "probes:\n  # p: {kprobe: f}"])
def test_a_file_may_have_no_probes_on_purpose(tmp_path, text):
    write(tmp_path, a_yaml="include: [forks]", b_yaml=text)
    assert [spec.name for spec in load(tmp_path).probes] == ["forks"]


def test_a_program_reads_the_same_with_a_mark_and_other_line_ends(tmp_path):
    write(tmp_path, a_yaml=f"probes: {{p: {PROGRAM}}}", own_c="int f()\n{}\n")
    clean = load(tmp_path)
    (tmp_path / "own.c").write_bytes("int f()\r\n{}\r\n".encode("utf-8-sig"))
    assert load(tmp_path) == clean


@pytest.mark.parametrize("name", ["a.yaml", "own.c"])
@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_a_file_in_another_encoding_is_refused_with_the_remedy(tmp_path, name, encoding):
    write(tmp_path, a_yaml=f"probes: {{p: {PROGRAM}}}", own_c="int f() {}")
    (tmp_path / name).write_bytes(((tmp_path / name).read_text() + "\n# größe\n").encode(encoding))
    assert "save the file as UTF-8" in refusal(tmp_path)


def test_a_file_in_utf_16_keeps_its_secrets(tmp_path):
    (tmp_path / "a.yaml").write_text("probes: {}\nhunter2: $2y$10$", encoding="utf-16")
    assert "hunter2" not in refusal(tmp_path)


def test_what_many_probes_name_is_held_once(tmp_path):
    write(tmp_path, own_c='#include "own.h"', other_c='#include "./own.h"', own_h="int x;", own_o="no object")
    os.link(tmp_path / "own.o", tmp_path / "linked.o")
    files = ["own.o", "./own.o", "linked.o", "own.c", "./own.c", "other.c"]
    probes = (f"p{n}: {PROGRAM.replace('own.c', file)}" for n, file in enumerate(files))
    bodies = [spec.body for spec in load_text(f"probes: {{{', '.join(probes)}}}", str(tmp_path / "a.yaml")).probes]
    assert len({id(body.object.content) for body in bodies[:3]}) == 1
    assert len({id(body.headers[0]) for body in bodies[3:]}) == 1
    assert bodies[3].text is bodies[4].text


def test_merged_maps_keep_their_order_and_the_earlier_wins():
    [spec] = load_text("probes: {p: {kprobe: f, labels: {<<: [{a: pid, b: pid}, {c: uid, a: uid}], b: tid}}}").probes
    assert [(label.name, str(label.value)) for label in spec.labels] == [("c", "uid"), ("a", "pid"), ("b", "tid")]


def many(pattern, count):
    return ", ".join(pattern.replace("N", str(number)) for number in range(count))


@pytest.mark.parametrize(
    ("make_files", "words"),
    [
        (lambda: {"a_yaml": f"probes: {{<<: [{many('{pN: 1}', 30_000)}]}}"}, "the limit is 512"),
        (lambda: {"a_yaml": f"{{{many('kN: 1', 45_000)}}}"}, "unknown key"),
        (lambda: {"a_yaml": f"a: &a {'x' * 500_000}\nb: [{many('*a', 90_000)}]"}, "aliases expanded"),
        (
            lambda: {f"f{n}_yaml": f"a: &a [{many('1', 300)}]\nb: [{many('*a', 300)}]" for n in range(256)},
            "500,000 values together",
        ),
        (
            lambda: {"a_yaml": f"probes: {{{many(f'pN: {PROGRAM}', 512)}}}", "own_c": '#include "no.h"\n' * 60_000},
            "include only what it uses",
        ),
    ],
    ids=["merges", "keys", "aliases", "files", "includes"],
)
def test_input_past_a_limit_is_refused_quickly(tmp_path, make_files, words):
    write(tmp_path, **make_files())
    began = time.process_time()
    assert words in refusal(tmp_path)
    assert time.process_time() - began < 5


def is_due(watch):
    """A change must stand for one look."""
    return [watch.is_reload_due(has_failed=False) for _ in range(2)][-1]


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: write(folder, c_yaml="probes: {}"),
        lambda folder: (folder / "b.yaml").unlink(),
        lambda folder: write(folder, b_yaml="include: [execs]"),
        lambda folder: write(folder, web_conf="rate_limit: {}"),
        lambda folder: write(folder, own_c="int f() {}"),
        lambda folder: write(folder, own_h="int y;"),
    ],
    ids=["added", "removed", "edited", "web", "program", "header"],
)
def test_a_change_during_a_load_is_noticed(tmp_path, change):
    def load_and_change():
        config = load(tmp_path)
        change(tmp_path)
        return config

    write(tmp_path, a_yaml=f"web_config_file: web.conf\nprobes: {{p: {PROGRAM}}}", b_yaml="include: [forks]")
    write(tmp_path, web_conf="{}", own_c='#include "own.h"', own_h="int x;")
    watch = ConfigWatch()
    watch.load(load_and_change)
    assert is_due(watch)
    watch.load(lambda: load(tmp_path))
    write(tmp_path, events_log="no part of the configuration")
    assert not is_due(watch)


def test_the_file_that_a_refused_configuration_lacked_is_noticed(tmp_path):
    write(tmp_path, a_yaml="web_config_file: web.conf")
    watch = ConfigWatch()
    with contextlib.suppress(ConfigError):
        watch.load(lambda: load(tmp_path))
    assert not is_due(watch)
    write(tmp_path, web_conf="{}")
    assert is_due(watch)


@pytest.mark.parametrize(("command", "count"), [("top", 0), ("tail", -1)])
def test_a_count_below_one_is_refused(command, count):
    result = cli(command, "--count", count)
    assert result.returncode == 2 and "give a whole number, from 1" in result.stderr
