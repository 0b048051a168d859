"""The conformance cases, whose expected bytes come from Paddle's own engine."""

import json

import pytest

import reshard
from tests.support.corpus import CORPUS
from tests.support.processes import on_paddle_ranks
from tests.support.tensors import assert_same

CASES = {path.parent.name: json.loads(path.read_text()) for path in CORPUS.glob("aoa/*/case.json")}
SHARDED = sorted(name for name in CASES if name.startswith("tp-"))
REFUSED = sorted(name for name in CASES if "error" in CASES[name])
REASONS = {
    "refuse-bias-default-axis": (1, "add axis=0"),
    "refuse-heads-not-divisible": (1, "4 does not divide the 6 query heads"),
    "refuse-many-to-many": (1, "One side must have a single name"),
    "refuse-mixed-dtypes": (1, "Cannot join float32 and float16"),
    "refuse-no-arrow": (2, "Expected an arrow"),
    "refuse-no-axis": (1, "A concat needs an axis"),
    "refuse-placeholder-missing": (1, "w lacks $LAYER_ID"),
    "refuse-reverse-one-way-cast": (1, "dtype= cannot be reversed"),
    "refuse-transpose-on-right": (1, "only left of the arrow"),
    "refuse-uneven-split": (1, "5 along axis 1 does not split into 2 equal parts"),
    "refuse-unknown-attribute": (1, "colour is not an attribute"),
    "refuse-unknown-name": (2, "The source has no b,"),
}


def file_of(case, name):
    return CORPUS / "aoa" / case / name


def options(case):
    return "--rules", file_of(case, "rules.aoa"), *["--reverse"] * CASES[case]["reverse"]


@pytest.mark.parametrize("case", sorted(CASES.keys() - {*SHARDED, *REFUSED}))
def test_whole_tensors(cli, tmp_path, case):
    source, expected = file_of(case, "src.safetensors"), file_of(case, "expected.safetensors")
    cli("merge", source, tmp_path / "out", "--state", "all", *options(case))
    assert_same(tmp_path / "out", expected)
    opened = reshard.open(
        source, state="all", rules=file_of(case, "rules.aoa"), reverse=CASES[case]["reverse"]
    )
    assert_same(dict(opened.full()), expected)


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(cli, tmp_path, case):
    source, rules = file_of(case, "src.safetensors"), file_of(case, "rules.aoa")
    error = cli("merge", source, tmp_path / "out", *options(case), status=1).stderr
    line, reason = REASONS[case]
    assert f"{rules}:{line}:" in error
    assert f"line {line} | {rules.read_text().splitlines()[line - 1]}\n" in error
    assert reason in error
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each case's source, and a checkpoint of zeros that is cut like its result."""
    folder = tmp_path_factory.mktemp("saved")
    cases = (CORPUS / "aoa" / case for case in SHARDED)
    on_paddle_ranks(4, "-m", "tests.programs.paddle_rule_cases", folder, *cases)
    return folder


def cuts(cli, path):
    tensors = cli("inspect", path, "--json").json["tensors"]
    return {
        name: sorted((shard["offset"], shard["shape"]) for shard in tensor["shards"])
        for name, tensor in tensors.items()
    }


@pytest.mark.framework
@pytest.mark.xdist_group("rule cases")
@pytest.mark.parametrize("case", SHARDED)
def test_checkpoints_that_paddle_sharded(cli, saved, tmp_path, case):
    source, like = saved / case / "src", saved / case / "like"
    stored = cuts(cli, source)
    assert all(len(stored[key]) == count for key, (_, count) in CASES[case]["src_shards"].items())
    cli("convert", source, tmp_path / "out", "--like", like, *options(case))
    assert cuts(cli, tmp_path / "out") == cuts(cli, like)
    result = dict(reshard.open(tmp_path / "out", state="all").full())
    assert_same(result, file_of(case, "expected.safetensors"))
