"""`convert SRC one.pt` gives the tree that the trainer loads, and what a DST's suffix means."""

import pickle
import re

import numpy
import pytest
import safetensors.numpy
import torch

from tests.support import corpus, dcp
from tests.support.tensors import assert_same, comparable

MODEL = {"_orig_mod.fc.weight": torch.rand(3, 2), "_orig_mod.fc.bias": torch.rand(3)}
WEIGHTS = {name.removeprefix("_orig_mod."): tensor for name, tensor in MODEL.items()}
GROUP = torch.optim.AdamW([torch.ones(1)]).state_dict()["param_groups"][0]
STATE = {
    "state": {
        n: {"step": torch.tensor(2.0), "exp_avg": t + 1, "exp_avg_sq": t + 2}
        for n, t in WEIGHTS.items()
    },
    "param_groups": [GROUP | {"params": list(WEIGHTS)}],
}
TREES = {
    "app": {"app": {"model": MODEL, "optim": STATE, "step": 3}},
    "weights": {"model": MODEL},
    "flat": {**MODEL, "optimizer": STATE, "train_state": {"step": torch.tensor(3)}},
    "composer": {"state": {"model": MODEL, "optimizers": {"AdamW": STATE}}, "rng": [{"seed": 1}]},
    "two models": {"G": MODEL, "D": MODEL, "opt_g": STATE, "opt_d": STATE, "ema": MODEL},
    "values": {
        "model": MODEL,
        "list": [{"a": 1}, torch.ones(2), [], [torch.ones(1)], "text"],
        "empty": {"dict": {}, "list": [], "tuple": (), "tensor": torch.ones(0, 2)},
        "pair": (torch.ones(2), {"b": None}),
        "keys": {1: "one", "a.b": {2, 3}, "bytes": b"\xff"},
    },
}
FOLDERS = [
    index.parent
    for index in sorted((corpus.TESTS / "corpus").glob("dcp-*/ckpt/.metadata"))
    if "safetensors" not in index.parts[-3]  # torch cannot convert that one.
]
TRAINERS = {
    "pytorch-lightning_version": "2.6.6",
    "epoch": 1,
    "callbacks": {
        "EMA{'decay': 0.9}": {"average": {n: t + 5 for n, t in WEIGHTS.items()}},
        "Stop": {},
    },
    "lr_schedulers": [],
    "hyper_parameters": {"width": 3},
}


def loaded(path):
    return comparable(torch.load(path, weights_only=False))


def sharded(folder, tree, side_state):
    dcp.save(tree, folder)
    torch.save(side_state, folder / "meta.pt")
    return folder


@pytest.mark.parametrize(
    "source", [corpus.REPORTS / "dcp-to-one-file/ckpt", *FOLDERS], ids=lambda path: path.parent.name
)
def test_the_corpus_as_torch_converts_it(cli, tmp_path, source):
    cli("convert", source, tmp_path / "one.pt")
    assert loaded(tmp_path / "one.pt") == comparable(dcp.tree_in(source))


@pytest.mark.parametrize("tree", TREES)
def test_each_tree_as_torch_converts_it_and_back(cli, tmp_path, tree):
    source = dcp.save(TREES[tree], tmp_path / "in")
    expected = comparable(dcp.tree_in(source))
    cli("convert", source, tmp_path / "one.pt")
    assert loaded(tmp_path / "one.pt") == expected
    cli("verify", source, tmp_path / "one.pt")
    if tree != "two models":  # Their optimizers do not say which model they belong to.
        cli("convert", tmp_path / "one.pt", tmp_path / "back", "--like", source)
        assert comparable(dcp.tree_in(tmp_path / "back")) == expected


def test_a_list_keeps_its_positions_where_an_empty_dict_was(cli, tmp_path):
    source = dcp.save({"model": MODEL, "list": [{}, {"a": 1}]}, tmp_path / "in")
    cli("convert", source, tmp_path / "one.pt")
    assert torch.load(tmp_path / "one.pt")["list"] == [None, {"a": 1}]


def test_an_index_without_paths_gives_flat_keys(cli, tmp_path):
    source = dcp.save(TREES["app"], tmp_path / "in")
    index = dcp.index_of(source)
    index.planner_data = None
    (source / ".metadata").write_bytes(pickle.dumps(index))
    cli("convert", source, tmp_path / "one.pt")
    assert loaded(tmp_path / "one.pt") == comparable(dcp.tree_in(source))


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_file_that_holds_a_sequence(cli, tmp_path, kind):
    torch.save(kind([WEIGHTS, STATE, 3]), source := tmp_path / "in.pt")
    cli("convert", source, tmp_path / "one.pt")
    assert type(torch.load(tmp_path / "one.pt")) is kind
    assert loaded(tmp_path / "one.pt") == loaded(source)
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", WEIGHTS)


