"""HTTP/1."""

from tests.support.traffic import Turn, depth, exchange, payload, pipelined

FIELDS = ("method", "path", "status")
_DECOYS = b"GET /decoy HTTP/1.1\r\n\r\nHTTP/1.1 500 Decoy\r\nContent-Length: 0\r\n\r\n0\r\n\r\n"
_HEADERS = (
    *(b"Host: shop", b"Content-Type: text/plain", b"Content-Language: en", b"Connection: keep-alive", b"TE: trailers"),
    *(b"X-Content-Length: 99", b"Content-Length-Hint: 5", b"c:1", b"ETag: 1", b"Expect-CT: no", b"Transfer-Id: 3"),
    b"Cookie: " + b"content-length: 7 " * 40,
)


def _spelt(rng, name):
    return rng.choice((name, name.lower(), name.upper())) + rng.choice((b": ", b":", b":  \t"))


def _message(rng, first_line, framing, has_body=True, more=()):
    """A message's head and its body."""
    content, headers, body = payload(rng, _DECOYS), [*rng.sample(_HEADERS, rng.randint(0, 5)), *more], b""
    if framing == "length":
        headers.append(_spelt(rng, b"Content-Length") + b"%d" % len(content))
        body = content
    elif framing == "chunks":
        headers.append(_spelt(rng, b"Transfer-Encoding") + b"chunked")
        for chunk in filter(None, (content, payload(rng, _DECOYS))):
            body += rng.choice((b"%x", b"%X", b"0%x;name=1")) % len(chunk) + b"\r\n" + chunk + b"\r\n"
        body += b"0\r\n" + rng.choice((b"", b"Content-Length: 4\r\nSum: 1\r\n")) + b"\r\n"
    rng.shuffle(headers)
    newline = rng.choice((b"\r\n", b"\r\n", b"\n"))
    return newline.join((first_line, *headers, b"", b"")), body if has_body else b""


def _request(rng, method, framing, more=()):
    path = "/" + "".join(rng.choices("abc/%20é-", k=rng.choice((0, 3, 7, 8, 40, 120))))
    target = rng.choice(("", "", "http://user:word@shop:80")) + path + rng.choice(("", "?", "?key=secret&to=/a?b" * 9))
    return path, *_message(rng, f"{method} {target} HTTP/1.{rng.randrange(2)}".encode(), framing, more=more)


def _response(rng, method):
    status = rng.choice((200, 200, 201, 204, 304, 404, 503))
    has_body = method != "HEAD" and status not in (204, 304)
    framing = rng.choice(("length", "chunks") if has_body else ("length", "chunks", None))
    hints = rng.choice((b"", b"", b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"))
    return status, hints + b"".join(
        _message(rng, b"HTTP/1.1 %d%s" % (status, rng.choice((b" OK", b""))), framing, has_body)
    )


def _one(rng):
    method = rng.choice(("GET", "GET", "HEAD", "POST", "PROPFIND", "VERSION-CONTROL"))
    path, head, body = _request(rng, method, rng.choice((None, None, "length", "chunks")))
    status, response = _response(rng, method)
    return exchange(head + body, response, method=method, path=path, status=status)


def _with_continue(rng):
    path, head, body = _request(rng, "PUT", "chunks", more=[b"Expect: 100-continue"])
    (status, response), go_on = _response(rng, "PUT"), b"HTTP/1.1 100 Continue\r\n\r\n"
    whole = exchange(head + body, go_on + response, method="PUT", path=path, status=status)
    return [Turn(head, go_on), Turn(body, response, whole.ended)]


def conversation(rng, length):
    proxies = (b"PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n", b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c" + bytes(12))
    turns = [Turn(rng.choice((b"", *proxies)), b"")]
    for _ in range(length):
        turns += _with_continue(rng) if rng.random() < 0.1 else [pipelined(_one(rng) for _ in range(depth(rng)))]
    return turns
