"""The source `request`, against the models of tests/support/traffic/. test_request_programs.py has real servers."""

import collections
import contextlib
import json
import mmap
import os
import random
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import Daemon, sh, wait_for
from tests.support.traffic import Turn, dns, http, postgres, redis
from tests.support.traffic.wire import ADDRESSES, carry, connection, play
from tests.support.workloads import build, run

# The catalog's trials have each protocol on the other kernel.
pytestmark = pytest.mark.one_kernel(2)

PORT, OLD_PORT, WAITING_PORT, OLD_TLS_PORT = 7101, 7102, 7103, 7104
MODELS = {"http": http, "redis": redis, "postgres": postgres, "dns": dns}
# How many conversations of each kind to try. The seeds are the numbers below it.
SEEDS = int(os.environ.get("PERFBPFD_TEST_SEEDS", 1))
GET, OK = b"GET /a HTTP/1.1\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
AT_OWN_PORTS = " || ".join(f"args.port == {port}" for port in (PORT, OLD_PORT, WAITING_PORT, OLD_TLS_PORT, 0))
WATCHED = f"pid == {os.getpid()} || args.port == {PORT}, {AT_OWN_PORTS}"


def probe(protocol, **options):
    fields = [f"args.{name}" for name in ("side", *MODELS[protocol].FIELDS, "request_bytes", "response_bytes")]
    return {"request": protocol, "filter": WATCHED, "events": [*fields, "latency"], "ring_pages": 512, **options}


CONFIG = {
    "inventory": False,
    "event_log": "stdout",
    "probes": {
        "http": probe("http", request={"protocol": "http", "tls": True}, labels=["args.side", "args.method"]),
        "redis": probe("redis"),
        "postgres": probe("postgres"),
        "dns": probe("dns", latency={"timeout": "4s"}),
    },
}


class Change:
    """What has become of the daemon's probes since this was made."""

    def __init__(self, daemon):
        self._daemon = daemon
        self._before = self._totals()

    def _totals(self):
        metrics, totals = self._daemon.scrape(), collections.Counter()
        for name in ("recorded_total", "pending_calls"):
            totals.update({(each, name.split("_")[0]): n for each, n in metrics.by(f"probe_{name}", "probe").items()})
        for name in ("lost", "gaps"):
            totals.update(metrics.by(f"probe_{name}_total", "probe", "reason"))
        return totals

    def books(self):
        """By probe, those of its books and gaps that have changed."""
        changes = collections.defaultdict(dict)
        for (name, book), count in self._totals().items():
            if count != self._before[name, book]:
                changes[name][book] = count - self._before[name, book]
        return dict(changes)

    def events(self, name, side, *fields):
        total = self._totals()[name, "recorded"]
        events = self._daemon.events(name, total)[int(self._before[name, "recorded"]) :]
        return [{field: event[field] for field in fields} for event in events if event["side"] == side]

    def check(self, name, turns):
        """Both sides must have recorded the turns' requests, and no other probe may have seen anything."""
        ended = [request for turn in turns for request in turn.ended]
        for side in ("client", "server"):
            assert self.events(name, side, *ended[0]) == ended, (side, self.books())
        expected = {"recorded": 2 * len(ended), "unanswered": 2 * sum(turn.unanswered for turn in turns)}
        assert self.books() == {name: {book: count for book, count in expected.items() if count}}


@pytest.fixture(scope="module")
def older():
    """A connection whose server waits in recv() from before the probes came."""
    with connection("ipv4", OLD_PORT) as (client, server):
        play(random.Random(0), client, server, [Turn(GET, OK)])
        answering = threading.Thread(target=lambda: server.recv(100) and server.send(OK), daemon=True)
        answering.start()
        yield client, answering


@pytest.fixture(scope="module")
def waiting():
    """A connection whose server has read a request before the probes came, and has not answered it."""
    with connection("ipv4", WAITING_PORT) as (client, server):
        play(random.Random(0), client, server, [Turn(GET, OK)])
        # The kernel notes the times of sends in ticks.
        time.sleep(0.02)
        server.recv(client.send(GET))
        yield client, server