@pytest.mark.parametrize(
    ("option", "expected"), [("--exclude", {"model": MODEL}), ("--include", {"optim": STATE})]
)
def test_a_glob_names_an_optimizer_by_its_container(cli, tmp_path, option, expected):
    source = dcp.save(TREES["app"], tmp_path / "in")
    cli("convert", source, tmp_path / "one.pt", option, "app.optim.*")
    assert loaded(tmp_path / "one.pt") == comparable({"app": expected | {"step": 3}})
    cli("verify", source, tmp_path / "one.pt", option, "app.optim.*")


def test_merge_gives_flat_weights(cli, tmp_path):
    cli("merge", sharded(tmp_path / "in", TREES["app"], TRAINERS), tmp_path / "one.pt")
    assert_same(torch.load(tmp_path / "one.pt"), WEIGHTS)


def test_fabrics_side_state_joins_the_tree(cli, tmp_path):
    tree, side_state = {"model": MODEL, "optimizer": STATE}, {"step": 3, "loader": {0: [1], 1: {}}}
    source = sharded(tmp_path / "in", tree, side_state)
    assert not cli("convert", source, tmp_path / "one.pt", "--json").json["dropped"]
    assert loaded(tmp_path / "one.pt") == comparable(tree | side_state)


@pytest.mark.parametrize("key", ["model", "state_dict"])
def test_the_trainers_folder_becomes_its_file(cli, tmp_path, key):
    tree = {key: MODEL, "optimizer_0": STATE, "optimizer_1": {**STATE, "state": {}}}
    source, one = sharded(tmp_path / "in.ckpt", tree, TRAINERS), tmp_path / "one.ckpt"
    cli("convert", source, one, "--to", "torch")
    optimizers = [tree["optimizer_0"], tree["optimizer_1"]]
    assert loaded(one) == comparable(
        {"state_dict": MODEL, "optimizer_states": optimizers} | TRAINERS
    )
    cli("verify", source, one)


def test_the_trainers_file_becomes_its_folder_again(cli, tmp_path):
    source = sharded(tmp_path / "in.ckpt", {"model": MODEL, "optimizer_0": STATE}, TRAINERS)
    one = tmp_path / "one.pt"
    cli("convert", source, one)
    assert "--like" in cli("convert", one, tmp_path / "plain", "--to", "dcp").stderr
    cli("convert", one, tmp_path / "back.ckpt", "--like", source)
    assert comparable(dcp.tree_in(tmp_path / "back.ckpt")) == comparable(dcp.tree_in(source))
    cli("convert", tmp_path / "back.ckpt", tmp_path / "recut.ckpt", "--fsdp", 2)
    assert loaded(tmp_path / "recut.ckpt/meta.pt") == comparable(TRAINERS)


def test_the_side_state_is_a_file_of_the_source(cli, tmp_path):
    source = sharded(tmp_path / "in", {"model": MODEL}, TRAINERS)
    cli("convert", source, source / "meta.pt", "--overwrite", status=1)
    assert loaded(source / "meta.pt") == comparable(TRAINERS)


@pytest.mark.parametrize(
    ("version", "wrapper"), [("1.5.0", "module."), ("2.0.1", "_forward_module."), ("2.6.6", "")]
)
def test_what_deepspeed_saved_for_the_trainer(cli, tmp_path, version, wrapper):
    case = "deepspeed-stage0"
    [file] = corpus.copy_of(case, tmp_path).rglob("mp_rank_00_model_states.pt")
    states = torch.load(file, weights_only=False)
    weights = dict(states["module"])
    states["module"] = {wrapper + name: tensor for name, tensor in weights.items()}
    values = TRAINERS | {"pytorch-lightning_version": version}
    torch.save(states | values, file)
    cli("convert", file.parent, tmp_path / "one.ckpt", "--to", "torch", "--state", "model")
    tree = torch.load(tmp_path / "one.ckpt")
    assert_same(tree.pop("state_dict"), weights)
    assert tree == {key: values[key] for key in values.keys() - {"callbacks", "lr_schedulers"}}


