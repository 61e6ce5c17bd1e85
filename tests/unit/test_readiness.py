"""What /-/ready answers once every probe has been tried."""

import pytest

from perfbpfd.base.errors import Reason
from perfbpfd.outputs.serve.answers import Readiness


@pytest.mark.parametrize(
    ("reasons", "status"),
    [
        ([], 200),
        ([Reason.NONE, Reason.ATTACH], 200),
        ([Reason.MAX_RATE, Reason.ATTACH], 200),
        ([Reason.STARTING, Reason.ATTACH], 200),
        ([Reason.MODULE, Reason.BINARY], 200),
        ([Reason.ATTACH, Reason.PERMISSION], 503),
        ([Reason.ATTACH, Reason.MODULE, Reason.BINARY], 503),
    ],
)
def test_it_fails_if_a_probe_has_failed_and_none_runs(reasons, status):
    assert Readiness.of_probes(reasons).value.status == status