@contextlib.contextmanager
def encrypted_connection(port, folder):
    """The client's socket and the server's, after their handshake through libssl."""
    key = folder / "key.pem"
    sh(f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=shop -keyout {key} -out {key}.crt 2>&1")
    of_server, of_client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context(cafile=f"{key}.crt")
    of_server.load_cert_chain(f"{key}.crt", key)
    with connection("ipv4", port) as (client, server), ThreadPoolExecutor() as threads:
        accepting = threads.submit(of_server.wrap_socket, server, server_side=True)
        with of_client.wrap_socket(client, server_hostname="shop") as dialled, accepting.result() as accepted:
            yield dialled, accepted


def in_thread(receive):
    thread = threading.Thread(target=receive, args=(4096,), daemon=True)
    thread.start()
    return thread


@pytest.fixture(scope="module")
def older_encrypted(tmp_path_factory):
    """A connection whose server waits in SSL_read from before the probes came."""
    with encrypted_connection(OLD_TLS_PORT, tmp_path_factory.mktemp("older")) as (client, server):
        yield client, server, in_thread(server.recv)


@pytest.fixture(scope="module")
def older_resolver():
    """A socket on which a thread waits for a datagram from before the probes came."""
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", OLD_PORT))
        yield server, in_thread(server.recvfrom)


@pytest.fixture(scope="module")
def daemon(older, waiting, older_encrypted, older_resolver, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("requests"), json.dumps(CONFIG)) as running:
        assert "warning" not in running.log
        assert "ready: 4 of 4" in running.log, running.log
        # Events of one CPU come in order.
        cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cpus)})
        yield running
        os.sched_setaffinity(0, cpus)


@pytest.fixture
def change(daemon):
    return Change(daemon)


def talk(*turns, transport="ipv4", seed=0):
    with connection(transport, PORT) as ends:
        play(random.Random(seed), *ends, [Turn(*turn) for turn in turns])


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", MODELS)
def test_a_random_conversation_is_recorded_as_its_model_says(change, name, seed):
    rng, turns = random.Random(f"{name} {seed}"), []
    for transport in ADDRESSES:
        conversation = MODELS[name].conversation(rng, 8)
        with connection(transport, PORT) as ends:
            play(rng, *ends, conversation)
        turns += conversation
    change.check(name, turns)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", MODELS)
def test_damaged_traffic_leaves_nothing_pending_and_the_next_connection_right(daemon, name, seed):
    rng, change = random.Random(f"damaged {name} {seed}"), Change(daemon)

    def damaged(data):
        at = rng.randint(0, min(len(data), 60))
        return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.randrange(3) :]

    first, *rest = turns = MODELS[name].conversation(rng, 6)
    talk(first, *((damaged(turn.asks), damaged(turn.answers)) for turn in rest), seed=seed)
    assert change.books().get(name, {}).get("recorded", 0) <= 2 * sum(len(turn.ended) for turn in turns)
    wait_for(lambda: not any("pending" in books for books in change.books().values()), change.books, patience=60)
    change, turns = Change(daemon), MODELS[name].conversation(rng, 4)
    talk(*turns)
    change.check(name, turns)


def test_an_older_connection_is_taken_up_at_its_next_request(change, older):
    client, answering = older
    client.send(GET)
    assert client.recv(100) == OK
    answering.join()
    assert change.books() == {"http": {"recorded": 2}}


def test_a_client_is_not_taken_up_while_it_waits_for_an_earlier_answer(change, waiting):
    client, server = waiting
    server.recv(client.send(GET))
    client.recv(server.send(b"HTTP/1.1 404 Earlier\r\nContent-Length: 0\r\n\r\n" + OK))
    assert change.events("http", "client", "status") == []
    play(random.Random(0), client, server, [Turn(GET, OK)])
    assert change.events("http", "client", "status") == [{"status": 200}]


def test_a_request_that_hangs_is_pending_until_its_connection_closes(daemon, change):
    with connection("unix", PORT) as (client, server):
        carry(random.Random(0), client, server, b"DELETE /a HTTP/1.1\r\n\r\n")
        assert change.books() == {"http": {"pending": 2}}
        listed = json.loads(daemon.cli("pending", "http", "--json").stdout)["calls"]
        assert [call["labels"] for call in listed] == [{"side": it, "method": "DELETE"} for it in ("client", "server")]
    assert change.books() == {"http": {"unanswered": 2}}


