"""Folders that verl itself saved: FSDP1's optimizer, adapters, and the trainers' steps."""

import json
import shutil

import pytest
import torch

import reshard
from tests.support import dcp
from tests.support.corpus import checkpoint
from tests.support.releases import RECORDED
from tests.support.tensors import assert_same, comparable, stored, tree_of

SAVED = RECORDED / "verl"


def labelled(name, label):
    tensors = stored(SAVED / f"{name}.safetensors").items()
    return {key.removeprefix(f"{label}."): t for key, t in tensors if key.startswith(f"{label}.")}


def optimizers(folder):
    return {file.name: comparable(torch.load(file)) for file in folder.glob("optim_*")}


def copied(name, folder):
    return shutil.copytree(SAVED / name, folder)


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1-orig", "fsdp1-one", "fsdp1-lora"])
def test_flat_state_is_read_by_weight(name):
    starts = labelled("fsdp1-lora" if "lora" in name else "fsdp1", "started")
    expected = {
        f"{key}.exp_avg": 0.1 * torch.sin(7 * start)
        for key, start in starts.items()
        if ("lora_" in key if "lora" in name else key != "lm_head.weight")
    }
    state = reshard.open(SAVED / name, state="optimizer", include="*.exp_avg")
    torch.testing.assert_close(dict(state.full()), expected)


@pytest.mark.parametrize(
    ("name", "ranks", "real"),
    [
        ("fsdp1", 3, "fsdp1-three"),
        ("fsdp1", 1, "fsdp1-one"),
        ("fsdp1-one", 2, "fsdp1"),
        ("fsdp1-orig", 3, "fsdp1-orig-three"),
        ("fsdp1-lora", 2, "fsdp1-lora"),
    ],
)
def test_a_recut_has_the_state_that_verl_saves_on_those_ranks(tmp_path, name, ranks, real):
    report = reshard.convert(SAVED / name, tmp_path / "out", fsdp=ranks)
    for file in (SAVED / real).glob("optim_*"):
        ours, theirs = torch.load(tmp_path / "out" / file.name), torch.load(file)
        assert ours["param_groups"] == theirs["param_groups"]
        torch.testing.assert_close(ours["state"], theirs["state"])
    assert len(list((SAVED / real).glob("optim_*"))) == ranks
    assert json.loads((tmp_path / "out/fsdp_config.json").read_text())["FSDP_version"] == 1
    advice = "\n".join(report.loading)
    assert "fsdp2" not in advice and ("use_orig_params" in advice) == ("orig" in name)


def test_fsdp1_on_one_rank_loads_plain_tensors(tmp_path):
    reshard.convert(SAVED / "fsdp1", tmp_path / "out", fsdp=1, state="model")
    weights = torch.load(tmp_path / "out/model_world_size_1_rank_0.pt", weights_only=True)
    assert_same(dict(weights), labelled("fsdp1", "loaded"))


def test_like_gives_another_source_flat_state(tmp_path):
    reshard.convert(SAVED / "fsdp1", tmp_path / "dcp", to="dcp")
    reshard.convert(tmp_path / "dcp", tmp_path / "out", like=SAVED / "fsdp1")
    assert optimizers(tmp_path / "out") == optimizers(SAVED / "fsdp1")
    advice = "\n".join(reshard.convert(tmp_path / "dcp", tmp_path / "two", to="verl").loading)
    assert "strategy=fsdp2" in advice and "strategy=fsdp, add --like" in advice


def test_each_weight_of_a_flat_parameter_counts_its_own_steps(tmp_path):
    reshard.convert(SAVED / "fsdp1", tmp_path / "all.pt")
    steps = [
        slots["step"] for slots in torch.load(tmp_path / "all.pt")["optimizer"]["state"].values()
    ]
    assert len({step.data_ptr() for step in steps}) == len(steps) == 26


def test_flat_state_that_no_policy_explains(cli, tmp_path):
    source = copied("fsdp1", tmp_path / "source")
    for file in source.glob("optim_*"):
        saved = torch.load(file)
        saved["state"][0], saved["state"][1] = saved["state"][1], saved["state"][0]
        torch.save(saved, file)
    assert "neither names nor shapes" in cli("convert", source, tmp_path / "out", status=1).stderr
    cli("convert", source, tmp_path / "out", "--state", "model")


