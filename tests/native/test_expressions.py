"""Expressions and each decoder, on values that the test's own program passes."""

import socket
import struct
from pathlib import Path

from perfbpfd.host.facts import Facts
from tests.support.workloads import paused, run


def fields(event):
    return {name: value for name, value in event.items() if name not in ("timestamp", "probe")}


def test_a_zero_in_the_kernels_memory_is_told_from_a_fault(start, target):
    daemon = start("""
        known: {uprobe: "TARGET:call", events: {own: task.group_leader.pid, pid: pid, zero: task.ptrace}}
        further: {uprobe: "TARGET:call", events: {users: task.mm.mm_users.counter, zero: task.mm.locked_vm}}
        through_null: {uprobe: "TARGET:call", sum: task.vfork_done.done}
        anywhere: {uprobe: "TARGET:call", sum: "arg0.as(u64 *)[0]"}
    """)
    # No mapping, x86's vsyscall page, an error as a pointer, a list's poison, and a tagged address of a program.
    unmapped = (0xFFFF800000000000, 0xFFFFFFFFFF600000, 2**64 - 16, 0xDEAD000000000100, 0xB400000000001000)
    run(target, *(word for address in unmapped for word in ("one", address)))
    known, further = (daemon.events(probe, len(unmapped))[0] for probe in ("known", "further"))
    assert (known["own"], known["zero"], further["zero"]) == (known["pid"], 0, 0)
    assert further["users"] > 0
    metrics = daemon.scrape()
    assert metrics.books("through_null") == metrics.books("anywhere") == {"hits": 5, "read_fault": 5}


def test_arguments_casts_and_operators(start, target):
    daemon = start("""
        all: {uprobe: "TARGET:call", events: [arg0, arg1, arg2, arg3, arg4, arg5]}
        math:
          uprobe: TARGET:call
          events:
            low: arg0.as(u8)
            negative: arg1.as(int)
            halved: arg1.as(s64) >> 1
            nibble: (arg0 & 0xf00) >> 8
            added: arg2 + arg3 + 1
            mixed: retval.as(s16) + arg2
    """)
    run(target, "six", 0x1234, -6, 3, 4, 2**63, 2**64 - 1)
    assert list(fields(daemon.events("all", 1)[0]).values()) == [0x1234, 2**64 - 6, 3, 4, 2**63, 2**64 - 1]
    expected = {"low": 0x34, "negative": -6, "halved": -3, "nibble": 2, "added": 8, "mixed": 0x1237}
    assert fields(daemon.events("math", 1)[0]) == expected


def test_struct_fields_bit_fields_unions_and_arrays(start, target):
    daemon = start("""
        packet:
          uprobe: TARGET:call
          events:
            version: arg0.as(iphdr).version
            words: arg0.as(iphdr).ihl
            length: ntohs(arg0.as(iphdr).tot_len)
            from: inet(arg0.as(iphdr).saddr)
            byte: arg0.as(in6_addr).in6_u.u6_addr8[1]
            second: arg0.as(u16 *)[1]
            six: inet(arg0.as(in6_addr))
            leader: task.group_leader.comm
    """)
    header = struct.pack("!BBH8x4s4s", 0x45, 0x2E, 1500, socket.inet_aton("192.0.2.7"), bytes(4))
    run(target, "bytes", header.hex(), "one", 0)
    good, null = map(fields, daemon.events("packet", 2))
    six = socket.inet_ntop(socket.AF_INET6, header[:16])
    expected = {
        "version": 4,
        "words": 5,
        "length": 1500,
        "from": "192.0.2.7",
        "byte": 0x2E,
        "second": 0xDC05,
        "six": six,
    }
    assert good == {**expected, "leader": "target"}
    assert null == {**dict.fromkeys(expected), "leader": "target"}


def test_a_failed_read_is_never_a_zero(start, target):
    daemon = start("""
        label: {uprobe: "TARGET:call", labels: {ttl: arg0.as(iphdr).ttl}}
        filter: {uprobe: "TARGET:call", filter: arg0.as(iphdr).ttl == 0}
        guarded: {uprobe: "TARGET:call", filter: arg0.as(iphdr).ttl == 9 || arg0 == 0}
        value: {uprobe: "TARGET:call", sum: arg0.as(iphdr).ttl}
    """)
    run(target, "bytes", "00", "one", 0, "one", 8)
    metrics = daemon.scrape()
    assert metrics.by("label_total", "ttl") == {"0": 1, "": 2}
    assert metrics.books("filter") == metrics.books("value") == {"hits": 3, "recorded": 1, "read_fault": 2}
    assert metrics.books("guarded") == {"hits": 3, "recorded": 1, "filtered": 1, "read_fault": 1}


