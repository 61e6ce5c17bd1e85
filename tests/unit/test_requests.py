"""What `request`, `connection` and `routes` refuse, with no kernel."""

import pytest

from perfbpfd.base.errors import ConfigError
from perfbpfd.probes.config.load import load_text


def routed(options):
    return f"request: http, labels: {{route: {{value: args.path, {options}}}}}"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("request: mysql", "dns, http, postgres"),
        ("request: {tls: true}", "protocol"),
        ("request: [http, redis]", "make one probe for each"),
        ("request: http, latency: {until: {syscall: close}}", "its own start and end"),
        ("syscall: read, latency: {until: {request: http}}", "its own start and end"),
        ("request: http, latency: {split: true}", "remove split"),
        ("request: http, sum: retval", "cannot supply retval"),
        ("connection: tcp, labels: [unit]", "unit(args.sk)"),
        ("syscall: read, latency: {until: {connection: tcp}}", "cannot be an end"),
        (routed("routes: [users]"), "is no route"),
        (routed("routes: ['/a?b=1']"), "without a query"),
        (routed("routes: ['/files/{name}.json']"), "one whole segment"),
        (routed("routes: ['/users/:id']"), "{name}"),
        (routed("routes: ['/*/a']"), "as the last"),
        (routed(f"routes: ['{'/a' * 40}']"), "end it with /*"),
        (routed("routes: [/a], map: {b: c}"), "does not go with `routes`"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_a_remedy(options, words):
    with pytest.raises(ConfigError) as refusal:
        load_text(f"probes:\n  p: {{{options}}}", "probes.yaml")
    assert "probes.yaml:2" in str(refusal.value)
    assert words in str(refusal.value)
