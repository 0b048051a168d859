"""Training goes on as if nothing had happened, in the real FSDP2 and DeepSpeed."""

import json

import pytest

from tests.support.processes import python

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("resuming")]


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    python("-m", "tests.programs.resuming", folder, TORCHDYNAMO_DISABLE="1")
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


@pytest.mark.parametrize(
    "pair",
    [
        *("zero3-to-zero2", "zero3-to-dcp", "zero3-to-verl"),
        *("dcp-to-zero3", "dcp-to-verl"),
        *("zero3-to-native2", "dcp-to-native3"),
        *("verl-to-verl", "verl-to-dcp", "verl-to-zero2"),
    ],
)
def test_the_next_losses_are_those_of_an_unbroken_run(losses, pair):
    unbroken = losses[pair.split("-")[0]]
    assert losses[pair] == pytest.approx(unbroken, rel=1e-5)
    assert losses[f"{pair}-control"] != pytest.approx(unbroken, rel=1e-3)
