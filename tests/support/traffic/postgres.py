"""PostgreSQL."""

import struct

from tests.support.traffic import Turn, depth, exchange, payload, pipelined

FIELDS = ("statement", "command", "sqlstate")
_DECOYS = b"Z\0\0\0\5IQ\0\0\0\6;\0E\0\0\0\4"
# A statement, the word with which it begins, and its tag.
_STATEMENTS = (
    ("select 1", "SELECT", "SELECT 1"),
    ("END", "END", "COMMIT"),
    (" /* by */ -- whom\n (Select a from b)", "SELECT", "SELECT 0"),
    ("WITH a AS (SELECT 1) INSERT INTO b " + "SELECT * FROM a UNION " * 9 + "SELECT 2", "WITH", "INSERT 0 3"),
    ("savepoint a", "SAVEPOINT", "SAVEPOINT"),
)


def message(kind, content=b""):
    return kind + struct.pack("!I", 4 + len(content)) + content


READY, SYNC = message(b"Z", b"I"), message(b"S")


def _outcome(rng, statement, may_fail):
    """The server's messages for a statement, and the fields of its event."""
    text, first_word, tag = statement
    rows = b"".join(message(rng.choice((b"D", b"D", b"N")), payload(rng, _DECOYS)) for _ in range(rng.randrange(3)))
    if may_fail and rng.random() < 0.3:
        code = rng.choice(("22012", "57014", "42P01"))
        error = message(b"E", b"SERROR\0V" + b"C" * rng.choice((1, 300)) + b"\0C%s\0Mno\0\0" % code.encode())
        return rows + error, {"statement": text, "command": first_word, "sqlstate": code}
    fields = {"statement": text, "command": tag.split()[0], "sqlstate": "00000"}
    return rows + message(b"C", tag.encode() + b"\0"), fields


def _simple(rng):
    statement = rng.choice(_STATEMENTS)
    answers, fields = _outcome(rng, statement, may_fail=True)
    return exchange(message(b"Q", statement[0].encode() + b"\0"), answers + READY, **fields)


def _parse(name, statement):
    return message(b"P", name + b"\0" + statement[0].encode() + b"\0\0\0")


def _execution(rng, prepared, is_last):
    """The last one before a Sync may fail."""
    name = rng.choice((b"", *prepared))
    statement, portal = prepared.get(name) or rng.choice(_STATEMENTS), rng.choice((b"", b"cursor"))
    asks, answers = (b"", b"") if name else (_parse(b"", statement), message(b"1"))
    asks += message(b"B", portal + b"\0" + name + b"\0" + payload(rng, _DECOYS)) + message(b"E", portal + bytes(5))
    outcome, fields = _outcome(rng, statement, may_fail=is_last)
    return exchange(asks + SYNC * is_last, answers + message(b"2") + outcome + READY * is_last, **fields)


def _batch(rng, prepared):
    count = depth(rng)
    return pipelined(_execution(rng, prepared, is_last=number == count - 1) for number in range(count))


def _batch_that_fails_at_once():
    """The server skips the second of its two statements."""
    asks = _parse(b"", _STATEMENTS[0]) + message(b"B", b"\0\0") + message(b"E", bytes(5))
    error = message(b"E", b"C23505\0\0")
    failed = exchange(asks, error, statement="select 1", command="SELECT", sqlstate="23505")
    return Turn(2 * asks + SYNC, error + READY, failed.ended, unanswered=1)


def conversation(rng, length):
    turns = [Turn(struct.pack("!II", 8, 80877103), b"N")] if rng.random() < 0.5 else []
    turns += [Turn(struct.pack("!II", 16, 3 << 16) + b"user\0a\0\0", message(b"R", bytes(8)))]
    turns += [Turn(message(b"p", b"secret\0"), message(b"R", bytes(4)) + message(b"K", bytes(8)) + READY)]
    prepared = {}
    for number in range(length):
        chance = rng.random()
        if chance < 0.2:
            name = b"statement_with_a_long_name_%d" % number
            prepared[name] = rng.choice(_STATEMENTS)
            turns.append(Turn(_parse(name, prepared[name]) + SYNC, message(b"1") + READY))
        elif chance < 0.3:
            turns.append(rng.choice((_batch_that_fails_at_once(), Turn(b"", message(b"A", b"\0\0\0\1news\0\0")))))
        else:
            kinds = (rng.choice((_simple, lambda rng: _batch(rng, prepared))) for _ in range(rng.choice((1, 1, 3))))
            turns.append(pipelined(kind(rng) for kind in kinds))
    return [*turns, Turn(message(b"X"), b"")]