def test_a_flat_parameter_cannot_lose_a_weight(cli, tmp_path):
    result = cli("convert", SAVED / "fsdp1", tmp_path / "out", "--exclude", "*norm*", status=1)
    assert "as one flat parameter" in result.stderr


def test_alpha_comes_from_verls_record(tmp_path):
    reshard.convert(SAVED / "fsdp1-lora", tmp_path / "recut", fsdp=3)
    reshard.merge(tmp_path / "recut", tmp_path / "out", lora="fold")
    own = labelled("fsdp1-lora", "loaded")
    module = "model.layers.1.mlp.down_proj"
    base, right, left = (
        own[f"base_model.model.{module}.{part}.weight"]
        for part in ("base_layer", "lora_A.default", "lora_B.default")
    )
    folded = stored(tmp_path / "out")[f"{module}.weight"]
    torch.testing.assert_close(folded, base + 12 / 4 * left @ right)


@pytest.mark.parametrize("name", ["fsdp1-lora", "fsdp2-lora-only"])
def test_the_adapter_gets_pefts_settings(tmp_path, name):
    reshard.merge(SAVED / name, tmp_path / "all", lora="adapter")
    assert json.loads((tmp_path / "all/adapter_config.json").read_text()) == {
        "peft_type": "LORA",
        "r": 4,
        "lora_alpha": 12,
        "task_type": "CAUSAL_LM",
        "target_modules": ["down_proj", "q_proj", "v_proj"],
    }


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"r": 4, "lora_alpha": 0}, "never guessed"),
        ({"r": 4}, "never guessed"),
        ({"r": 8, "lora_alpha": 12}, "the rank 8"),
        (None, "do not record alpha"),
    ],
)
def test_a_record_that_does_not_settle_the_scale(cli, tmp_path, record, words):
    file = copied("fsdp2-lora-only", tmp_path / "source") / "lora_train_meta.json"
    file.write_text(json.dumps(record)) if record else file.unlink()
    result = cli("merge", file.parent, tmp_path / "out", "--lora", "adapter", status=1)
    assert words in result.stderr


@pytest.fixture
def run(tmp_path):
    step = copied("fsdp1", tmp_path / "run/global_step_5/actor").parent
    torch.save({"_num_yielded": 3, "_base_seed": torch.tensor(7)}, step / "data.pt")
    (step.parent / "latest_checkpointed_iteration.txt").write_text("5")
    return step.parent


@pytest.mark.parametrize(
    ("source", "destination", "step"),
    [
        ("", "out", "out/global_step_5"),
        ("", "out/global_step_5", "out/global_step_5"),
        ("global_step_5", "out/global_step_5", "out/global_step_5"),
        ("global_step_5", "out", "out"),
    ],
)
def test_a_recut_keeps_the_step(run, tmp_path, source, destination, step):
    for ranks in (3, 1):
        report = reshard.convert(run / source, tmp_path / destination, fsdp=ranks, overwrite=True)
    assert set(tree_of(tmp_path / step)) == {
        "data.pt",
        "actor/fsdp_config.json",
        "actor/huggingface/config.json",
        *(f"actor/{kind}_world_size_1_rank_0.pt" for kind in ("model", "optim", "extra_state")),
    }
    assert not report.dropped and f"{tmp_path / step}" in report.loading[-1]
    assert reshard.verify(run, tmp_path / destination).ok
    tracker = tmp_path / "out/latest_checkpointed_iteration.txt"
    assert tracker.read_text() == "5" if step != destination else not tracker.exists()


def test_a_role_alone_says_what_is_left_to_do(run, tmp_path):
    old, new = run / "global_step_5", tmp_path / "new/global_step_5"
    copied("fsdp1", old / "critic")
    first, second = (
        "\n".join(reshard.convert(old / role, new / role, fsdp=3).loading)
        for role in ("actor", "critic")
    )
    assert f"resume_from_path={new}\n" in first and f"Copy {old}/data.pt" in first
    assert "Convert the step's critic" in first and "Convert" not in second


