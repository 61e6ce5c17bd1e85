"""Strings and addresses: patterns, networks, two of them compared, conditionals, and what is cut."""

import fnmatch
import random
import socket
import struct

from tests.native.test_reload import program_ids
from tests.support.workloads import run


def texts(*strings):
    return [word for string in strings for word in ("text", string)]


def test_random_patterns_match_as_globs_do(start, target):
    rng = random.Random(5)

    def letters(most):
        return "".join(rng.choices("ab", k=rng.randint(1, most)))

    long = "ab" * 60
    patterns = [rng.choice(("*{}", "*{}*", "{}*")).format(letters(7)) for _ in range(15)] + [f"*{long}*", f"*{long}"]
    strings = [letters(rng.choice((4, 9, 70, 1000))) for _ in range(100)] + ["", f"x{long}", f"{long}x", long[:-1]]
    names = [letters(15) for _ in strings]
    probes = []
    for n, pattern in enumerate(patterns):
        probes.append(f"in{n}: {{uprobe: 'TARGET:text', filter: 'str(arg0) ~ \"{pattern}\"'}}")
        probes.append(f"late{n}: {{uprobe: 'TARGET:text', filter: 'str(arg0) !~ \"{pattern}\" || latency > 1h'}}")
        if len(pattern) < 15:
            probes.append(f"comm{n}: {{uprobe: 'TARGET:text', filter: 'comm ~ \"{pattern}\"'}}")
    daemon = start("\n".join(probes))
    run(target, *(word for name, string in zip(names, strings, strict=True) for word in ("name", name, "text", string)))
    metrics = daemon.scrape()
    for n, pattern in enumerate(patterns):
        matching = len(fnmatch.filter(strings, pattern))
        assert (metrics.value(f"in{n}_total"), metrics.value(f"late{n}_total")) == (matching, len(strings) - matching)
        assert metrics.value(f"comm{n}_total") == (len(fnmatch.filter(names, pattern)) if len(pattern) < 15 else None)
    assert metrics.value("probe_lost_total") == 0


def test_a_string_too_long_to_search_is_lost_unless_the_needle_is_found(start, target):
    daemon = start("p: {uprobe: 'TARGET:text', filter: 'str(arg0) ~ \"*needle*\"'}")
    run(target, *texts("x" * 1023, "x" * 1017 + "needle", "needle" + "x" * 2000, "x" * 2000 + "needle"))
    assert daemon.scrape().books("p") == {"hits": 4, "recorded": 2, "filtered": 1, "read_fault": 1}


def test_patterns_and_networks_change_with_no_new_attach(start, configure, target):
    probes = """
        named: {{uprobe: "TARGET:text", filter: 'str(arg0) ~ "{}"'}}
        from: {{uprobe: "TARGET:call", filter: "inet(arg0.as(u32)) == {}"}}
    """
    steps = [("app*", "10.1.2.3", 1, 1), ("*.log", "10.0.0.0/8", 2, 2), ("*p*", "0.0.0.0/0", 3, 3)]
    addresses = [int.from_bytes(socket.inet_aton(each), "little") for each in ("10.1.2.3", "10.255.0.1", "11.1.2.3")]
    daemon = start(probes.format("x*", "192.0.2.1"))
    attached, totals = program_ids(daemon), [0, 0]
    for pattern, network, *matches in steps:
        assert daemon.reload(configure(probes.format(pattern, network))).returncode == 0
        run(target, *texts("app.log", "a.log", "up", "top"), *(word for each in addresses for word in ("one", each)))
        totals = [total + more for total, more in zip(totals, matches, strict=True)]
        assert [daemon.scrape().value(f"{name}_total") for name in ("named", "from")] == totals
    assert program_ids(daemon) == attached


def test_a_sockaddr_is_read_by_its_family(start, target):
    daemon = start("""
        p:
          uprobe: TARGET:call
          labels:
            peer: inet(arg0.as(sockaddr))
            net: {value: inet(arg0.as(sockaddr)), map: {10.0.0.0/8: private, "2001:db8::/32": example}, default: other}
    """)

    def six(text):
        return struct.pack("=HHI16s", socket.AF_INET6, 80, 0, socket.inet_pton(socket.AF_INET6, text))

    four = struct.pack("=HH4s", socket.AF_INET, 80, socket.inet_aton("10.9.8.7"))
    addresses = four, six("2001:db8::1"), six("::ffff:10.0.0.1"), six("2001:db9::"), struct.pack("=H6s", 1, b"/a/b")
    run(target, *(word for address in addresses for word in ("bytes", address.hex())))
    assert set(daemon.scrape().by("p_total", "peer", "net")) == {
        ("10.9.8.7", "private"),
        ("2001:db8::1", "example"),
        ("::ffff:10.0.0.1", "private"),
        ("2001:db9::", "other"),
        ("", "other"),
    }


def test_two_strings_are_compared_and_a_word_beside_a_string_stays_a_word(start, target):
    daemon = start("""
        own_name: {uprobe: "TARGET:text", filter: str(arg0) == comm}
        word: {uprobe: "TARGET:text", filter: str(arg0) == time}
        member: {uprobe: "TARGET:text", filter: task.comm == cpu}
        chosen: {uprobe: "TARGET:text", labels: {who: '"itself" if str(arg0) == comm else str(arg0)'}}
    """)
    run(target, "name", "cpu", *texts("cpu", "cpus", "time", "cp"))
    metrics = daemon.scrape()
    assert [metrics.value(f"{name}_total") for name in ("own_name", "word", "member")] == [1, 1, 4]
    assert metrics.by("chosen_total", "who") == {"itself": 1, "cpus": 1, "time": 1, "cp": 1}


def test_a_string_that_was_cut_says_so(start, target):
    daemon = start("""
        now: {uprobe: "TARGET:text", labels: {text: str(arg0)}, events: {text: str(arg0)}}
        saved: {uprobe: "TARGET:text", labels: {text: str(arg0)}, events: {text: str(arg0)}, latency: }
    """)
    run(target, *texts(*("x" * length for length in (63, 64, 255, 256))))
    metrics = daemon.scrape()
    for probe, metric in (("now", "now_total"), ("saved", "saved_seconds_count")):
        assert [event["text"] for event in daemon.events(probe, 4)] == ["x" * 63, "x" * 64, "x" * 255, "x" * 255 + "…"]
        assert metrics.by(metric, "text") == {"x" * 63: 1, "x" * 64: 1, "x" * 255: 1, "x" * 255 + "…": 1}
        assert metrics.value("probe_labels_cut_total", probe=probe) == 1


def test_arguments_are_joined_up_to_their_null(start, target):
    daemon = start("""
        p: {uprobe: "TARGET:vector", events: {passed: {value: argv(arg0), size: 1023}, own: argv(task)}}
    """)
    for rest in ([], ["name", "a b"], ["name", "x"] * 100, ["name", "y" * 3000]):
        run(target, "vector", *rest)
    events = daemon.events("p", 4)
    assert [event["passed"] for event in events] == ["", "name a b", "name x " * 64 + "…", "name " + "y" * 1018 + "…"]
    assert events[1]["own"] == f"{target} vector name a b"
