"""Mamba's and the gated delta net's fused tensors in Megatron's formats, with no config."""

import json
import math
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support.tensors import assert_same, stored

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

HIDDEN, INNER, STATE, HEADS = 8, 16, 12, 4
MAMBA_CONV = {"x": INNER, "B": STATE, "C": STATE}
DELTA_CONV = {"query": STATE, "key": STATE, "value": INNER}
MAMBA, DELTA = "decoder.layers.0.mixer.", "decoder.layers.1.self_attention."
FUSED = {
    MAMBA + "in_proj.weight": ({"z": INNER, **MAMBA_CONV, "dt": HEADS}, [HIDDEN]),
    MAMBA + "conv1d.weight": (MAMBA_CONV, [1, 4]),
    MAMBA + "conv1d.bias": (MAMBA_CONV, []),
    DELTA + "in_proj.weight": ({**DELTA_CONV, "z": INNER, "beta": HEADS, "alpha": HEADS}, [HIDDEN]),
    DELTA + "conv1d.weight": (DELTA_CONV, [1, 4]),
}
PLAIN = {  # Each with the axis that ranks cut.
    "embedding.word_embeddings.weight": ([256, HIDDEN], 0),
    "decoder.final_norm.weight": ([HIDDEN], None),
    MAMBA + "in_proj.layer_norm_weight": ([HIDDEN], None),
    MAMBA + "D": ([HEADS], 0),
    MAMBA + "norm.weight": ([INNER], 0),
    DELTA + "out_norm.weight": ([INNER // HEADS], None),
    **{mixer + name: ([HEADS], 0) for mixer in (MAMBA, DELTA) for name in ("A_log", "dt_bias")},
    **{mixer + "out_proj.weight": ([HIDDEN, INNER], 1) for mixer in (MAMBA, DELTA)},
}
SLOTS = "param", "exp_avg", "exp_avg_sq"


def make_weights():
    shapes = {name: shape for name, (shape, _) in PLAIN.items()}
    for name, (parts, rest) in FUSED.items():
        shapes |= {f"{name}.{part}": [rows, *rest] for part, rows in parts.items()}
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


WEIGHTS = make_weights()
STATE_KEYS = {
    f"optimizer.state.{slot}.{name}": tensor * (1 + at)
    for at, slot in enumerate(SLOTS)
    for name, tensor in WEIGHTS.items()
}


def save(folder, tensors):
    step = folder / "iter_0000003"
    dcp.save(tensors, checkpoint_id=step, no_dist=True)
    args = Namespace(num_layers=2, mamba_num_groups=2, linear_num_key_heads=4, vocab_size=256)
    optimizer = {
        "optimizer": {"param_groups": [{"step": 3, "lr": 0.1}]},
        "param_state_sharding_type": "fully_reshardable",
    }
    common = {"args": args, "checkpoint_version": 3.0, "iteration": 3, "optimizer": optimizer}
    torch.save(common, step / "common.pt")
    (step / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    (folder / "latest_checkpointed_iteration.txt").write_text("3")
    return folder


def step_of(folder):
    return next(folder.glob("*/.metadata")).parent


def index_of(folder):
    return dcp.FileSystemReader(step_of(folder)).read_metadata().state_dict_metadata


def load(folder):
    sizes = {key: own.size for key, own in index_of(folder).items() if hasattr(own, "size")}
    tensors = {key: torch.empty(size) for key, size in sizes.items()}
    dcp.load(tensors, checkpoint_id=step_of(folder), no_dist=True)
    return tensors


def on_rank(rank, ranks):
    def share(name, axis):
        return WEIGHTS[name] if axis is None else WEIGHTS[name].chunk(ranks, axis)[rank]

    own = {name: share(name, axis) for name, (_, axis) in PLAIN.items()}
    for name, (parts, _) in FUSED.items():
        own[name] = torch.cat([share(f"{name}.{part}", 0) for part in parts])
    return own


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save(tmp_path_factory.mktemp("run"), WEIGHTS | STATE_KEYS)


def test_the_parts_open_as_one_weight(cli, run, tmp_path):
    cli("merge", run, tmp_path / "all.safetensors", "--names", "keep", "--state", "all")
    whole, merged = on_rank(0, 1), stored(tmp_path / "all.safetensors")
    assert_same({name: merged[name] for name in whole}, whole)
    assert all(merged[f"{name}.exp_avg"].equal(2 * tensor) for name, tensor in whole.items())


def test_a_recut_has_the_same_keys_and_a_chunk_for_each_rank(cli, run, tmp_path):
    cli("convert", run, tmp_path / "out", "--tp", 2, "--pp", 2, "--verify")
    assert_same(load(tmp_path / "out"), WEIGHTS | STATE_KEYS)
    index = index_of(tmp_path / "out")
    for key in (f"{MAMBA}in_proj.weight.B", f"optimizer.state.param.{DELTA}conv1d.weight.key"):
        assert [chunk.sizes[0] for chunk in index[key].chunks] == [STATE // 2] * 2
    states = {key.partition("._extra")[0] for key in index if "._extra_state/shard_0_1" in key}
    linear = {mixer + name for mixer in (MAMBA, DELTA) for name in ("in_proj", "out_proj")}
    assert states == linear | {DELTA + "out_norm", "decoder.final_norm", "output_layer"}


def test_flattened_state_has_a_grid_for_each_part(cli, tmp_path):
    tensors = {key: tensor for key, tensor in (WEIGHTS | STATE_KEYS).items() if DELTA not in key}
    run = save(tmp_path / "run", tensors)
    cli("convert", run, tmp_path / "old", "--tp", 2, "--for", "megatron-core==0.12.3")
    grid = index_of(tmp_path / "old")[f"optimizer.state.exp_avg.{MAMBA}conv1d.weight.C"].size
    assert list(grid) == [2, 1, 1, math.prod([STATE // 2, 1, 4])]
    cli("convert", tmp_path / "old", tmp_path / "new", "--for", "megatron-core==0.16.1")
    assert_same(load(tmp_path / "new"), tensors)


def test_each_rank_file_has_its_share_of_every_part(cli, run, tmp_path):
    options = "--to", "megatron-legacy", "--state", "model"
    said = cli("convert", run, tmp_path / "ranks", *options, "--tp", 4, status=1).stderr
    assert "2 groups of Mamba's state evenly. These sizes would work: 1, 2." in said
    cli("convert", run, tmp_path / "ranks", *options, "--tp", 2)
    for rank in range(2):
        path = tmp_path / f"ranks/release/mp_rank_0{rank}/model_optim_rng.pt"
        assert_same(dict(torch.load(path, weights_only=False)["model"]), on_rank(rank, 2))
    for path in (tmp_path / "ranks").rglob("*.pt"):
        torch.save({"model": torch.load(path, weights_only=False)["model"]}, path)
    assert "tp=2 on 2 ranks" in cli("inspect", tmp_path / "ranks").stdout
    cli("convert", tmp_path / "ranks", tmp_path / "back", "--to", "megatron")
    assert_same(load(tmp_path / "back"), WEIGHTS)


def test_a_glob_does_not_change_the_keys_of_the_rest(cli, run, tmp_path):
    cli("convert", run, tmp_path / "out", "--state", "model", "--exclude", "*.A_log")
    rest = {name: tensor for name, tensor in WEIGHTS.items() if not name.endswith("A_log")}
    assert_same(load(tmp_path / "out"), rest)


def test_the_parts_of_another_design_stay_apart(cli, tmp_path):
    other = {name.replace(".alpha", ".f"): tensor for name, tensor in WEIGHTS.items()}
    cli("convert", save(tmp_path / "run", other), tmp_path / "out", "--tp", 2)
    assert_same(load(tmp_path / "out"), other)


def test_state_that_lacks_a_part_is_damage(cli, tmp_path):
    tensors = WEIGHTS | STATE_KEYS
    del tensors[f"optimizer.state.exp_avg.{MAMBA}in_proj.weight.dt"]
    said = cli("convert", save(tmp_path / "run", tensors), tmp_path / "out", status=1).stderr
    assert f"The parts of {MAMBA}in_proj.weight.exp_avg are incomplete" in said
