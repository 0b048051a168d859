"""Checkpoints that the real DeepSpeed saved."""

import shutil

import pytest
import torch

import reshard
from tests.support.corpus import cases, checkpoint, copy_of, truth
from tests.support.dcp import tree_in
from tests.support.tensors import assert_same, stored
from tests.support.torch_files import load_leniently


def widened(tensors):
    """The truth has frozen weights and buffers as float32."""
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("case", cases("deepspeed"))
def test_the_truth(cli, tmp_path, case, is_converted):
    source = checkpoint(case)
    if is_converted:
        cli("convert", source, source := tmp_path / "universal")
        assert cli("inspect", source, "--json").json["format"] == "deepspeed-universal"
    cli("merge", source, tmp_path / "weights", "--names", "keep", "--max-memory", "8KiB")
    assert_same(widened(stored(tmp_path / "weights")), truth(case))
    cli("merge", source, tmp_path / "state", "--names", "keep", "--state", "optimizer")
    assert_same(tmp_path / "state", truth(case, "optimizer"))


def test_frozen_weights_keep_their_dtype():
    weights = reshard.open(checkpoint("deepspeed-zero3-lora"))
    assert {("lora_" in name, weights[name].dtype) for name in weights} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }


def test_groups_and_the_step_reach_torch(tmp_path):
    reshard.convert(checkpoint("deepspeed-zero2-two-groups"), tmp_path / "out.pt")
    optimizer = torch.load(tmp_path / "out.pt")["optimizer"]
    assert "exp_avg" in optimizer["state"]["transformer.wte.weight"]
    reshard.convert(checkpoint("deepspeed-zero2-two-groups"), tmp_path / "dcp", to="dcp")
    optimizer = tree_in(tmp_path / "dcp")["optimizer"]
    assert [group["weight_decay"] for group in optimizer["param_groups"]] == [0.01, 0.0]
    assert all(
        name.endswith("bias") or "ln_" in name for name in optimizer["param_groups"][1]["params"]
    )
    assert {state["step"].item() for state in optimizer["state"].values()} == {2}


def test_the_trainers_folder(cli, tmp_path):
    source = copy_of("deepspeed-zero3-tied-uneven", tmp_path)
    shutil.copy(truth("hf-safetensors"), source / "model.safetensors")
    (source / "trainer_state.json").write_text("{}")
    cli("merge", source, tmp_path / "merged")
    assert_same(tmp_path / "merged", truth("deepspeed-zero3-tied-uneven"))
    assert cli("inspect", source, "--from", "hf", "--json").json["format"] == "hf"
    cli("convert", source, tmp_path / "out")
    assert (tmp_path / "out" / "trainer_state.json").exists()


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("mp_rank_01_model_states.pt", "mp_rank_01_model_states.pt is no part of the save"),
        ("layer_01-model_00-model_states.pt", "model_00-model_states.pt is no part of the save"),
        ("layer_01-seq_00-model_states.pt", "other axes than pipe, data and model"),
        ("offloaded_tensors/rank0/0.tensor.swp", "NVMe offload"),
    ],
)
def test_variants_that_are_refused_by_name(cli, tmp_path, name, variant):
    path = copy_of("deepspeed-zero2-two-groups", tmp_path) / "global_step2" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x")
    source = tmp_path / "deepspeed-zero2-two-groups" / "ckpt"
    assert variant in cli("merge", source, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    ("setting", "variant"),
    [({"partition_count": 7}, "MiCS"), ({"ds_zero_partition_groups": [[0]]}, "AutoEP")],
)
def test_variants_that_only_the_optimizers_files_show(cli, tmp_path, setting, variant):
    source = copy_of("deepspeed-zero2-two-groups", tmp_path)
    for path in source.glob("*/*_optim_states.pt"):
        saved = load_leniently(path)["optimizer_state_dict"]
        kept = {
            key: saved[key] for key in ("base_optimizer_state", "single_partition_of_fp32_groups")
        }
        torch.save({"optimizer_state_dict": kept | setting}, path)
    assert variant in cli("merge", source, tmp_path / "out", status=1).stderr


def test_rank_files_of_two_steps(cli, tmp_path):
    source = copy_of("deepspeed-zero2-two-groups", tmp_path)
    path = source / "global_step2" / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    saved = load_leniently(path)["optimizer_state_dict"]
    kept = {key: saved[key] for key in ("base_optimizer_state", "single_partition_of_fp32_groups")}
    for state in kept["base_optimizer_state"]["state"].values():
        state["step"] += 5
    torch.save({"optimizer_state_dict": kept}, path)
    assert "is of step 7" in cli("merge", source, tmp_path / "out", status=1).stderr


def test_a_name_cannot_place_a_file_outside_the_destination(cli, tmp_path):
    torch.save({"../../../escape.weight": torch.ones(2)}, tmp_path / "in.pt")
    result = cli(
        "convert", tmp_path / "in.pt", tmp_path / "out", "--to", "deepspeed-universal", status=1
    )
    assert "cannot be one" in result.stderr


def test_a_tie_that_shared_params_lacks_shows_in_the_storage(tmp_path):
    case = "deepspeed-zero1-bf16"
    source = copy_of(case, tmp_path)
    [path] = source.rglob("mp_rank_00_model_states.pt")
    states = load_leniently(path)
    assert states["shared_params"]
    torch.save(states | {"shared_params": {}}, path)
    reshard.merge(source, tmp_path / "out", names="keep")
    assert_same(widened(stored(tmp_path / "out")), truth(case))