def test_strings(start, target, tmp_path):
    daemon = start(
        """
        said:
          uprobe: TARGET:text
          labels: {s: str(arg0)}
          events: {s: str(arg0), long: {value: str(arg0), size: 999}}
        exact: {uprobe: "TARGET:text", filter: str(arg0) == "%s"}
        cold: {uretprobe: "TARGET:touch", labels: {s: str(arg0)}}
    """
        % ("x" * 63)
    )
    (tmp_path / "page").write_text("paged in")
    run(target, "text", "hello", "text", "x" * 500, "text", "x" * 63, "null", "cold", tmp_path / "page")
    metrics = daemon.scrape()
    assert metrics.by("said_total", "s") == {"hello": 1, "x" * 255 + "…": 1, "x" * 63: 1, "": 1}
    assert [event["s"] for event in daemon.events("said", 4)] == ["hello", "x" * 255 + "…", "x" * 63, None]
    assert daemon.events("said")[1]["long"] == "x" * 500
    assert metrics.books("exact") == {"hits": 4, "recorded": 1, "filtered": 2, "read_fault": 1}
    assert metrics.by("cold_total", "s") == {"paged in": 1}


def test_decoders(start, target):
    daemon = start("""
        errors: {uretprobe: "TARGET:narrow", labels: {name: errno(retval)}}
        missing: {uretprobe: "TARGET:narrow", filter: errno(retval) == ENOENT}
        names:
          uprobe: TARGET:call
          labels: [signal(arg0), syscall(arg1), ifname(arg2), devname(arg3), ksym(arg4), inet(arg5)]
    """)
    device = sorted(Path("/sys/dev/block").iterdir())[0]
    major, minor = map(int, device.name.split(":"))
    address = next(Facts().symbols.functions("vfs_read")).address
    number = {"x86_64": 257, "aarch64": 56}[Facts().machine]
    run(target, *(step for n in (-2, 2, 0, -11, -512, -999) for step in ("narrow", n)))
    run(
        target, "six", 11, number, 1, major << 20 | minor, address + 9, 0x0100007F, "six", 99, -1, 9999, 511 << 20, 5, 0
    )
    metrics = daemon.scrape()
    assert metrics.by("errors_total", "name") == {"ENOENT": 2, "OK": 1, "EAGAIN": 1, "ERESTARTSYS": 1, "999": 1}
    assert metrics.value("missing_total") == 2
    assert set(metrics.by("names_total", "signal", "syscall", "ifname", "devname", "ksym", "inet")) == {
        ("SIGSEGV", "openat", "lo", device.resolve().name, "vfs_read", "127.0.0.1"),
        ("99", "-1", "9999", "511:0", "[user]", "0.0.0.0"),
    }


def test_maps_fold_in_the_kernel_before_max_series(start, target):
    daemon = start("""
        ports:
          uprobe: TARGET:call
          max_series: 3
          labels: {port: {value: arg0, map: {0: none, 1..1023: system, 8080: system}, default: other}}
        partly: {uprobe: "TARGET:narrow", labels: {n: {value: arg0.as(int), map: {-9..-1: negative}}}}
        programs: {uprobe: "TARGET:narrow", labels: {program: {value: comm, map: {"nginx*": web, ngin: near}}}}
    """)
    run(target, "count", 20000)
    run(target, "narrow", -9, "name", "nginx: worker", "narrow", -10, "name", "nginx", "narrow", -1, "narrow", 0)
    metrics = daemon.scrape()
    assert metrics.by("ports_total", "port") == {"none": 1, "system": 1024, "other": 18975}
    assert metrics.by("partly_total", "n") == {"negative": 2, "-10": 1, "0": 1}
    assert metrics.by("programs_total", "program") == {"target": 1, "web": 3}


def test_events_can_name_the_command_and_its_user(start, target):
    daemon = start('who: {uprobe: "TARGET:call", events: [cmdline, user]}')
    with paused(target, "ids", 65534, 65534, "one", 1, "wait"):
        [event] = daemon.events("who", 1)
    assert fields(event) == {"cmdline": f"{target} ids 65534 65534 one 1 wait", "user": "nobody"}


