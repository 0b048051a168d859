"""The files of one checkpoint's ranks are no rival checkpoints, whichever trainer named them."""

import pickle
import re
from itertools import product

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support.corpus import REPORTS
from tests.support.tensors import assert_same

WHOLE = {
    f"layers.{layer}.{name}": torch.arange(48.0).view(shape) + 100 * layer + len(name)
    for layer in range(2)
    for name, shape in (("up.weight", (6, 8)), ("norm.weight", (48,)))
}
COMMON = {"embed.weight": torch.ones(5, 8)}
ADAM = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"params": [0]}]}
PADDLE = REPORTS / "paddle-rank-files"


class TensorReference:
    def __init__(self, tid):
        self.tid = tid


def save(tree, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({name: tensor.contiguous() for name, tensor in tree.items()}, path)
    elif path.suffix == ".pdparams":
        path.write_bytes(pickle.dumps({k: v.numpy() for k, v in tree.items()}, protocol=4))
    else:
        torch.save(tree, path)
    return path


def held(tp, pp=None):
    return {
        name: tensor.chunk(2, 1)[tp].clone() if "up" in name else tensor
        for name, tensor in WHOLE.items()
        if pp is None or f"layers.{pp}." in name
    }


def save_ranks(folder, pattern):
    stages = range(2) if "{pp}" in pattern else [None]
    return [
        save(held(tp, pp), folder / pattern.format(tp=tp, pp=pp))
        for tp, pp in product(range(2), stages)
    ]


def layout(folder, mesh):
    """A layout file for a mesh such as `tp = 2 and pp = 2`."""
    axes = [axis.partition(" ")[0] for axis in mesh.split(" and ")]
    cut = next((axis for axis in axes if axis != "pp"), None)
    lines = ["[mesh]", *mesh.split(" and ")]
    for layer in range(2):
        at = [f"at = {{ pp = {layer} }}"] if "pp" in axes else []
        split = [f"split = {{ {cut} = 1 }}"] if cut else []
        lines += ["[[tensors]]", f'match = "layers.{layer}.up.*"', *split, *at]
        lines += ["[[tensors]]", f'match = "layers.{layer}.norm.*"', *at]
    (folder / "layout.toml").write_text("\n".join(lines))
    return folder / "layout.toml"


def follow_advice(cli, source, tmp_path, *options):
    error = cli("merge", source, tmp_path / "out", status=1).stderr
    assert "ranks of one checkpoint" in error and "Pass one" not in error
    mesh = re.search(r"--from-layout FILE, whose \[mesh\] has (.*?)\.", error)[1]
    file = layout(tmp_path, mesh)
    return cli("merge", source, tmp_path / "out", "--from-layout", file, *options)


def test_the_reported_paddle_ranks(cli, tmp_path):
    follow_advice(cli, PADDLE / "ckpt", tmp_path)
    assert_same(tmp_path / "out", PADDLE / "weights.safetensors")
    one = PADDLE / "ckpt/model_state.tp00_pp00.pdparams"
    assert "only one rank of 4" in cli("merge", one, tmp_path / "one").stderr


@pytest.mark.parametrize(
    "pattern",
    [
        "model_state.tp0{tp}_pp0{pp}.pdparams",
        "epoch_0_step_9/mp_0{tp}_sharding_00_pp_0{pp}/model.pdparams",
        "model-rank-{tp}-of-2.safetensors",
        "rank{tp}.pt",
        "rank{tp}.safetensors",
        "model_rank_{tp}.bin",
        "checkpoint_last-model_part-{tp}-shard0.pt",
        "consolidated.0{tp}.safetensors",
        "model/dp_rank_00_tp_rank_0{tp}_pp_rank_0{pp}.pt",
        "model_tp{tp}_pp{pp}.pt",
        "ep0-ba2-rank{tp}.pt",
        "rank_{tp}/model.safetensors",
        "tp_rank_0{tp}_pp_rank_00{pp}/model_weights.ckpt",
        "mp_rank_0{tp}/model_weights.ckpt",
        "shard_{tp}.pt",
        "model-shard-{tp}-of-2.safetensors",
        "model_world_size_2_rank_{tp}.pth",
        "ckpt.rank{tp}",
        "model{tp}-mp2.safetensors",
        "modelRank{tp}.pt",
        "part{tp}.pt",
        "tensor{tp}_pipeline{pp}.pt",
        "model_parallel_{tp}.pt",
        "model_state.moe0{tp}.pdparams",
        "model_r{tp}.pt",
    ],
)
def test_the_advice_for_each_trainers_names_gives_the_model(cli, tmp_path, pattern):
    first, *_ = save_ranks(tmp_path / "run", pattern)
    follow_advice(cli, tmp_path / "run", tmp_path)
    assert_same(tmp_path / "out", WHOLE)
    assert "only one rank of" in cli("merge", first, tmp_path / "one").stderr


@pytest.mark.parametrize("mesh", ["pp = 2 and tp = 2", "tp = 2 and pp = 2", "pp = 2 and x = 2"])
def test_the_mesh_may_have_its_axes_in_any_order(tmp_path, mesh):
    save_ranks(tmp_path / "run", "model_tp{tp}_pp{pp}.pt")
    opened = reshard.open(tmp_path / "run", from_layout=layout(tmp_path, mesh))
    assert_same(dict(opened.full()), WHOLE)


@pytest.mark.parametrize(
    "pattern", ["pytorch_model-stage-0000{stage}-shard-0000{part}.bin", "stage{pp}.pt", "w{pp}.pt"]
)
def test_the_stages_of_a_pipeline(cli, tmp_path, pattern):
    parts = [(0, 1, list(WHOLE)[:2]), (1, 1, list(WHOLE)[2:])]
    if "part" in pattern:
        parts[1:] = [(1, 1, list(WHOLE)[2:3]), (1, 2, list(WHOLE)[3:])]
    for pp, part, names in parts:
        file = pattern.format(pp=pp, stage=pp + 1, part=part)
        save({name: WHOLE[name] for name in names}, tmp_path / "run" / file)
    assert "ranks of one" in cli("merge", tmp_path / "run", tmp_path / "out", status=1).stderr
    cli("merge", tmp_path / "run", tmp_path / "out", "--from-layout", layout(tmp_path, "pp = 2"))
    assert_same(tmp_path / "out", WHOLE)


def test_consolidated_files_without_their_params(cli, tmp_path):
    save_ranks(tmp_path / "run", "consolidated.0{tp}.pth")
    assert "--from-layout" in cli("merge", tmp_path / "run", tmp_path / "out", status=1).stderr
    cli("merge", tmp_path / "run", tmp_path / "out", "--from-layout", layout(tmp_path, "tp = 2"))
    assert_same(tmp_path / "out", WHOLE)


def test_files_that_state_their_rank(cli, tmp_path):
    for tp in range(2):
        save({"model": held(tp), "rank": tp, "world_size": 2}, tmp_path / f"run/save_{tp}.pt")
    follow_advice(cli, tmp_path / "run", tmp_path)
    assert_same(tmp_path / "out", WHOLE)
    alone = (tmp_path / "run/save_1.pt").rename(tmp_path / "last.pt")
    assert "rank 1 of 2" in cli("merge", alone, tmp_path / "one").stderr


@pytest.mark.parametrize(
    "names",
    [
        "step_0.pt step_1.pt",
        "ep0.pt ep1.pt",
        "fold0.pt fold1.pt",
        "cp-0000.ckpt cp-0001.ckpt",
        "seed0.safetensors seed1.safetensors",
        "model_0.pt model_1.pt",
        "stage0.pt stage1.pt",
        "lora_rank8.pt lora_rank16.pt",
        "lora_rank2.safetensors lora_rank3.safetensors",
        "rank4/model.safetensors rank8/model.safetensors",
        "model_dp0.1.pt model_dp0.2.pt",
        "best_rank1.pt best_rank2.pt",
        "rerank_0.pt rerank_1.pt",
        "exp0/model.pt exp1/model.pt",
    ],
)
def test_numbers_that_are_no_ranks(cli, tmp_path, names):
    adapter = {"fc.lora_A.weight": torch.ones(2, 3)}
    first, _ = (save(adapter, tmp_path / "run" / name) for name in names.split())
    assert "Pass one of them" in cli("merge", tmp_path / "run", tmp_path / "out", status=1).stderr
    assert not cli("merge", first, tmp_path / "out.safetensors").stderr
    assert_same(tmp_path / "out.safetensors", adapter)


@pytest.mark.parametrize(
    ("name", "warns"),
    [
        ("model_state.tp01_pp00.pdparams", True),
        ("ep0-ba2-rank0.pt", True),
        ("x-rank-3-of-4.safetensors", True),
        ("rank8.pt", True),
        ("mp_00_sharding_00_pp_01/model.pdparams", True),
        ("x-rank-0-of-1.safetensors", False),
        ("run_tp2_gpu0/model.safetensors", False),
        ("tp2_pp4/model.safetensors", False),
        ("model_fsdp2.pt", False),
    ],
)
def test_one_ranks_file_without_its_siblings(cli, tmp_path, name, warns):
    file = save(held(0), tmp_path / "run" / name)
    for source in (file, file.parent):
        assert ("is one rank's" in cli("verify", source).stderr) == warns


def test_the_ranks_other_files_are_named_and_left(cli, tmp_path):
    run = tmp_path / "run"
    save_ranks(run, "model_tp{tp}_pp0.pt")
    for tp in range(2):
        save(ADAM, run / f"optimizer_tp{tp}_pp0_zo0.pt")
        save({"cpu": torch.get_rng_state()}, run / f"rng_state_{tp}.pth")
        save({"groups": [1]}, run / f"gpus-2_wp-0_tp-{tp}_dp-0_pp-0_zo-0.pt")
    save({"step": 3}, run / "context.pt")
    dropped = follow_advice(cli, run, tmp_path, "--json").json["dropped"]
    assert_same(tmp_path / "out", WHOLE)
    assert {"optimizer_tp1_pp0_zo0.pt", "context.pt"} <= dropped.keys()
    job = "convert", run, tmp_path / "dcp", "--to", "dcp", "--from-layout", tmp_path / "layout.toml"
    assert "Pass --state model" in cli(*job, "--state", "all", status=1).stderr
    assert "optimizer_tp*_pp*_zo*.pt. It is left out" in cli(*job).stderr
    assert not cli(*job, "--state", "model", "--overwrite").stderr
    cli("verify", tmp_path / "dcp", tmp_path / "out")


def test_a_whole_model_beside_each_ranks_optimizer(cli, tmp_path):
    save(WHOLE, tmp_path / "run/last.pt")
    for rank in range(2):
        save(ADAM, tmp_path / f"run/optim_rank{rank}.pt")
        save({"seed": torch.ones(8, dtype=torch.uint8)}, tmp_path / f"run/state_rank{rank}.pt")
    cli("merge", tmp_path / "run", tmp_path / "out")
    assert_same(tmp_path / "out", WHOLE)


@pytest.mark.parametrize("common", ["common.pt", "step9-shared.pt", "model.safetensors"])
@pytest.mark.parametrize("pattern", ["rank{tp}.pt", "rank_{tp}/weights.safetensors"])
def test_a_common_file(cli, tmp_path, common, pattern):
    save_ranks(tmp_path / "run", pattern)
    copied = {name: WHOLE[name] for name in ("layers.0.norm.weight", "layers.0.up.weight")}
    save(COMMON | copied, tmp_path / "run" / common)
    assert f"Taking {common}" in follow_advice(cli, tmp_path / "run", tmp_path).stdout
    assert_same(tmp_path / "out", WHOLE | COMMON)


def test_a_common_file_beside_bare_numbers_keeps_its_values(cli, tmp_path):
    for tp in range(2):
        save({"model": held(tp)}, tmp_path / f"run/{tp}.pt")
    save({**COMMON, "step": torch.tensor(9), "args": {"lr": 0.1}}, tmp_path / "run/common_v2.pt")
    file = layout(tmp_path, "tp = 2")
    cli("convert", tmp_path / "run", tmp_path / "out.pt", "--from-layout", file)
    saved = torch.load(tmp_path / "out.pt")
    assert_same(saved.pop("model"), WHOLE | COMMON)
    assert saved == {"step": 9, "args": {"lr": 0.1}}


def test_other_models_beside_the_ranks_are_not_mixed_in(cli, tmp_path):
    run = tmp_path / "run"
    save_ranks(run, "rank{tp}.pt")
    save({name: -tensor for name, tensor in WHOLE.items()}, run / "merged.pt")
    save({f"model.{name}": tensor for name, tensor in WHOLE.items()}, run / "renamed.pt")
    warnings = follow_advice(cli, run, tmp_path).stderr
    assert "merged.pt is left out" in warnings and "renamed.pt is left out" in warnings
    assert_same(tmp_path / "out", WHOLE)
    other = save(COMMON | {"layers.0.up.weight": torch.ones(6, 8)}, run / "common.pt")
    job = "merge", run, tmp_path / "again", "--from-layout", tmp_path / "layout.toml"
    assert "move it away" in cli(*job, status=1).stderr
    other.write_bytes(other.read_bytes()[:200])
    assert "common.pt" in cli(*job, status=1).stderr
    other.unlink()
    cli(*job)
    assert_same(tmp_path / "again", WHOLE)


def test_the_ranks_of_several_steps_in_one_folder(cli, tmp_path):
    save_ranks(tmp_path / "run", "ep0-ba2-rank{tp}.pt")
    for tp in range(2):
        save({name: -t for name, t in held(tp).items()}, tmp_path / f"run/ep1-ba4-rank{tp}.pt")
    save(COMMON, tmp_path / "run/ep0-ba2-common.pt")
    save({"embed.weight": torch.zeros(5, 8)}, tmp_path / "run/ep1-ba4-common.pt")
    error = cli("merge", tmp_path / "run", tmp_path / "out", status=1).stderr
    first = re.search(r"with --from-layout, such as (.*)\.$", error)[1]
    cli("merge", first, tmp_path / "out", "--from-layout", layout(tmp_path, "tp = 2"))
    assert_same(tmp_path / "out", WHOLE | COMMON)


def test_a_folder_for_each_step(cli, tmp_path):
    for step in (10, 20):
        save_ranks(tmp_path / f"run/step{step}", "rank{tp}.pt")
    options = tmp_path / "out", "--from-layout", layout(tmp_path, "tp = 2")
    error = cli("merge", tmp_path / "run", *options, status=1).stderr
    cli("merge", re.search(r"each of (.*?),", error)[1], *options)
    assert_same(tmp_path / "out", WHOLE)


def test_links_to_the_ranks_and_their_logs_are_no_second_checkpoint(cli, tmp_path):
    for tp, file in enumerate(save_ranks(tmp_path / "run", "ep0-ba2-rank{tp}.pt")):
        file.with_name(f"latest-rank{tp}.pt").symlink_to(file.name)
        file.with_name(f"log.rank{tp}").write_text("loss 0.1")
    follow_advice(cli, tmp_path / "run", tmp_path)
    assert_same(tmp_path / "out", WHOLE)


def test_a_distributed_checkpoint_in_the_folder_of_each_rank(cli, tmp_path):
    for tp, file in enumerate(save_ranks(tmp_path, "{tp}.safetensors")):
        reshard.convert(file, tmp_path / f"run/tp_rank_{tp}", to="dcp")
    error = cli("merge", tmp_path / "run", tmp_path / "out", status=1).stderr
    assert "NEW/tp_rank_0.pt" in error and "Pass one" not in error
    for folder in (tmp_path / "run").iterdir():
        cli("merge", folder, tmp_path / f"new/{folder.name}.pt")
    cli("merge", tmp_path / "new", tmp_path / "out", "--from-layout", layout(tmp_path, "tp = 2"))
    assert_same(tmp_path / "out", WHOLE)


def test_tensors_that_xla_keeps_in_a_file_each(cli, tmp_path):
    for tp in range(2):
        file, tensors = tmp_path / f"run/model/dp_rank_00_tp_rank_0{tp}_pp_rank_00.pt", held(tp)
        save({name: TensorReference(tid) for tid, name in enumerate(tensors)}, file)
        for tid, tensor in enumerate(tensors.values()):
            save(tensor, file.with_suffix(".pt.tensors") / f"tensor_{tid}.pt")
        save(ADAM, tmp_path / "run/optim" / file.name)
    follow_advice(cli, tmp_path / "run", tmp_path)
    assert_same(tmp_path / "out", WHOLE)


def test_a_missing_rank_is_named(cli, tmp_path):
    save_ranks(tmp_path / "run", "model-rank-{tp}-of-3.pt")
    job = "merge", tmp_path / "run", tmp_path / "out"
    assert "model-rank-2-of-3.pt" in cli(*job, status=1).stderr
    error = cli(*job, "--from-layout", layout(tmp_path, "tp = 2"), status=1).stderr
    assert "lacks model-rank-2-of-3.pt" in error


def test_flat_pieces_are_not_sent_to_a_layout_file(cli, tmp_path):
    for rank in range(2):
        save({"fc._flat_param": torch.ones(4)}, tmp_path / f"run/rank{rank}.pt")
    error = cli("merge", tmp_path / "run", tmp_path / "out", status=1).stderr
    assert "_flat_param" in error and "--from-layout" not in error


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("vae.pt", {"decoder.weight": torch.ones(2, 2)}),
        ("model.pt", WHOLE | COMMON),
        ("model.safetensors", {"model.h.0.fused.weight": torch.ones(12, 8)}),
        ("style.pt", {"layers.0.up.lora_A.weight": torch.ones(2, 8)}),
        ("tokens.bin", None),
    ],
)
def test_a_file_that_is_not_the_ranks_common_one(cli, tmp_path, name, tensors):
    save_ranks(tmp_path / "run", "rank{tp}.pt")
    if tensors:
        save(tensors, tmp_path / "run" / name)
    else:
        (tmp_path / "run" / name).write_text("no checkpoint")
    file = layout(tmp_path, "tp = 2")
    job = "merge", tmp_path / "run", tmp_path / "out", "--from-layout", file, "--overwrite"
    warning = cli(*job).stderr
    assert f"{name} is left out" in warning
    assert_same(tmp_path / "out", WHOLE)
    if "give them the first entry of the layout file" in warning:
        file.write_text(f'[[tensors]]\nmatch = "{min(tensors)}"\n{file.read_text()}')
        assert not cli(*job).stderr
        assert_same(tmp_path / "out", WHOLE | tensors)