def test_each_rank_of_a_supervised_run_gets_a_dataloader_state(tmp_path):
    step = copied("fsdp1", tmp_path / "run/global_step_5")
    for rank in range(2):
        torch.save({"_num_yielded": 3}, step / f"data_{rank}.pt")
    report = reshard.convert(tmp_path / "run", tmp_path / "out", fsdp=3)
    assert torch.load(tmp_path / "out/global_step_5/data_2.pt") == {"_num_yielded": 3}
    assert "repeats or skips" in report.warnings[0] and not report.dropped


def test_for_joins_the_groups_as_verl_has_them(tmp_path):
    reshard.convert(SAVED / "fsdp1", tmp_path / "two", to="megatron")
    for name, wish, count, words in (
        ("apart", (), 2, "does not load this state"),
        ("joined", "torch", 1, "all weights get weight_decay=0.1"),
    ):
        report = reshard.convert(tmp_path / "two", tmp_path / name, to="verl", for_=wish)
        saved = torch.load(tmp_path / name / "optim_world_size_1_rank_0.pt", weights_only=False)[
            "param_groups"
        ]
        assert len(saved) == count and words in " ".join(report.warnings)
        assert ("load_contents=[model,optimizer" in " ".join(report.loading)) == (count == 1)
    parameters = [name for name in reshard.open(SAVED / "fsdp1") if name != "lm_head.weight"]
    assert saved[0]["param_names"] == parameters


def test_for_gives_frozen_weights_their_positions(tmp_path):
    source = checkpoint("deepspeed-zero3-lora")
    reshard.convert(source, tmp_path / "out", to="verl", names="keep", for_="torch")
    saved = torch.load(tmp_path / "out/optim_world_size_1_rank_0.pt", weights_only=False)
    names = saved["param_groups"][0]["param_names"]
    assert any("base_layer" in name for name in names)
    assert [names[at] for at in saved["state"]] == [name for name in names if "lora_" in name]


def test_for_joins_the_groups_for_a_template_too(tmp_path):
    reshard.convert(SAVED / "fsdp1", tmp_path / "two", to="megatron")
    report = reshard.convert(tmp_path / "two", tmp_path / "out", like=SAVED / "fsdp1", for_="torch")
    assert "all weights get weight_decay=0.1" in " ".join(report.warnings)
    for name in ("optim_world_size_2_rank_0.pt", "optim_world_size_2_rank_1.pt"):
        ours, real = torch.load(tmp_path / "out" / name), torch.load(SAVED / "fsdp1" / name)
        assert comparable(ours["state"]) == comparable(real["state"])
        assert [group["weight_decay"] for group in ours["param_groups"]] == [0.1]


@pytest.mark.parametrize(("names", "is_stacked"), [("auto", True), ("keep", False)])
def test_the_summary_says_which_transformers_holds_the_experts_so(tmp_path, names, is_stacked):
    source = checkpoint("hf-safetensors-moe")
    report = reshard.convert(source, tmp_path / "out", to="verl", names=names, dry_run=True)
    assert ("For transformers 4" in " ".join(report.loading)) == is_stacked


@pytest.mark.parametrize("to", ["dcp", "deepspeed-universal"])
def test_alpha_follows_an_adapter_through_another_format(tmp_path, to):
    source, record = SAVED / "fsdp1-lora", "lora_train_meta.json"
    reshard.convert(source, tmp_path / "other", to=to, names="keep")
    reshard.convert(tmp_path / "other", tmp_path / "back", to="verl", names="keep")
    assert (tmp_path / "back" / record).read_bytes() == (source / record).read_bytes()
    reshard.merge(source, tmp_path / "direct", lora="fold")
    reshard.merge(tmp_path / "other", tmp_path / "folded", lora="fold")
    assert_same(stored(tmp_path / "folded"), stored(tmp_path / "direct"))


