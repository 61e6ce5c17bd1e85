"""sql() and `routes`, on random strings whose right text is known from how they were made."""

import json
import random
import re
from collections import Counter

from tests.support.workloads import run

LITERALS = (
    *("0", "42", "-7", "1.5e-3", ".5", "0x1F", "1_000", "$1", "TRUE", "false", "Null"),
    *("''", "'secret'", "'it''s -- secret'", "'a\\\\'", "E'it\\'s secret'", "x'ff'", "N'é'"),
    *("$$it's secret$$", "$tag$ $$ secret $ta$ $tag$", "$$$$"),
)
# Each is followed by a literal, and is kept as it is.
BEFORE_LITERALS = ("a =", "t1.b2 <>", '"odd 1 \'name" +', "x$1 ||", "été IN (", "(c) -", "BETWEEN", "d IS NOT NULL OR")
SPACES = (" ", "  ", "\n\t", " /* secret /* 1 */ ' */ ", " -- secret'\n")
ROUTES = ["/", "/users/{id}", "/users/me/orders", "/{tenant}/é/{id}", "/static/*", "/users/{id}/*"]


def statement(rng):
    """A statement and its shape."""
    words = [("SELECT", "SELECT")]
    for _ in range(rng.randint(1, 6)):
        words += [(before := rng.choice(BEFORE_LITERALS), before), (rng.choice(LITERALS), "?"), (",", ",")]
    return "".join(rng.choice(SPACES) + text for text, _ in words), " ".join(shape for _, shape in words)


def route_of(path):
    patterns = {route: re.sub(r"\{\w+\}", "[^/]+", route).replace("*", ".*") for route in ROUTES}
    return next((route for route in ROUTES if re.fullmatch(patterns[route], path.partition("?")[0])), "none")


def call_with(target, texts):
    run(target, *(word for text in texts for word in ("text", text)))


def test_a_statement_becomes_its_shape(engine, configure, scrape, target):
    rng = random.Random(29)
    shapes = dict(statement(rng) for _ in range(300))
    shapes |= {
        "a-1, b -1, c+-1, f(-1), 2-1": "a-?, b ?, c+?, f(?), ?-?",
        "SELECT 'never ends": "SELECT ?",
        "SELECT 'it\\'s secret', 1": "SELECT ?…",
        "SELECT E'a'\n'b\\' secret', 1": "SELECT ? ?…",
        "SELECT 1 -- a\r\n, 2 -- b\r, 'c\n secret'": "SELECT ? , ?…",
        "INSERT INTO t VALUES ('" + "secret" * 300 + "', 1)": "INSERT INTO t VALUES (?…",
        "SELECT " + "a" * 300: "SELECT " + "a" * 248 + "…",
        "": "",
    }
    probes = """
        shapes: {uprobe: "TARGET:text", labels: {s: sql(str(arg0))}}
        chosen: {uprobe: "TARGET:text", filter: 'sql(arg0) == "a-?, b ?, c+?, f(?), ?-?"'}
    """
    engine.apply(configure(probes))
    call_with(target, shapes)
    assert scrape().by("shapes_total", "s") == Counter(shapes.values())
    assert scrape().value("chosen_total") == 1


def test_a_path_becomes_the_first_route_that_it_fits(engine, configure, scrape, target):
    rng = random.Random(29)
    segments = ("users", "users", "me", "orders", "static", "é", "7", "", "user", "userss", "x" * 90)
    paths = ["/" + "/".join(rng.choices(segments, k=rng.randrange(5))) + rng.choice(("", "?a=/b")) for _ in range(600)]
    paths += ["", "users/7", "/static" + "/a" * 100]
    label = json.dumps({"value": "str(arg0)", "routes": ROUTES, "default": "none"}, ensure_ascii=False)
    engine.apply(configure(f'p: {{uprobe: "TARGET:text", labels: {{route: {label}}}}}'))
    # Of a path that is too long to be read, only the start is known.
    call_with(target, [*paths, "/users/" + "7" * 2000 + "/orders", "/static/" + "a" * 2000])
    true = Counter([*map(route_of, paths), "none", "/static/*"])
    assert true.keys() == {*ROUTES, "none"}
    assert scrape().by("p_total", "route") == true
