"""A command never waits for good on a daemon that is stuck."""

import socket

import pytest

from perfbpfd import HostError
from perfbpfd.outputs.daemon import client


@pytest.mark.parametrize("command", ["status", "reload", "tail"])
def test_a_daemon_that_never_answers_is_given_up(command, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE", 0.05)
    path = str(tmp_path / "control.sock")
    with socket.create_server(path, family=socket.AF_UNIX), pytest.raises(HostError, match="does not answer"):
        list(client.ask(path, command))