def test_state_alone_is_not_advised_as_a_model(tmp_path):
    source = checkpoint("verl-fsdp2")
    report = reshard.convert(source, tmp_path / "out", state="optimizer", dry_run=True)
    assert "load_contents=[optimizer,extra]" in " ".join(report.loading)


def numbered(folder):
    """The weights that have state, by their positions."""
    saved = torch.load(next(folder.glob("optim_*_rank_0.pt")), weights_only=False)
    return {at: saved["param_groups"][0]["param_names"][at] for at in saved["state"]}


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("fsdp1-lora", ["deepspeed-universal"]),
        ("fsdp1-lora", ["deepspeed-universal", "dcp"]),
        ("fsdp1", ["megatron", "deepspeed-universal"]),
    ],
)
def test_positions_survive_a_format_that_sorts_the_weights_by_group(tmp_path, name, stops):
    source, names = SAVED / name, "keep" if "lora" in name else "auto"
    for to in (*stops, "verl"):
        wish = "torch" if to == "verl" else ()
        report = reshard.convert(source, source := tmp_path / to, to=to, names=names, for_=wish)
    parameters = [key for key in reshard.open(SAVED / name) if "lm_head" not in key]
    trained = {at: key for at, key in enumerate(parameters) if "lora_" in key or name == "fsdp1"}
    assert numbered(source) == trained
    assert "numbered" not in " ".join(report.warnings)


def test_a_flattened_optimizer_gives_no_order(tmp_path):
    """From many ranks, the index lists the settings of the weights as the ranks shared them."""
    reshard.convert(SAVED / "fsdp1", tmp_path / "nested", to="dcp")
    tree, flat = dcp.tree_in(tmp_path / "nested"), {}
    [group] = tree["optimizer"]["param_groups"]
    for name in sorted(group["params"]):
        flat |= {f"state.{name}.{k}": v for k, v in tree["optimizer"]["state"][name].items()}
        flat |= {f"param_groups.{name}.{k}": v for k, v in group.items() if k != "params"}
    source = dcp.save({"model": tree["model"], "optimizer": flat}, tmp_path / "flat")
    report = reshard.convert(source, tmp_path / "unsure", to="verl")
    assert "numbered in the source's order" in " ".join(report.warnings)
    reshard.convert(source, tmp_path / "out", to="verl", config=tmp_path / "nested")
    assert numbered(tmp_path / "out") == dict(enumerate(group["params"]))


def test_an_order_that_was_lost_is_not_claimed(tmp_path):
    reshard.convert(checkpoint("deepspeed-zero3-lora"), tmp_path / "universal")
    for source, is_lost in (checkpoint("deepspeed-zero3-lora"), 0), (tmp_path / "universal", 1):
        report = reshard.convert(source, tmp_path / "out", to="verl", for_="torch", dry_run=True)
        assert " ".join(report.warnings).count("numbered in the source's order") == is_lost


@pytest.mark.parametrize(
    ("generators", "wish", "is_kept", "contents"),
    [
        ("cpu", (), True, "[model,optimizer]"),
        ("cpu", "torch", False, "[model,optimizer,extra]"),
        ("cpu numpy random", "torch==2.13.0+cpu", True, "[model,optimizer,extra]"),
        ("cpu numpy random cuda", "torch==2.6.0+cu124", True, "[model,optimizer,extra]"),
        ("cpu numpy random npu", "torch==2.6.0+cu124", False, "[model,optimizer,extra]"),
    ],
)
def test_verl_is_spared_rng_state_that_it_fails_on(tmp_path, generators, wish, is_kept, contents):
    source, rng = copied("fsdp1", tmp_path / "in"), dict.fromkeys(generators.split(), 1)
    for rank in range(2):
        torch.save({"rng": rng}, source / f"extra_state_world_size_2_rank_{rank}.pt")
    report = reshard.convert(source, tmp_path / "out", fsdp=3, for_=wish)
    saved = torch.load(tmp_path / "out/extra_state_world_size_3_rank_1.pt")
    assert saved.get("rng") == (rng if is_kept else None)
    assert ("rng.cpu" in report.dropped) != is_kept
    assert f"load_contents={contents}" in " ".join(report.loading)
