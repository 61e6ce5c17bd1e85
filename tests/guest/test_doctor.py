"""`doctor` looks at the whole host. The matrix runs its trial probes."""

import json

import pytest

from tests.support.daemon import NO_PRIVILEGE, cli
from tests.support.kernel import without_symbols

pytestmark = pytest.mark.one_kernel(2)


@pytest.mark.parametrize(("prefix", "status"), [((), "ok"), (NO_PRIVILEGE, "fail")])
def test_it_judges_privileges_and_each_complaint_has_a_remedy(prefix, status):
    done = cli("doctor", "--passive", "--json", prefix=prefix)
    findings = {each["name"]: each for each in json.loads(done.stdout)}
    assert (findings["privileges"]["status"], findings["bcc"]["status"]) == (status, "ok")
    assert done.returncode == (status == "fail")
    assert all(each["remedy"] for each in findings.values() if each["status"] != "ok")


def test_unreadable_symbols_are_reported_with_a_remedy(tmp_path):
    done = cli("doctor", "--passive", prefix=without_symbols(tmp_path))
    said = done.stdout + done.stderr
    assert "cannot read /proc/kallsyms" in said and "let perfbpfd read it" in said
    assert "Traceback" not in said