def test_a_common_file_alone(cli, tmp_path):
    save_ranks(tmp_path / "run", "ckpt.pth.rank{tp}")
    common = save(COMMON, tmp_path / "run/ckpt.pth.master")
    assert f"pass {common.parent} with --from-layout" in cli("verify", common).stderr
    follow_advice(cli, common.parent, tmp_path)
    assert_same(tmp_path / "out", WHOLE | COMMON)


@pytest.mark.parametrize("names", ["b.pt a.pt", "s1.pt s0.pt", "s1.safetensors s0.safetensors"])
def test_the_stated_ranks_give_the_order(cli, tmp_path, names):
    run = tmp_path / "run"
    run.mkdir()
    for tp, name in enumerate(names.split()):
        if name.endswith(".pt"):
            save({"model": held(tp), "meta": {"tp_rank": tp, "tp_size": 4}}, run / name)
        else:
            save_file(held(tp), run / name, {"rank": str(tp), "world_size": "4"})
    assert "ranks of one" in cli("merge", run, tmp_path / "out", status=1).stderr
    job = "merge", run, tmp_path / "out", "--from-layout", layout(tmp_path, "tp = 2")
    assert "a run with 4 ranks" in cli(*job).stderr
    assert_same(tmp_path / "out", WHOLE)
    assert not cli("verify", tmp_path / "out").stderr


