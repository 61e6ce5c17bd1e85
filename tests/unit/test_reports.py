"""What `status`, `doctor` and the status page make of what they are told."""

import json

import pytest

from perfbpfd.base.errors import HostError, ProbeState, Reason
from perfbpfd.outputs.cli import doctor, main, status
from perfbpfd.outputs.export.page import status_page
from perfbpfd.outputs.export.snapshot import ProbeStatus, Snapshot
from perfbpfd.outputs.export.summary import summarize


@pytest.mark.parametrize("uncertain", [0, 1234])
def test_uncertain_events_are_shown_only_if_there_are_any(uncertain, monkeypatch, capsys):
    probe = ProbeStatus("p", "", "", ProbeState.ATTACHED, Reason.NONE, "", books={"events_uncertain": uncertain})
    snapshot = Snapshot(time=0.0, ready=True, probes=(probe,), families=())
    monkeypatch.setattr(status, "ask_once", lambda *_: json.loads(json.dumps(summarize(snapshot))))
    assert main(["status"]) == 0
    for shown in (capsys.readouterr().out, status_page(snapshot).decode()):
        assert "attached" in shown
        assert ("events that may or may not be in the log: 1,234" in shown) if uncertain else ("may not" not in shown)


def test_the_doctor_keeps_a_problem_apart_from_its_remedy(monkeypatch, capsys):
    def fail(*_, **__):
        raise HostError("one thing; and another", "mend both")

    monkeypatch.setattr(doctor, "check_compiler", fail)
    for checks_of_the_host in ("_kernel", "_kernel_features", "_permissions", "_limits"):
        monkeypatch.setattr(doctor, checks_of_the_host, lambda *_: ())
    assert main(["doctor", "--passive", "--json"]) == 1
    expected = {"name": "bcc", "status": "fail", "detail": "one thing; and another", "remedy": "mend both"}
    assert expected in json.loads(capsys.readouterr().out)
