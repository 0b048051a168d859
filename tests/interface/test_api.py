"""open, slicing, full() and load."""

import inspect
import pkgutil

import numpy as np
import pytest
import torch

import reshard
from reshard._cli import cli
from tests.support import corpus, dcp
from tests.support.tensors import assert_same, stored

CASE = "dcp-fsdp2-adam-uneven"
SOURCE, WEIGHTS = corpus.checkpoint(CASE), stored(corpus.truth(CASE))
NAME = "model.embed_tokens.weight"
S = np.s_


@pytest.mark.parametrize(
    "index",
    [..., 3, -1, S[2:9], S[:, 1], S[5:2], S[1::3, ::2], S[None, -4:, ..., 2], S[4, 5], S[:9999]],
    ids=str,
)
def test_indexing_as_torch_does(index):
    assert_same({"part": reshard.open(SOURCE)[NAME][index]}, {"part": WEIGHTS[NAME][index]})


@pytest.mark.parametrize("index", [9999, S[::-1], S[0, 0, 0], [0, 1], 0.5], ids=str)
def test_what_is_no_slice(index):
    with pytest.raises(IndexError, match=NAME):
        reshard.open(SOURCE)[NAME][index]


def test_a_read_only_mapping():
    with reshard.open(SOURCE) as weights:
        assert {n: (t.shape, t.dtype) for n, t in weights.items()} == {
            n: (t.shape, t.dtype) for n, t in WEIGHTS.items()
        }
        assert "nothing" not in weights
        with pytest.raises(reshard.Error, match=f"Did you mean {NAME}"):
            weights[NAME[:-1]]
        with pytest.raises(TypeError):
            weights[NAME] = 0


def test_full_casts_and_gives_numpy():
    halves = {name: weight.half() for name, weight in WEIGHTS.items()}
    assert_same(dict(reshard.open(SOURCE).full(dtype=torch.float16, device="cpu")), halves)
    arrays = reshard.open(SOURCE, framework="numpy").full(dtype=np.float16)
    assert_same({name: torch.from_numpy(array) for name, array in arrays}, halves)


def test_a_slice_reads_only_itself(tmp_path):
    weight = torch.rand(4096, 1024)
    weights = reshard.open(dcp.save({"weight": weight}, tmp_path))
    assert torch.equal(weights["weight"][128:256], weight[128:256])
    assert weights._opened.reader.bytes_read < 1.1 * weight[128:256].nbytes


def test_load_fills_in_place_and_casts(tmp_path):
    saved, model = torch.nn.Linear(5, 3), torch.nn.Linear(5, 3, dtype=torch.bfloat16)
    model.weight.data = torch.empty(5, 3, dtype=torch.bfloat16).T
    source = dcp.save({"model": {**saved.state_dict(), "spare": torch.ones(1)}}, tmp_path)
    assert reshard.load(model, source).unused == ("spare",)
    assert_same(dict(model.state_dict()), dict(saved.bfloat16().state_dict()))


@pytest.mark.parametrize("wrong", [{"lost": torch.zeros(1)}, {"lm_head.weight": torch.zeros(1)}])
def test_load_changes_nothing_if_anything_does_not_fit(wrong):
    state = {NAME: torch.zeros_like(WEIGHTS[NAME]), **wrong}
    with pytest.raises(reshard.Error, match="Nothing was loaded"):
        reshard.load(state, SOURCE)
    assert not state[NAME].any()


@pytest.mark.parametrize(
    ("command", "function"),
    [
        *((cli.commands[name], getattr(reshard, name)) for name in ("merge", "convert", "verify")),
        (cli.commands["average"], reshard.average),
        *(
            (cli.commands["delta"].commands[n], getattr(reshard, f"{n}_delta"))
            for n in ("create", "apply")
        ),
    ],
)
def test_keywords_mirror_the_options(command, function):
    options = {parameter.name for parameter in command.params} - {"as_json"}
    assert options == inspect.signature(function).parameters.keys()


def test_nothing_else_looks_public():
    modules = {module.name for module in pkgutil.iter_modules(reshard.__path__)}
    assert {name for name in {*vars(reshard), *modules} if name[0] != "_"} == set(reshard.__all__)
