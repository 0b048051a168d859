"""`make name-table` makes the shipped table and record from each server's newest release."""

import shutil
import sys

import pytest

from reshard._consumers.profiles import consumer_named
from reshard._core import toml
from tests.support import releases
from tests.support.vllm import APART
from tools import name_tables


def read(folder):
    return {path.name: toml.loads(path.read_text()) for path in folder.glob("*.toml")}


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_release_that_is_new_gets_its_table_and_its_profile(name, tmp_path, monkeypatch):
    consumer = consumer_named(name)
    release, [last] = consumer.newest, consumer.profiles[-1].accepts["name_table"]
    shipped, record = read(name_tables.FOLDER)[f"{last}.toml"], f"{name}/{release}.json"
    recorded = (releases.RECORDED / record).read_text()
    path = [*name_tables.installed(name, release), *([APART] if name == "vllm" else [])]
    found = name_tables.probe(name, sys.executable, path)

    # With no tables, and an older `newest`, the release is one that reshard has yet to learn.
    profiles = shutil.copytree(name_tables._PROFILES, tmp_path / "profiles")
    file = profiles / f"{name}.toml"
    file.write_text(file.read_text().replace(f'newest = "{release}"', 'newest = "0.1"'))
    monkeypatch.setattr(name_tables, "_PROFILES", profiles)
    monkeypatch.setattr(name_tables, "FOLDER", tmp_path)
    monkeypatch.setattr(releases, "RECORDED", tmp_path)
    name_tables.update(name, release, found["models"])

    assert read(tmp_path) == {f"{name}-{release}.toml": shipped}
    assert (tmp_path / record).read_text() == recorded
    updated = read(profiles)[file.name]
    assert updated["newest"] == updated["profiles"][-1]["since"] == release
    assert len(updated["profiles"]) == len(consumer.profiles) + 1
    assert updated["profiles"][-1]["accepts"]["name_table"] == [f"{name}-{release}"]
