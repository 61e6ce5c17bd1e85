"""Files in memory, on a Python that has no function for them."""

import errno
import os

import pytest

from perfbpfd.base.memfd import create_memfd


def test_it_has_its_name_and_content_and_closes_on_exec(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(create_memfd("note"), "wb", buffering=0) as file:
        file.write(b"text")
        assert os.pread(file.fileno(), 9, 0) == b"text"
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:note (deleted)"
        assert not os.get_inheritable(file.fileno())


def test_a_refusal_has_the_kernels_errno():
    with pytest.raises(OSError) as raised:
        create_memfd("x" * 300)
    assert raised.value.errno == errno.EINVAL