@pytest.mark.parametrize("transport", ["ipv4", "unix"])
def test_the_time_runs_from_the_first_byte_to_the_last_of_a_file(change, transport, tmp_path):
    (tmp_path / "body").write_bytes(GET * 500)
    with connection(transport, PORT) as (client, server), (tmp_path / "body").open() as body:
        rng, began = random.Random(0), time.monotonic_ns()
        carry(rng, client, server, GET[:2])
        least = -time.monotonic_ns()
        play(rng, client, server, [Turn(GET[2:], b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (len(GET) * 500))])
        assert change.books() == {"http": {"pending": 2}}
        least += time.monotonic_ns()
        client.recv(os.sendfile(server.fileno(), body.fileno(), 0, 1 << 20), socket.MSG_WAITALL)
        most = time.monotonic_ns() - began
    for side in ("client", "server"):
        [event] = change.events("http", side, "latency")
        assert least < event["latency"] < most


def test_a_request_in_a_page_that_has_not_been_touched_is_read(change, tmp_path):
    (tmp_path / "request").write_bytes(GET)
    with connection("ipv4", PORT) as (client, server), (tmp_path / "request").open() as file:
        for _ in range(2):
            server.recv(client.send(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))
            client.recv(server.send(OK))
    assert change.books() == {"http": {"recorded": 4}}


def test_a_send_that_is_offered_more_than_it_takes_counts_each_request_once(change):
    with connection("unix", PORT) as (client, server):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        play(random.Random(0), client, server, [Turn(b"*1\r\n$4\r\nPING\r\n" * 1500, b"+PONG\r\n" * 1500)])
    assert change.books() == {"redis": {"recorded": 3000}}


def test_requests_through_io_uring_are_recorded(change):
    made = int(run(build("ways"), "/sys/fs/cgroup", "ring_requests", 1, PORT))
    for side in ("client", "server"):
        assert change.events("http", side, "path", "status") == [{"path": "/ring", "status": 201}] * made
    assert change.books() == {"http": {"recorded": 20}}