def test_owners_are_right_after_their_cgroup_is_gone(start, in_cgroup, own_slice):
    daemon = start(f"""
        owned: {{uprobe: "TARGET:call", labels: [cgroup, unit, container_id, pod_uid]}}
        one_unit: {{uprobe: "TARGET:call", filter: unit == db.service}}
        one_path: {{uprobe: "TARGET:call", filter: cgroup == /{own_slice}/db.service/main}}
        subtree: {{uprobe: "TARGET:call", filter: 'cgroup ~ "/{own_slice}/kube*"'}}
        folded: {{uprobe: "TARGET:call", labels: {{kind: {{value: unit(task), map: {{"cri-*": pod}}}}}}}}
    """)
    pod, container = "0f8e2d1c-3b4a-4c5d-9e6f-7a8b9c0d1e2f", "ab" * 32
    scope = f"cri-containerd-{container}.scope"
    unit = in_cgroup("db.service/main", "count", 2)
    in_cgroup("db.service/main", "count", 3)
    boxed = in_cgroup(f"kubepods-burstable-pod{pod.replace('-', '_')}.slice/{scope}", "count", 7)
    loose = in_cgroup("loose", "count", 1)
    metrics = daemon.scrape()
    assert metrics.by("owned_total", "cgroup", "unit", "container_id", "pod_uid") == {
        (unit, "db.service", "", ""): 5,
        (boxed, scope, container, pod): 7,
        (loose, "", "", ""): 1,
    }
    assert [metrics.value(f"{name}_total") for name in ("one_unit", "one_path", "subtree")] == [5, 5, 7]
    assert metrics.by("folded_total", "kind") == {"db.service": 5, "pod": 7, "": 1}


def test_filters_and_labels_agree_on_a_units_name(start, in_cgroup):
    units = {"myservice": "", "mount": "", "_io.podman.service": "io.podman.service", "__a.swap": "_a.swap"}
    units |= {
        "noslice/b.scope": "",
        "c.slice/d.socket/e.service": "d.socket",
        "f.mount": "f.mount",
        "g.scope": "g.scope",
    }
    daemon = start("""
        in_daemon: {uprobe: "TARGET:call", labels: [arg0, unit]}
        in_kernel: {uprobe: "TARGET:call", labels: {arg0: arg0, unit: {value: unit, map: {never: never}}}}
    """)
    for n, path in enumerate(units):
        in_cgroup(path, "one", n)
    metrics = daemon.scrape()
    expected = {(str(n), unit): 1 for n, unit in enumerate(units.values())}
    assert metrics.by("in_daemon_total", "arg0", "unit") == metrics.by("in_kernel_total", "arg0", "unit") == expected


def test_a_cgroups_path_may_be_spelled_as_the_file_system_does(start, in_cgroup, own_slice):
    daemon = start(f"""
        bare: {{uprobe: "TARGET:call", filter: cgroup == {own_slice}/db/}}
        of_task: {{uprobe: "TARGET:call", filter: cgroup(task) == /sys/fs/cgroup/{own_slice}/db}}
        below: {{uprobe: "TARGET:call", filter: cgroup ~ /sys/fs/cgroup/{own_slice}/db/*}}
        folded: {{uprobe: "TARGET:call", labels: {{n: {{value: cgroup, map: {{/sys/fs/cgroup/{own_slice}/db: db}}}}}}}}
    """)
    in_cgroup("db", "count", 1)
    in_cgroup("db/main", "count", 2)
    in_cgroup("dbx", "count", 4)
    metrics = daemon.scrape()
    assert [metrics.value(f"{name}_total") for name in ("bare", "of_task", "below")] == [1, 1, 2]
    assert metrics.by("folded_total", "n") == {"db": 1, f"/{own_slice}/db/main": 2, f"/{own_slice}/dbx": 4}


def test_usdt_raises_the_semaphore_and_reads_each_kind_of_argument(start, target):
    daemon = start('noted: {usdt: "TARGET:target:note", events: {n: arg0, s: str(arg1), fixed: arg2, global: arg3}}')
    run(target, "note", -5)
    assert fields(daemon.events("noted", 1)[0]) == {"n": -5, "s": "noted", "fixed": 42, "global": -77}
