"""Loads a configuration: a file, a folder of files or a text, with the bundled probes that it includes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from perfbpfd.base import shapes
from perfbpfd.base.errors import NOWHERE, ConfigError, Place, Problem
from perfbpfd.base.shapes import Node, RedactableProblem, Settings
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.probes.config import include, names, yamlfile
from perfbpfd.probes.config.files import note, one_reading, yaml_files
from perfbpfd.probes.config.owners import with_owner_labels
from perfbpfd.probes.config.probe import read_probe
from perfbpfd.probes.config.redaction import redacted, shows_signs_of_secrets
from perfbpfd.probes.config.spec import MAX_PROBES, Config, ProbeSpec
from perfbpfd.probes.config.top_level import TOP_OPTIONS
from perfbpfd.probes.config.web import WEB_OPTIONS, read_web

DEFAULT_PATH = "/etc/perfbpfd"
MAX_FILES = 256

# No further probe is read after so many problems, and no more are listed.
_MOST_PROBLEMS = 200
_SEPARATE_FILE_HINT = "keep TLS and passwords in a file of their own, and name it with web_config_file"


class PartlyRead(ConfigError):
    """A wrong configuration. `config` has what could be read of it, such as `listen`, and must never be applied."""

    def __init__(self, problems: Iterable[Problem], config: Config) -> None:
        super().__init__(problems)
        self.config = config


@dataclass
class _File:
    """One configuration file, parsed as far as was possible."""

    path: str
    raw: bytes = b""
    # None if the file could not be read or parsed.
    root: Node | None = None
    problems: list[Problem] = field(default_factory=list)

    @property
    def entries(self) -> dict[str, Node]:
        """The keys at its top level, and their values."""
        return self.root.value if self.root and isinstance(self.root.value, dict) else {}

    @property
    def may_hold_secrets(self) -> bool:
        """Whether it has signs of a web configuration, or nothing to show that it is a file of probes."""
        return self.entries.keys().isdisjoint(TOP_OPTIONS) or shows_signs_of_secrets(yamlfile.rough_text(self.raw))

    @property
    def seems_cut_short(self) -> bool:
        """Whether it is empty, or has nothing under its `include` and `probes`, and not since that is commented out."""
        sections = [self.entries[name] for name in ("include", "probes") if name in self.entries]
        if self.root is None or any(node.value is not None for node in sections or [self.root]):
            return False
        first_line = min((node.head.line for node in sections), default=1)
        return "#" not in "".join(yamlfile.rough_text(self.raw).splitlines()[first_line - 1 :])


def _parse(path: str, text: str | None = None) -> _File:
    """Parse `text`, or without one the file at `path`."""
    file = _File(path)
    try:
        file.raw = yamlfile.read(path) if text is None else text.encode(errors="surrogatepass")
        file.root = yamlfile.parse(file.raw, path, file.problems)
    except Problem as problem:
        file.problems.append(problem)
    return file


def _yaml_files(path: str) -> list[str]:
    """The file at a path, or those of a folder."""
    try:
        return yaml_files(path) if os.path.isdir(path) else [path]
    except OSError as error:
        raise ConfigError([Problem(f"cannot read it: {error.strerror}", place=Place(path))]) from None


def _top_level_settings(root: Node, problems: list[Problem]) -> Settings:
    """Read one file's top level. The sections of a web configuration get a better answer than "unknown key"."""
    if isinstance(root.value, dict):
        for name in root.value.keys() & WEB_OPTIONS.keys():
            message = f"{name} belongs in the web configuration file"
            problems.append(RedactableProblem(message, _SEPARATE_FILE_HINT, place=root.value[name].head))
        root = replace(root, value={name: node for name, node in root.value.items() if name not in WEB_OPTIONS})
    return shapes.read_record(TOP_OPTIONS, root, problems)


def _merge(roots: list[Node], problems: list[Problem]) -> Settings:
    """The settings of all files together. `include` and `probes` are joined, and nothing else may repeat."""
    included: list[str] = []
    probes: dict[str, Node] = {}
    merged = Settings(NOWHERE, {"include": included, "probes": probes})
    for root in roots:
        settings = _top_level_settings(root, problems)
        included += settings.values.pop("include", ())
        for name, node in settings.values.pop("probes", {}).items():
            first = probes.setdefault(name, node)
            if first is not node:
                hint = f"it is also at {first.head}"
                problems.append(Problem(f'the probe "{name:.60}" is repeated', hint, place=node.head))
        for name, value in settings.values.items():
            if name in merged.places:
                hint = f"it is also at {merged.places[name]}"
                problems.append(RedactableProblem(f"{name} is repeated", hint, place=settings.places[name]))
            merged.values[name] = value
            merged.places[name] = settings.places[name]
    return merged