def test_a_group_in_the_side_state(cli, tmp_path):
    source = sharded(tmp_path / "in", {"model": MODEL}, TRAINERS)
    glob = cli("inspect", source, "--json").json["groups"][1]["include"]
    cli("merge", source, tmp_path / "out", "--include", glob)
    assert_same(tmp_path / "out", {name: tensor + 5 for name, tensor in WEIGHTS.items()})


def test_damaged_side_state(cli, tmp_path):
    source = sharded(tmp_path / "in", TREES["app"], {})
    (source / "meta.pt").write_bytes(b"cut short")
    said = cli("convert", source, tmp_path / "one.pt", status=1).stderr
    assert "meta.pt" in said and "--state model" in said
    cli("convert", source, tmp_path / "one.pt", "--state", "model")
    assert loaded(tmp_path / "one.pt") == comparable({"app": {"model": MODEL}})


@pytest.mark.parametrize(
    ("name", "options", "file"),
    [
        ("x.ckpt", ("--to", "torch"), ""),
        ("x.ckpt", ("--to", "torch", "--fsdp", 1), ""),
        ("x.ckpt", ("--to", "torch", "--fsdp", 2), "rank_00001.pt"),
        ("x.ckpt", (), ".metadata"),
        ("x.ckpt", ("--to", "hf"), "model.safetensors"),
        ("llama-3.1", ("--to", "torch"), "model.pt"),
        ("model.gguf.sft", (), ".metadata"),
    ],
)
def test_a_file_or_a_folder(cli, tmp_path, name, options, file):
    source = dcp.save(TREES["app"], tmp_path / "in")
    said = cli("convert", source, tmp_path / name, *options).stdout
    assert (tmp_path / name / file).is_file()
    assert ("--to torch makes it one file" in said) == (name == "x.ckpt" and not options)
    if file in ("", "model.pt"):
        assert loaded(tmp_path / name / file) == comparable(TREES["app"])


@pytest.mark.parametrize("command", ["merge", "convert"])
@pytest.mark.parametrize(
    "suffix",
    [
        "gguf",
        "GGUF",
        "onnx",
        "h5",
        "msgpack",
        "npz",
        "engine",
        "tflite",
        "mlpackage",
        "nemo",
        "tar",
        "tar.gz",
        "zip",
    ],
)
def test_another_formats_suffix_is_refused(cli, tmp_path, command, suffix):
    source = corpus.checkpoint("hf-safetensors")
    said = cli(command, source, tmp_path / f"model.{suffix}", status=2).stderr
    assert f"model.{suffix}" in said and re.search("reshard merge SRC|Name a folder", said)
    assert not list(tmp_path.iterdir())


def test_the_way_to_a_numpy_archive_and_to_a_pth_tar(cli, tmp_path):
    source, path = dcp.save(TREES["app"], tmp_path / "in"), tmp_path / "model.safetensors"
    said = cli("merge", source, tmp_path / "model.npz", status=2).stderr
    cli("merge", source, path)
    names = {
        "numpy": numpy,
        "safetensors": safetensors,
        "path": path,
        "file": tmp_path / "model.npz",
    }
    eval(re.findall("`(.*?)`", said)[-1], names)
    assert_same({n: torch.tensor(a) for n, a in numpy.load(names["file"]).items()}, WEIGHTS)
    assert ".pth file and rename" in cli("convert", source, tmp_path / "a.pth.tar", status=2).stderr
    cli("convert", source, tmp_path / "a.pth")
    assert loaded((tmp_path / "a.pth").rename(tmp_path / "a.pth.tar")) == comparable(TREES["app"])


@pytest.mark.parametrize(
    ("name", "status", "advice", "better", "options"),
    [
        ("a.ckpt", 0, "The suffix .pt makes it one file", "a.pt", ()),
        ("a.SafeTensors", 2, "end the name in .safetensors", "a.safetensors", ()),
        ("a.pdema", 2, "write a .pdparams file", "a.pdparams", ()),
        (
            "a.index.json",
            2,
            "--max-shard-size",
            "a/model.safetensors.index.json",
            ("--max-shard-size", 9),
        ),
    ],
)
def test_the_way_to_the_file_that_was_meant(cli, tmp_path, name, status, advice, better, options):
    source = dcp.save(TREES["app"], tmp_path / "in")
    said = cli("merge", source, tmp_path / name, status=status)
    assert advice in said.stdout + said.stderr
    cli("merge", source, tmp_path / better.partition("/")[0], *options)
    assert (tmp_path / better).is_file()
    cli("verify", source, tmp_path / better)