SWITCH = b"HTTP/1.1 101 Switching\r\n\r\n"
HELLO = b"\x16\x03\x01\x02\x00" + bytes(512)
EXPECTING = b"PUT /a HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 500\r\n\r\n"
PING = b"*1\r\n$4\r\nPING\r\n"
ODD_TALKS = {
    "a body up to the close": ([(GET, b"HTTP/1.0 200 OK\r\n\r\n" + OK)], {"http": {"recorded": 2}}),
    "a body that is cut": ([(GET, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc")], {"http": {"unanswered": 2}}),
    "an upgrade": ([(GET, SWITCH), (GET, OK), (GET, OK)], {"http": {"recorded": 2}}),
    "a tunnel": (
        [(b"CONNECT a:443 HTTP/1.1\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n"), (GET, OK)],
        {"http": {"recorded": 2}},
    ),
    "a body that is refused": ([(EXPECTING, OK), (GET, OK)], {"http": {"recorded": 4}}),
    "408 on an idle connection": ([(GET, OK), (b"", b"HTTP/1.1 408 Idle\r\n\r\n")], {"http": {"recorded": 2}}),
    "no status": ([(GET, b"220 ready\r\n"), (GET, OK)], {"http": {"out_of_sync": 2, "unparsed": 2, "recorded": 2}}),
    "no request": ([(GET + b"\1\2\r\n", OK + OK)], {"http": {"recorded": 2, "out_of_sync": 2, "unparsed": 2}}),
    "a loose first request": ([(b"\r\nGET  /a  HTTP/1.1\r\n\r\n", OK)], {"http": {"recorded": 2}}),
    "a first request that is not recognised": (
        [(b"GET /a b HTTP/1.1\r\n\r\n", OK), *[(b"get / HTTP/1.1\r\n\r\n", OK)] * 20, (GET, OK)],
        {"http": {"unparsed": 2, "recorded": 2}},
    ),
    "HTTP/2": ([(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\0\0\0\4\0\0\0\0\0")], {"http": {"http2": 2}}),
    "mail": ([(b"", b"220 ready\r\n"), (b"EHLO shop\r\n", b"250 ok\r\n"), (b"QUIT\r\n", b"221 bye\r\n")], {}),
    "memcached": ([(b"get key\r\n", b"END\r\n")], {}),
    "an inline command": ([(b"set a b\r\n", b"+OK\r\n"), (PING, b"+PONG\r\n")], {"redis": {"recorded": 4}}),
    "inline commands in a pipeline": ([(b"SET a 1\r\n" * 9 + PING, b"+OK\r\n" * 10)], {"redis": {"recorded": 20}}),
    "the same in lower case": ([(b"set a 1\r\n" * 2, b"+OK\r\n" * 2)], {"redis": {"unparsed": 2}}),
    "NATS": ([(b"", b"INFO {}\r\n"), (b"PING\r\n", b"PONG\r\n")], {}),
    "a prepared statement of MySQL's": ([(b"Q\0\0\0\x16" + b"select 1".ljust(80), b"\1\0\0\1\0")], {}),
    "an empty query": (
        [(postgres.message(b"Q", b"-- ping\0"), postgres.message(b"I") + postgres.READY)],
        {"postgres": {"recorded": 2}},
    ),
    "MONITOR": ([(b"*1\r\n$7\r\nMONITOR\r\n", b"+OK\r\n+1 get\r\n+2 set\r\n")], {"redis": {"recorded": 2}}),
    "a replica": ([(b"*3\r\n$8\r\nREPLCONF\r\n$3\r\nACK\r\n$1\r\n5\r\n", PING)], {}),
    "a fatal error": (
        [(postgres.message(b"Q", b"select 1\0"), postgres.message(b"E", b"SFATAL\0C57P01\0\0"))],
        {"postgres": {"recorded": 2}},
    ),
}


@pytest.mark.parametrize("name", ODD_TALKS)
def test_what_is_no_plain_request_is_booked_as_what_it_is(change, name):
    turns, books = ODD_TALKS[name]
    with connection("ipv4", PORT) as (client, server):
        for asks, answers in turns:
            for sender, receiver, data in ((client, server, asks), (server, client, answers)):
                assert not data or receiver.recv(sender.send(data)) == data
        server.close()
        assert client.recv(1) == b""
    assert change.books() == books


def test_bytes_that_cannot_be_read_are_a_gap_only_if_they_are_answered(change, tmp_path):
    (tmp_path / "request").write_bytes(GET)
    with connection("ipv4", PORT) as (client, server), (tmp_path / "request").open() as file:
        server.recv(os.sendfile(client.fileno(), file.fileno(), 0, len(GET)))
        assert change.books() == {"http": {"pending": 1}}
        client.recv(server.send(OK))
    others = {name: {"unparsed": 1} for name in MODELS}
    assert change.books() == {**others, "http": {"recorded": 1, "unparsed": 1}}


def test_a_prepared_statement_whose_name_may_mean_another_has_no_text(change):
    message, ready, done = postgres.message, postgres.READY, postgres.message(b"C", b"SELECT 1\0")
    execute = message(b"B", b"\0a\0") + message(b"E", bytes(5)) + postgres.SYNC, message(b"2") + done + ready

    def parse(text, answer):
        return message(b"P", b"a\0%s\0\0\0" % text) + postgres.SYNC, answer + ready

    first, refused = parse(b"select 1", message(b"1")), parse(b"select 2", message(b"E", b"C42P05\0\0"))
    by_sql = message(b"Q", b"prepare a as select 3\0"), message(b"C", b"PREPARE\0") + ready
    talk(first, execute, refused, execute, first, execute, by_sql, execute)
    texts = ["select 1", "select 2", None, "select 1", "prepare a as select 3", None]
    assert change.events("postgres", "server", "statement") == [{"statement": text} for text in texts]


def test_the_data_of_a_copy_is_part_of_its_request(change):
    message = postgres.message
    query, data = message(b"Q", b"copy t from stdin\0"), message(b"d", bytes(3000)) * 2 + message(b"c")
    copy = (query, message(b"G", bytes(3))), (data, message(b"C", b"COPY 2\0") + postgres.READY)
    talk(*copy, *copy)
    assert change.events("postgres", "client", "request_bytes") == [{"request_bytes": len(query + data)}] * 2


def test_a_response_that_would_end_with_its_connection_is_lost_if_a_send_fails(change):
    with connection("unix", PORT) as (client, server):
        play(random.Random(0), client, server, [Turn(GET, b"HTTP/1.0 200 OK\r\n\r\n")])
        client.close()
        with pytest.raises(BrokenPipeError):
            server.send(b"the rest")
    assert change.books() == {"http": {"unanswered": 2}}


def test_encrypted_connections_that_libssl_does_not_see_are_gaps(change):
    with connection("ipv4", PORT) as (client, server):
        server.recv(client.send(HELLO))
    assert change.books() == {"http": {"tls": 2}, "redis": {"tls": 2}}


def test_requests_through_libssl_are_recorded_as_their_model_says(change, tmp_path):
    turns = http.conversation(random.Random(1), 4)
    with (
        encrypted_connection(PORT, tmp_path) as (client, server),
        client.makefile("rb") as answers,
        server.makefile("rb") as asks,
    ):
        for turn in turns:
            for sender, reader, data in ((client, asks, turn.asks), (server, answers, turn.answers)):
                sender.sendall(data)
                assert reader.read(len(data)) == data
    ended = [request for turn in turns for request in turn.ended]
    assert [change.events("http", side, *ended[0]) for side in ("client", "server")] == [ended, ended]
    assert change.books() == {"http": {"recorded": 2 * len(ended)}, "redis": {"tls": 2}}


def test_a_request_for_which_libssl_was_waiting_is_a_gap_and_the_next_is_recorded(change, older_encrypted):
    client, server, waiting_thread = older_encrypted
    client.send(GET)
    waiting_thread.join()
    client.recv(server.send(OK))
    assert change.books()["http"]["late"] == 1
    server.recv(client.send(GET))
    client.recv(server.send(OK))
    assert [len(change.events("http", side)) for side in ("client", "server")] == [2, 1], change.books()


def test_a_query_for_which_a_thread_was_waiting_is_a_gap_even_if_another_is_read_first(change, older_resolver):
    server, waiting_thread = older_resolver
    unseen, seen = (dns.query_and_reply(random.Random(0), number) for number in range(2))
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.connect(server.getsockname())
        client.send(unseen.asks)
        waiting_thread.join()
        _, sender = server.recvfrom(client.send(seen.asks))
        for turn in (unseen, seen):
            client.recv(server.sendto(turn.answers, sender))
    assert change.books() == {"dns": {"recorded": 3, "late": 1}}


@pytest.fixture
def datagrams(request):
    family, host = ADDRESSES[getattr(request, "param", "ipv4")]
    with socket.socket(family, socket.SOCK_DGRAM) as server, socket.socket(family, socket.SOCK_DGRAM) as client:
        server.bind((host, PORT))
        yield client, server


@pytest.mark.parametrize("datagrams", ["ipv4", "ipv6"], indirect=True)
def test_random_datagrams_are_recorded_as_their_model_says(change, datagrams):
    (client, server), rng = datagrams, random.Random(0)
    turns = [dns.query_and_reply(rng, number) for number in range(30 * SEEDS)]
    for number, turn in enumerate(turns):
        if number == len(turns) // 2:
            client.connect(server.getsockname())
        for data in (b"\0" * rng.randrange(30), turn.asks):
            client.sendto(data, server.getsockname())
            server.recv(4096, socket.MSG_PEEK)
            _, sender = server.recvfrom(4096)
        server.sendmsg([turn.answers[:5], turn.answers[5:]], [], 0, sender)
        rng.choice((client.recv, client.recvfrom))(4096)
    change.check("dns", turns)


def test_a_reply_finds_its_query_by_the_question_if_it_has_that(change, datagrams):
    (client, server), rng = datagrams, random.Random(3)
    turns = [dns.query_and_reply(rng, number) for number in (7, 7, 7, 8)]
    # This one is an error with only a header.
    turns[3] = turns[3]._replace(answers=turns[3].answers[:4] + bytes(8))
    turns[3].ended[0].update(response_bytes=12)
    for turn in turns:
        client.sendto(turn.asks, server.getsockname())
        _, sender = server.recvfrom(4096)
    for turn in turns:
        client.recv(server.sendto(turn.answers, sender))
    change.check("dns", turns)


def test_a_query_that_is_sent_again_or_never_answered_is_lost(change, datagrams):
    client, server = datagrams
    answered, ignored = (dns.query_and_reply(random.Random(0), number) for number in range(2))
    for turn in (answered, answered, ignored):
        client.sendto(turn.asks, server.getsockname())
        _, sender = server.recvfrom(4096)
    client.recv(server.sendto(answered.answers, sender))
    client.close()
    # The server's socket stays open, so its query waits for the timeout.
    expected = {"dns": {"recorded": 2, "unanswered": 3, "expired": 1}}
    wait_for(lambda: change.books() == expected, change.books, patience=60)