def _read_probes(settings: Settings, problems: list[Problem]) -> tuple[ProbeSpec, ...]:
    """The included probes, followed by the user's own."""
    own: dict[str, Node] = settings.values["probes"]
    included: dict[str, tuple[Node, Node | None]] = {}
    for name in include.expand_default(settings.values["include"]):
        bundled = include.bundled_nodes(name, problems)
        if (owners := settings.values.get("owner_labels")) is not None:
            bundled = {each: with_owner_labels(node, owners) for each, node in bundled.items()}
        included |= include.with_users_entries(bundled, own)
    nodes = {name: include.override(node, entry) for name, (node, entry) in included.items()}
    nodes |= {name: node for name, node in own.items() if name not in nodes}
    if len(nodes) > MAX_PROBES:
        first_too_many = list(nodes.values())[MAX_PROBES]
        message = f"there are {len(nodes)} probes; the limit is {MAX_PROBES}"
        raise ConfigError([Problem(message, "remove some", place=first_too_many.head)])
    specs = []
    for name, node in nodes.items():
        if len(problems) >= _MOST_PROBLEMS:
            break
        if problem := names.name_problem(name, node.head):
            problems.append(problem)
        if spec := read_probe(name, node, problems):
            if name in included:
                spec = replace(spec, overrides=include.overridden_options(included[name][1]))
            specs.append(spec)
    problems += names.collisions(specs)
    return tuple(specs)


def _named_web_file(files: list[_File]) -> tuple[str | None, Place | None]:
    """The path that `web_config_file` gives, and the line that gives it."""
    for file in files:
        node = file.entries.get("web_config_file")
        if node and isinstance(node.value, str) and "\0" not in node.value:
            return yamlfile.path_beside(node.place, node.value), node.head
    return None, None


def _read_web_file(path: str, named_at: Place | None, problems: list[Problem]) -> WebSpec:
    """Read the web configuration. A path that leads nowhere may be pasted contents, so it is not repeated."""
    note(path)
    if not os.path.exists(path) and (named_at or shows_signs_of_secrets(path)):
        message = "cannot read the web configuration file"
        hint = "give the path of a file, not its contents, and check the path and its permissions"
        problems.append(RedactableProblem(message, hint, place=named_at))
        return WebSpec()
    return read_web(path, problems)


def _without_secrets(problems: list[Problem], files: list[_File]) -> Iterator[Problem]:
    """The same problems, redacted if they lie in a file that may hold secrets."""
    sensitive = {file.path for file in files if file.may_hold_secrets}
    for problem in problems:
        is_sensitive = problem.place is not None and problem.place.file in sensitive
        yield redacted(problem, _SEPARATE_FILE_HINT) if is_sensitive else problem


def _config_error(problems: list[Problem], files: list[_File], config: Config) -> ConfigError:
    """One error that lists each problem once, by file and line."""

    def file_and_line(problem: Problem) -> tuple[str, int]:
        place = problem.place or NOWHERE
        return place.file, place.line

    ordered = sorted(_without_secrets(problems[:_MOST_PROBLEMS], files), key=file_and_line)
    return PartlyRead({str(problem): problem for problem in ordered}.values(), config)


def _build(files: list[_File], web_file: str | None) -> Config:
    web_file, web_named_at = (web_file, None) if web_file else _named_web_file(files)
    if web_file and len(files) > 1:
        # The web configuration may lie in the same folder as the others.
        files = [file for file in files if os.path.realpath(file.path) != os.path.realpath(web_file)] or files
    problems = [problem for file in files for problem in file.problems]
    is_all_empty = all(file.root and file.root.value is None for file in files)
    if empty := [file for file in files if (is_all_empty or file.seems_cut_short) and not file.problems]:
        # This is likelier a full disk or a failed template than a wish to drop probes, their totals or a password.
        hint = "restore or remove it; for a file with no probes, write probes: {}"
        raise ConfigError(Problem("the file is empty or cut short", hint, place=Place(file.path, 1)) for file in empty)

    settings = _merge([file.root for file in files if file.root], problems)
    config = Config(_read_probes(settings, problems), **settings.pick("listen", "event_log", "max_memory"))
    if inventory := settings.values.get("inventory"):
        config = replace(config, inventory=inventory.values.get("enabled", True), **inventory.pick("run_time"))
    if web_file:
        config = replace(config, web=_read_web_file(web_file, web_named_at, problems))
    if problems:
        raise _config_error(problems, files, config)
    return config


@one_reading()
def load_text(text: str, name: str = "<text>", web_file: str | None = None) -> Config:
    """Load a configuration from text, or raise ConfigError with every problem.

    `name` stands for the file in messages, and paths in the text are relative to it.
    """
    return _build([_parse(name, text)], web_file)


@one_reading()
def load(path: str | Path | None = None, web_file: str | None = None) -> Config:
    """Load a file or a folder, or raise ConfigError with every problem.

    With no path, this loads /etc/perfbpfd, or the default set of probes if that folder has no files.
    `web_file` takes the place of the configuration's `web_config_file`.
    """
    is_default, path = path is None, os.fspath(DEFAULT_PATH if path is None else path)
    note(path)
    if is_default and not (os.path.isdir(path) and _yaml_files(path)):
        return load_text("include: [default]", web_file=web_file)
    paths = _yaml_files(path)
    if not 0 < len(paths) <= MAX_FILES:
        message = f"the folder has {len(paths)} *.yaml files; it may have from 1 to {MAX_FILES}"
        raise ConfigError([Problem(message, place=Place(path))])
    return _build([_parse(each) for each in paths], web_file)
