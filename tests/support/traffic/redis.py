"""Redis, in both versions of its protocol."""

from tests.support.traffic import Turn, depth, exchange, payload, pipelined

FIELDS = ("command", "result")
_DECOYS = b"*1\r\n$4\r\nPING\r\n-ERR decoy\r\n"
_COMMANDS = ("GET", "set", "Ping", "LRANGE", "JSON.SET", "GEORADIUSBYMEMBER_RO", "hgetall", "CLIENT", "PUBLISH")


def _string(content, kind=b"$"):
    return b"%s%d\r\n%s\r\n" % (kind, len(content), content)


def _array(*strings, kind=b"*"):
    return b"%s%d\r\n" % (kind, len(strings)) + b"".join(map(_string, strings))


def _item(rng, levels=3):
    kind = rng.choice("$$$+:_#,(=n**%~|m" if levels else "$+:n")
    if kind in "$=":
        return _string(payload(rng, _DECOYS), kind.encode())
    if kind in "*%~|":
        count = rng.randrange(4)
        items = (_item(rng, levels - 1) for _ in range({"%": 2 * count, "|": 2 * count + 1}.get(kind, count)))
        return b"%s%d\r\n" % (kind.encode(), count) + b"".join(items)
    # An error inside an array is no error of the command, and only a subscriber gets messages unasked.
    others = {"n": rng.choice((b"$-1\r\n", b"*-1\r\n")), "m": _array(b"message", b"a", b"b"), "_": b"_\r\n"}
    return others.get(kind) or rng.choice((kind.encode() + b"12\r\n", b"*1\r\n-ERR inner\r\n"))


def _one(rng, may_be_inline=True):
    name, arguments = rng.choice(_COMMANDS), [payload(rng, _DECOYS) for _ in range(rng.randrange(3))]
    is_inline = may_be_inline and rng.random() < 0.1
    asks = name.encode() + rng.choice((b"\r\n", b" a b\n")) if is_inline else _array(name.encode(), *arguments)
    chance = rng.random()
    if chance < 0.1:
        return exchange(asks, b"-ERR unknown command 'x'\r\n", command="UNKNOWN", result="error")
    if chance < 0.25:
        error = rng.choice((b"-ERR\r\n", b"-ERR unknown subcommand\r\n", _string(b"SYNTAX no", b"!")))
        return exchange(asks, error, command=name.upper(), result="error")
    turn = exchange(asks, _item(rng), command=name.upper(), result="ok")
    push = _array(b"invalidate", b"key", kind=b">") if chance > 0.9 else b""
    return turn._replace(answers=push + turn.answers)


def _subscription(rng):
    kind, prefix = rng.choice((b"*", b">")), rng.choice(("", "p", "s"))

    def change(name, counts):
        receipts = [b"%s3\r\n%s%s:%d\r\n" % (kind, _string(name.encode()), _string(b"news"), n) for n in counts]
        turn = exchange(_array(name.encode(), b"news", b"sport"), receipts[0], command=name.upper(), result="ok")
        return turn._replace(answers=b"".join(receipts))

    message = _array(f"{prefix}message".encode(), b"news", payload(rng, _DECOYS), kind=kind)
    ping = exchange(_array(b"PING"), _array(b"pong", b""), command="PING", result="ok")
    listening = Turn(b"", message * 2), ping._replace(answers=message + ping.answers)
    return [change(f"{prefix}subscribe", (1, 2)), *listening, change(f"{prefix}unsubscribe", (1, 0))]


def conversation(rng, length):
    turns = [_one(rng, may_be_inline=False)]
    for _ in range(length):
        turns += _subscription(rng) if rng.random() < 0.15 else [pipelined(_one(rng) for _ in range(depth(rng)))]
    return turns