@pytest.mark.parametrize(
    ("pattern", "shapes", "are_ranks"),
    [
        ("model_{}.pt", {0: {"fc.weight": (3, 2)}, 1: {"fc.weight": (2, 2)}}, True),
        ("model_{}.pt", {0: {"fc.weight": (8, 2)}, 1: {"fc.weight": (4, 2)}}, False),
        ("rank{}.pt", {1: {"fc.weight": (2, 2)}, 2: {"fc.weight": (2, 2)}}, True),
        ("rank{}.pt", {rank: {"fc.lora_A.weight": (rank, 2)} for rank in (5, 10)}, False),
        ("stage{}.pt", {0: {"a.weight": (2,)}, 1: {"a.weight": (2,), "b.weight": (2,)}}, False),
    ],
)
def test_shapes_tell_ranks_from_rivals(cli, tmp_path, pattern, shapes, are_ranks):
    for number, own in shapes.items():
        tensors = {name: torch.ones(shape) for name, shape in own.items()}
        save(tensors, tmp_path / pattern.format(number))
    assert ("Pass one of them" not in cli("inspect", tmp_path, status=1).stderr) == are_ranks


def test_a_series_that_shows_nothing_is_told_both_ways_on(cli, tmp_path):
    whole = {name: tensor for name, tensor in WHOLE.items() if "up" in name}
    for tp in range(2):
        save({name: held(tp)[name] for name in whole}, tmp_path / f"run/model_{tp}.pt")
    job = "merge", tmp_path / "run", tmp_path / "out"
    assert "ranks, pass --from-layout" in cli(*job, status=1).stderr
    cli(*job, "--from-layout", layout(tmp_path, "tp = 2"))
    assert_same(tmp_path / "out", whole)


