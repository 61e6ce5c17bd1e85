"""The manual page and bash's completion, both made from the definitions of the commands."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from perfbpfd.outputs import cli

_ENDING = r""".SH EXIT STATUS
0 for success, 1 for a failure on this host, and 2 for a wrong configuration or usage.
.SH FILES
.TP
.I /etc/perfbpfd/*.yaml
The configuration.
.TP
.I /run/perfbpfd/control.sock
The socket through which commands reach the daemon.
.TP
.I /usr/share/doc/perfbpfd/
The whole manual.
"""
_COMPLETION = """# bash's completion for perfbpfd. Any other word is completed as the name of a file.
_perfbpfd() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} choices=
    if ((COMP_CWORD == 1)); then
        choices='{commands} --help --version'
    elif [[ $word == -* ]]; then
        case ${{COMP_WORDS[1]}} in
{cases}
        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}}
complete -o default -F _perfbpfd perfbpfd
"""


def _commands() -> dict[str, argparse.ArgumentParser]:
    return {name: cli.command_parser(name) for name in cli.COMMANDS}


def _roff(text: str) -> str:
    """One line of plain text."""
    return r"\&" + " ".join(text.split()).replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")


def _section(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    yield from (f".SS {name}", _roff(parser.description or ""), ".PP")
    yield _roff(parser.format_usage().removeprefix("usage: "))
    for action in parser._actions:
        if action.dest != "help" and action.help:
            value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
            yield from (".TP", ".B " + _roff(f"{', '.join(action.option_strings)} {value}"))
            yield _roff(action.help % vars(action))
    _, *examples = (parser.epilog or "").splitlines()
    yield from (".PP", "Examples:", ".RS", *(f"{_roff(example)}\n.br" for example in examples), ".RE")


def manual_page(version: str, date: str) -> str:
    lines = [f'.TH PERFBPFD 1 {date} "perfbpfd {version}"', ".ad l", ".nh"]
    lines += (".SH NAME", rf"perfbpfd \- {cli.SUMMARY.rstrip('.')}")
    lines += (".SH SYNOPSIS", ".B perfbpfd", r"\fICOMMAND\fR [\fIOPTION\fR]...", ".SH COMMANDS")
    for name, parser in _commands().items():
        lines += _section(name, parser)
    return "\n".join((*lines, _ENDING))


def bash_completion() -> str:
    cases = []
    for name, parser in _commands().items():
        options = " ".join(option for action in parser._actions for option in action.option_strings)
        cases.append(f"            {name}) choices='{options}' ;;")
    return _COMPLETION.format(commands=" ".join(cli.COMMANDS), cases="\n".join(cases))
