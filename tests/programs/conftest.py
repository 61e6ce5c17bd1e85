"""These tests run as root on the machine's own kernel."""

import pytest

from tests.support.confinement import in_own_cgroup


@pytest.fixture(scope="session", autouse=True)
def own_cgroup():
    with in_own_cgroup():
        yield
