"""No message repeats a password, a hash or a key, however the web configuration is mistyped or misplaced."""

import random
import re

import pytest

from perfbpfd.base.errors import ConfigError
from perfbpfd.outputs.serve.endpoint import check_web
from perfbpfd.probes.config.load import load

# Every secret is made of these letters alone, so that any three of them in a row are a leak.
LEAK = re.compile("[QZXJ]{3}")
PASSWORD = "QZXJQZXJQZ"
HASH = "$2y$10$" + ("ZXJQ" * 14)[:53]
PEM = "-----BEGIN PRIVATE KEY-----\nXJQZXJQZXJQZXJQZ\nJQZXJQZX\n-----END PRIVATE KEY-----"
WEB = f"""\
tls_server_config:
  cert_file: server.pem
  key_file: server.pem
  min_version: TLS12
http_server_config:
  headers:
    X-Token: {PASSWORD}
basic_auth_users:
  prometheus: {HASH}
  grafana: "{HASH}"
"""
SECRETS = [
    PASSWORD,
    HASH,
    PEM,
    "|\n      " + PEM.replace("\n", "\n      "),
    f"user:{PASSWORD}",
    f"user:{HASH}",
    f"{{user:{PASSWORD}}}",
    f"{{{PASSWORD}: 1, {PASSWORD}: 2}}",
    f"[{PASSWORD}]",
    f'"\\{PASSWORD}"',
    f"!{PASSWORD}!{PASSWORD}",
    *(sign + PASSWORD for sign in "*&!%@`|>?'\"=é"),
]


def mistype(text, rng):
    """The text with one slip in it."""
    lines = text.split("\n")
    row = rng.randrange(len(lines))
    line, secret = lines[row], rng.choice(SECRETS)
    key, _, value = line.partition(":")
    indent = " " * (len(line) - len(line.lstrip()))
    column = rng.randrange(len(line) + 1)
    lines[row] = rng.choice(
        [
            f"{key}: {secret}",
            f"{indent}{secret}:{value}",
            f"{indent}{secret}",
            f"{line}\n{line}",
            line.replace(": ", rng.choice([":", ":\xa0", " ", "=", ": - "])),
            rng.choice(["", " ", "\t", "    ", "- ", "# "]) + line.lstrip(),
            line[:column] + line[column + 1 :],
            line[:column] + rng.choice(":#{}[],'\"\n\x01") + line[column:],
            "",
        ]
    )
    return "\n".join(lines)


def messages(path, web_file=None):
    """All that a daemon would say about this configuration."""
    try:
        check_web(load(path, web_file).web)
    except ConfigError as error:
        return str(error)
    return ""


def write(folder, main, web):
    (folder / "server.pem").write_text(PEM)
    (folder / "main.yaml").write_text(main)
    (folder / "web.yml").write_text(web)


def named(folder, web):
    write(folder, "web_config_file: web.yml\n", web)
    return messages(folder / "main.yaml")


def named_in_the_folder(folder, web):
    write(folder, "web_config_file: web.yml\n", web)
    return messages(folder)


def unnamed_in_the_folder(folder, web):
    write(folder, "probes: {}\n", web)
    return messages(folder)


def given_as_the_configuration(folder, web):
    write(folder, "", web)
    return messages(folder / "web.yml")


def pasted_at_the_top(folder, web):
    write(folder, "probes: {}\n" + web, "")
    return messages(folder / "main.yaml")


def pasted_under_probes(folder, web):
    write(folder, "probes:\n  " + web.replace("\n", "\n  "), "")
    return messages(folder / "main.yaml")


def pasted_for_its_path(folder, web):
    write(folder, "web_config_file: |\n  " + web.replace("\n", "\n  "), "")
    return messages(folder / "main.yaml")


def pasted_for_the_flag(folder, web):
    write(folder, "probes: {}\n", "")
    return messages(folder / "main.yaml", web)


@pytest.mark.parametrize(
    "use",
    [
        named,
        named_in_the_folder,
        unnamed_in_the_folder,
        given_as_the_configuration,
        pasted_at_the_top,
        pasted_under_probes,
        pasted_for_its_path,
        pasted_for_the_flag,
    ],
)
def test_no_slip_reveals_a_secret(use, tmp_path):
    for seed in range(300):
        rng = random.Random(seed)
        web = WEB
        for _ in range(rng.randint(1, 3)):
            web = mistype(web, rng)
        assert not LEAK.search(use(tmp_path, web).replace(str(tmp_path), "")), f"seed {seed}:\n{web}"


@pytest.mark.parametrize(
    ("web", "line", "words"),
    [
        (f"basic_auth_users:\n  user:{PASSWORD}", 2, "a plain space after the colon"),
        (f"basic_auth_users:\n  user: {PASSWORD}", 2, "htpasswd -nB"),
        (f"basic_auth_users:\n  user: *{PASSWORD}", 2, "quote a value that starts with *"),
        (f"basic_auth_users:\n  user: !{PASSWORD}", 2, "quote a value that starts with !"),
        (f"basic_auth_users:\n  {PASSWORD}: {HASH}\n  {PASSWORD}: {HASH}", 3, "also on line 2"),
        (f"basic_auth_user: {PASSWORD}", 1, "did you mean basic_auth_users?"),
        (f"tls_server_config:\n  cert_file: server.pem\n  key_file: {PASSWORD}", 3, "key_file names\n  give the path"),
    ],
)
def test_a_slip_still_gets_its_line_and_remedy(web, line, words, tmp_path):
    said = named(tmp_path, web)
    assert said.startswith(f"{tmp_path}/web.yml:{line}: ")
    assert words in said
    assert not LEAK.search(said.replace(str(tmp_path), ""))


def test_an_unusable_certificate_is_named_by_its_option(tmp_path):
    assert "cert_file and key_file for TLS" in named(tmp_path, WEB)


def test_a_section_in_the_wrong_file_is_told_where_it_belongs(tmp_path):
    said = pasted_at_the_top(tmp_path, f"basic_auth_users:\n  user: {HASH}")
    assert "main.yaml:2: basic_auth_users belongs in the web configuration file" in said


def test_an_ordinary_file_is_still_quoted(tmp_path):
    write(tmp_path, "# basic_auth_users go in web.yml\nweb_config_file: web.yml\nlistn: x\n", WEB)
    assert 'unknown key "listn"' in messages(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"key: {PASSWORD}", "both key and key_file are given"),
        (f"cipher_suites: [{PASSWORD}]", "unknown value"),
        (f"curve_preferences: [{PASSWORD}]", "unknown value"),
        (f"client_ca: {PASSWORD}, client_auth_type: RequireAnyClientCert", "certificates would not be checked"),
        (f"client_allowed_sans: [{PASSWORD}]", "certificates would not be checked"),
        ("min_version: TLS13, max_version: TLS12", "min_version is above max_version"),
        ("cipher_suites: [TLS_AES_128_GCM_SHA256], max_version: TLS12", "all of cipher_suites need TLS13"),
    ],
)
def test_options_of_tls_that_cannot_be_honoured_are_refused(tmp_path, options, message):
    said = named(tmp_path, f"tls_server_config: {{cert_file: server.pem, key_file: server.pem, {options}}}")
    assert "web.yml:1: " in said and message in said and PASSWORD not in said
