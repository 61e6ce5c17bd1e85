"""The manual and the schema say what the product does."""

import json
import re

import jsonschema
import pytest
import yaml

from perfbpfd.outputs.cli import COMMANDS, main
from perfbpfd.outputs.export.books import BOOKS
from perfbpfd.probes import catalog
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.config.measure import OPTIONS as MEASURE_OPTIONS
from perfbpfd.probes.config.probe import OPTIONS
from perfbpfd.probes.config.terms import KNOWN_TERMS
from perfbpfd.probes.config.top_level import TOP_OPTIONS, json_schema
from perfbpfd.probes.config.web import read_web
from perfbpfd.probes.decoders import decoders
from tests.support.daemon import ROOT
from tests.support.objects import copy_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(kind.strip(), text, id=f"{page.name}-{n}")
    for page in PAGES
    for n, (kind, text) in enumerate(re.findall(r"^```yaml(.*)\n((?s:.*?))^```", page.read_text(), re.MULTILINE))
]
FILES = [
    pytest.param("", path.read_text(), id=path.name)
    for path in (*catalog.bundled().values(), *ROOT.glob("examples/*.yaml"))
]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A folder with the examples and their objects, and a file of ebpf_exporter's."""
    folder = tmp_path_factory.mktemp("examples")
    copy_examples(folder)
    for name in ("biolatency", "xdp"):
        (folder / f"{name}.yaml").write_text(f"metrics: {{counters: [{{name: {name}_total, help: Hits}}]}}")
        (folder / f"{name}.bpf.o").touch()
    return folder


@pytest.fixture(scope="module")
def schema():
    """A validator for the schema, as an editor gets it. Checking the schema itself is slow, so that is done once."""
    printed = json.loads(json.dumps(json_schema()))
    validator = jsonschema.validators.validator_for(printed)
    validator.check_schema(printed)
    return validator(printed)


@pytest.mark.parametrize(("kind", "text"), BLOCKS + FILES)
def test_every_yaml_block_is_valid(kind, text, tmp_path, examples, schema):
    data = yaml.safe_load(text)
    if kind == "web":
        for name in re.findall(r"_file: (\S+)", text):
            (tmp_path / name).touch()
        (tmp_path / "web.yml").write_text(text)
        read_web(str(tmp_path / "web.yml"), problems := [])
        assert problems == []
    elif kind == "prometheus":
        assert data
    else:
        assert load_text(text, str(examples / "block.yaml"))
        schema.validate(data)


@pytest.mark.parametrize(
    "wrong", ["{listn: x}", "{probes: {p: {kprob: f}}}", "{probes: {p: {sum: {unit: bytes}}}}", "{include: [x]}"]
)
def test_the_schema_refuses_what_the_validator_does(wrong, schema):
    with pytest.raises(jsonschema.ValidationError):
        schema.validate(yaml.safe_load(wrong))


def test_every_option_term_and_book_is_documented():
    reference = "".join((ROOT / "docs" / page).read_text() for page in ("configuration.md", "expressions.md"))
    names = {
        *TOP_OPTIONS,
        *OPTIONS,
        *MEASURE_OPTIONS,
        *decoders(),
        *(name for name in KNOWN_TERMS if name[:3] != "arg"),
    }
    assert {name for name in names if not re.search(rf"`{name}\b", reference)} == set()
    metrics = (ROOT / "docs" / "metrics.md").read_text()
    assert [name for name, _ in BOOKS.values() if f"perfbpfd_probe_{name}" not in metrics] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"perfbpfd {command}" in capsys.readouterr().out.partition("examples:")[2]
