"""These tests probe the whole system, so they run only on a disposable host."""

import os

import pytest

from tests.support import workloads


@pytest.fixture(scope="session", autouse=True)
def disposable_host():
    assert os.environ.get("PERFBPFD_DISPOSABLE_HOST") == "1", "run these with: make test-guest"


@pytest.fixture(scope="session")
def work():
    return workloads.build("kernel")
