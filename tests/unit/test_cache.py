"""The cache of compiled programs. The literal file here is format version 1, which must keep opening."""

import hashlib
import json
import os

import pytest

from perfbpfd.compiling.front_ends.builder import Builder
from perfbpfd.compiling.loaders.cache import Cache, cache_key
from tests.support.recorded import plan_of

KEY = "0" * 24
ENTRY = '{"version": 1, "sha256": "%s", "content": "95"}' % hashlib.sha256(b'["%s", "95"]' % KEY.encode()).hexdigest()  # noqa: UP031


@pytest.mark.parametrize(
    ("text", "mode", "content"),
    [
        (ENTRY, 0o600, "95"),
        (ENTRY, 0o620, None),
        (ENTRY.replace('"95"', '"96"'), 0o600, None),
        (ENTRY.replace(": 1,", ": 2,"), 0o600, None),
        (ENTRY[:30], 0o600, None),
        ("[]", 0o600, None),
    ],
)
def test_a_cache_entry_is_used_only_if_whole_and_private(tmp_path, text, mode, content):
    (tmp_path / f"{KEY}.json").write_text(text)
    (tmp_path / f"{KEY}.json").chmod(mode)
    assert Cache(tmp_path).get(KEY) == content


def test_a_folder_that_others_may_write_is_not_used(tmp_path):
    Cache(tmp_path).put({KEY: "95"})
    assert (tmp_path / f"{KEY}.json").read_text() == ENTRY
    tmp_path.chmod(0o777)
    assert Cache(tmp_path).get(KEY) is None


def test_a_key_is_the_hash_of_a_json_list():
    assert cache_key("a'", "é\n") == hashlib.sha256(rb"""["a'", "\u00e9\n"]""").hexdigest()[:24]


def huge(path):
    path.touch(0o600)
    os.truncate(path, 1 << 40)


def nested(path):
    path.touch(0o600)
    path.write_text("[" * 100_000)


@pytest.mark.parametrize("damage", [nested, huge, os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)])
def test_whatever_lies_in_an_entrys_place_is_reported_and_replaced(tmp_path, caplog, damage):
    cache = Cache(tmp_path)
    damage(tmp_path / f"{KEY}.json")
    descriptors = os.listdir("/proc/self/fd")
    assert cache.get(KEY) is None
    assert "ignoring the cache file" in caplog.text
    cache.put({KEY: "95"})
    assert cache.get(KEY) == "95"
    assert os.listdir("/proc/self/fd") == descriptors


def test_an_entry_that_cannot_be_written_leaves_nothing_and_holds_back_no_other(tmp_path, caplog):
    (tmp_path / f"{KEY}.json/kept").mkdir(parents=True)
    other = "1" * 24
    Cache(tmp_path).put({KEY: "95", other: "96"})
    assert sorted(os.listdir(tmp_path)) == [f"{KEY}.json", f"{other}.json"]
    assert "cannot write to the cache" in caplog.text


@pytest.mark.parametrize("kind", ["generated", "own"])
def test_content_of_the_wrong_shape_is_compiled_again(tmp_path, kind):
    (tmp_path / "own.c").write_text("int f(void *ctx) { return 0; }\n")
    program = {"file": str(tmp_path / "own.c"), "attach": {"f": {"kprobe": "vfs_write"}}}
    plan = plan_of(program=program) if kind == "own" else plan_of(kprobe="vfs_write")
    cache = Cache(tmp_path / "cache")
    [first] = Builder(cache).build([plan])
    files = {path: path.read_text() for path in (tmp_path / "cache").iterdir()}
    for content in ("95", {"functions": {"f": 7}, "tables": [], "lines": {}}):
        cache.put({path.stem: content for path in files})
        [again] = Builder(cache).build([plan])
        assert again.code == first.code
        assert all(json.loads(path.read_text()) == json.loads(text) for path, text in files.items())
