"""The layout that inspect names, where the files record none."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard
from tests.support import corpus

LAYERS, EXPERTS = 8, 4


def layout_of(cli, *arguments):
    return cli("inspect", *arguments, "--json").json["layout"]


def weights_of(layers, experts=()):
    modules = [f"self_attn.{x}_proj" for x in "qkvo"]
    modules += [f"mlp.experts.{n}.{x}_proj" for n in experts for x in ("gate", "up", "down")]
    return [f"model.layers.{n}.{module}.weight" for n in layers for module in modules]


def saved_by_ranks(names_by_rank, folder):
    """Take each rank through the steps of dcp.save, whose planner deals out the replicas."""
    planners, plans = [dcp.DefaultSavePlanner() for _ in names_by_rank], []
    writer = dcp.FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(True)
    for planner, names in zip(planners, names_by_rank, strict=True):
        planner.set_up_planner({name: torch.ones(2, 2) for name in names})
        plans.append(writer.prepare_local_plan(planner.create_local_plan()))
    plans, index = planners[0].create_global_plan(plans)
    plans = writer.prepare_global_plan(plans)
    writer.finish(
        index, [writer.write_data(*own).wait() for own in zip(plans, planners, strict=True)]
    )
    return folder


TOWER = [name.replace("model.", "tower.") for name in weights_of(range(2 * LAYERS))]
ALL = range(LAYERS)
HALVES = ALL[:4], ALL[4:]
RUNS = {
    "stages": ("pp=2", [weights_of(ALL[:3]), weights_of(ALL[3:])]),
    "a layer a stage": ("pp=8", [weights_of([n]) for n in ALL]),
    "interleaved": ("pp=2", [weights_of(ALL[::2]), weights_of(ALL[1::2])]),
    "replicated stages": ("pp=2", [weights_of(ALL[:4])] * 2 + [weights_of(ALL[4:])] * 2),
    **{
        word: ("pp=2", [[n.replace("layers", word) for n in weights_of(own)] for own in HALVES])
        for word in ("layer", "block", "h")
    },
    "a tower": ("pp=2", [TOWER + weights_of(ALL[:4]), weights_of(ALL[4:])]),
    "experts": ("ep=2", [weights_of(ALL, [0, 1]), weights_of(ALL, [2, 3])]),
    "an expert a rank": ("ep=4", [weights_of(ALL, [n]) for n in range(EXPERTS)]),
    **{f"{n} replicas": ("one rank", [weights_of(ALL)] * n) for n in (2, 8, 32)},
    **{f"{n} with experts": ("one rank", [weights_of(ALL, range(EXPERTS))] * n) for n in (2, 6)},
}


@pytest.mark.parametrize("run", RUNS)
def test_whole_tensors_as_torch_deals_them(cli, tmp_path, run):
    expected, names_by_rank = RUNS[run]
    assert layout_of(cli, saved_by_ranks(names_by_rank, tmp_path)) == expected


@pytest.mark.parametrize("to", ["dcp", "paddle", "verl", "megatron", "megatron-legacy"])
@pytest.mark.parametrize("sizes", ["ep=2", "pp=2", "pp=2 ep=2", "tp=2 ep=2", "tp=2"])
def test_each_format_shows_the_sizes_that_it_was_cut_for(cli, tmp_path, to, sizes):
    options = dict.fromkeys((size[:2] for size in sizes.split()), 2)
    reshard.convert(corpus.checkpoint("hf-safetensors-moe"), tmp_path, to=to, **options)
    assert layout_of(cli, tmp_path) == sizes


@pytest.mark.parametrize("to", ["dcp", "paddle"])
@pytest.mark.parametrize(("ep", "expected"), [(None, "fsdp=2"), (2, "ep=2 fsdp=2")])
def test_experts_are_told_from_fsdp(cli, tmp_path, to, ep, expected):
    reshard.convert(corpus.checkpoint("hf-safetensors-moe"), tmp_path, to=to, ep=ep, fsdp=2)
    assert layout_of(cli, tmp_path) == expected


def test_rank_files_of_stages(cli, tmp_path):
    for rank, names in enumerate(RUNS["stages"][1]):
        torch.save({name: torch.ones(2, 2) for name in names}, tmp_path / f"rank{rank}.pt")
    entries = [f'[[tensors]]\nmatch = "*.layers.{n}.*"\nat.pp = {int(n >= 3)}' for n in ALL]
    (tmp_path / "layout.toml").write_text("\n".join(["[mesh]\npp = 2", *entries]))
    assert layout_of(cli, tmp_path, "--from-layout", tmp_path / "layout.toml") == "pp=2"


def test_tensor_ranks_show_where_all_matrices_are_square(cli, tmp_path):
    weights = {name: torch.ones(4, 4) for name in weights_of(ALL)}
    torch.save({**weights, "model.norm.weight": torch.ones(4)}, tmp_path / "in.pt")
    cuts = {"*o_proj.weight": 1, "*_proj.weight": 0}
    entries = [f'[[tensors]]\nmatch = "{glob}"\nsplit.tp = {axis}' for glob, axis in cuts.items()]
    (tmp_path / "layout.toml").write_text("\n".join(["[mesh]\ntp = 2", *entries]))
    reshard.convert(tmp_path / "in.pt", tmp_path / "out", to="dcp", layout=tmp_path / "layout.toml")
    assert layout_of(cli, tmp_path / "out") == "tp=2"