def test_parts_from_zero_and_each_ranks_losses_are_no_ranks(cli, tmp_path):
    for at in range(2):
        part = {name: tensor for name, tensor in WHOLE.items() if f"layers.{at}." in name}
        save(part, tmp_path / f"run/weights-0000{at}-of-00002.safetensors")
        save({"losses": torch.ones(3), "step": 3}, tmp_path / f"run/train/rank{at}.pt")
    cli("merge", tmp_path / "run", tmp_path / "out")
    assert_same(tmp_path / "out", WHOLE)


@pytest.mark.parametrize("model", ["model.pt", "model.safetensors"])
def test_a_whole_model_beside_each_ranks_by_products(cli, tmp_path, model):
    save(WHOLE, tmp_path / "run" / model)
    for rank in range(2):
        save({"shadow": [torch.ones(3)]}, tmp_path / f"run/ema_rank{rank}.pt")
        save({"images": torch.ones(3, 3)}, tmp_path / f"run/features_rank{rank}.pt")
    assert not cli("merge", tmp_path / "run", tmp_path / "out").stderr
    assert_same(tmp_path / "out", WHOLE)


def test_an_earlier_merge_beside_the_ranks_is_named(cli, tmp_path):
    save_ranks(tmp_path / "run", "rank{tp}.pt")
    save(WHOLE, tmp_path / "run/last.pt")
    error = cli("merge", tmp_path / "run", tmp_path / "out", status=1).stderr
    cli("merge", re.search(r"If (\S+) is their merge", error)[1], tmp_path / "out")
    assert_same(tmp_path / "out", WHOLE)


@pytest.mark.parametrize("stated", [[(0, 2), (0, 4)], [(4, 16), (8, 16)]])
def test_stated_ranks_of_different_runs(cli, tmp_path, stated):
    for name, (rank, size) in zip(("best", "last"), stated, strict=True):
        model = {"fc.lora_A.weight": torch.ones(rank or 1, 2)}
        save({"model": model, "rank": rank, "world_size": size}, tmp_path / f"{name}.pt")
    assert "Pass one of them" in cli("inspect", tmp_path, status=1).stderr
