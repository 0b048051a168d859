"""docs/python.md against the signatures and the reports."""

import dataclasses
import inspect
import re

import pytest

import reshard
from tests.support import corpus

PAGE = (corpus.TESTS.parent / "docs/python.md").read_text()
PUBLIC = {name: getattr(reshard, name) for name in reshard.__all__}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
ERRORS = {name for name, value in CLASSES.items() if issubclass(value, reshard.Error)}


def rows(heading):
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", PAGE, re.S | re.M)[1]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| `")]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def takers(cell):
    if cell == "all":
        return FUNCTIONS
    return quoted(cell.replace("jobs", "`merge`, `average`, `convert`"))


def default_for(function, cell):
    usual, _, other = cell.partition("; ")
    return quoted(other if function in quoted(other) else usual)[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_is_there_with_its_default(name):
    [call] = (row[0] for row in rows("Functions") if row[0].startswith(f"`{name}("))
    positional = re.findall(r"\w+", call)[1:]
    keywords = {
        keyword: default_for(name, default)
        for words, default, taken_by, _ in rows("Keywords")
        for keyword in quoted(words)
        if name in takers(taken_by)
    }
    parameters = list(inspect.signature(FUNCTIONS[name]).parameters.values())
    assert positional == [parameter.name for parameter in parameters[: len(positional)]]
    rest = parameters[len(positional) :]
    assert keywords == {own.name: repr(own.default).replace("'", '"') for own in rest}


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - ERRORS))
def test_every_field_and_member_is_there(name):
    kind = CLASSES[name]
    members = {member for member in vars(kind) if not member.startswith("_")}
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    assert {word.split("(")[0] for row in rows(name) for word in quoted(row[0])} == members


def test_every_error_is_there():
    assert {quoted(row[0])[0] for row in rows("Errors")} == ERRORS - {"Error"}


def test_json_has_the_fields_of_the_report(cli, tmp_path):
    source, stream = corpus.checkpoint("hf-safetensors"), tmp_path / "stream"
    commands = {
        reshard.Report: ["merge", source, tmp_path / "out"],
        reshard.VerifyReport: ["verify", source],
        reshard.DeltaReport: ["delta", "create", source, source, stream],
    }
    for kind, command in commands.items():
        printed = cli(*command, "--json").json
        assert printed.keys() == {field.name for field in dataclasses.fields(kind)}
