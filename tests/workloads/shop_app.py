"""A web application for gunicorn. Each request asks Redis, PostgreSQL and the resolver, through their own libraries."""

import itertools
import os
import socket

import psycopg2
import redis

cache = redis.Redis(unix_socket_path=os.environ["REDIS_SOCKET"])
database = psycopg2.connect(host="127.0.0.1", user="tester", dbname="template1", sslmode="disable")
database.autocommit = True
numbers = itertools.count()


def application(environ, start_response):
    number = next(numbers)
    cache.pipeline(transaction=False).incr("visits").set("page", "x" * 9000).get("page").execute()
    try:
        socket.getaddrinfo("nowhere.test." if number % 5 == 0 else "stock.test.", 80)
        database.cursor().execute("SELECT %s / %s", (number, number % 4))
        status = "200 OK"
    except (socket.gaierror, psycopg2.DataError):
        status = "500 Internal Server Error"
    start_response(status, [("Content-Type", "text/plain")])
    return iter([b"a body ", b"in pieces" * 500])
