"""A small Flask application. Run as a script, it serves itself requests until its input ends."""

import select
import sys

from flask import Flask, jsonify, render_template_string, request

app = Flask(__name__)
PAGE = "<ul>{% for item in items %}<li>{{ item.name | title }}: {{ item.price }}</li>{% endfor %}</ul>"


def price(number):
    return sum(number * step % 7 for step in range(200))


def items():
    return [{"name": f"item {number}", "price": price(number)} for number in range(int(request.args["count"]))]


@app.get("/page")
def page():
    return render_template_string(PAGE, items=items())


@app.get("/json")
def as_json():
    return jsonify(items())


if __name__ == "__main__":
    client = app.test_client()
    while not select.select([sys.stdin], [], [], 0)[0]:
        client.get("/page?count=20")
        client.get("/json?count=20")
