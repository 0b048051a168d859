"""The seeds, and small bad inputs that the fuzzer made. Each is named after its target."""

import pytest

from tests.fuzz.targets import REFUSED, Targets


@pytest.mark.parametrize("name", Targets.NAMES)
def test_the_seeds_are_sound(tmp_path, name):
    targets = Targets(tmp_path)
    assert getattr(targets, name)(targets.seeds(name)[-1])


@pytest.mark.parametrize("path", sorted(REFUSED.iterdir()), ids=lambda path: path.name)
def test_a_bad_input_is_refused_cleanly(tmp_path, path):
    assert not getattr(Targets(tmp_path), path.name.partition("-")[0])(path.read_bytes())
