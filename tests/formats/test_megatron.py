"""What Megatron-LM itself saved is the judge of both readers and both writers."""

import json
import shutil

import pytest
import torch

import reshard
from tests.support import dcp
from tests.support.corpus import CORPUS, cases, checkpoint, truth
from tests.support.tensors import assert_same, stored
from tests.support.torch_files import load_leniently

WITH_OPTIMIZER = cases("megatron-dist-optim")
LEGACY = {
    "megatron-legacy-llama-tp2pp2": ("--tp", 2, "--pp", 2),
    "megatron-legacy-qwen2-vpp-tied": ("--pp", 2, "--vpp", 2),
}


def config(case):
    return "--config", CORPUS / case / "config.json"


def step_folder(folder):
    [found] = [path for path in folder.iterdir() if path.is_dir()]
    return found


@pytest.mark.parametrize("memory", ["256MiB", "4KiB"])
@pytest.mark.parametrize("case", cases("megatron"))
def test_weights(cli, tmp_path, case, memory):
    cli("merge", checkpoint(case), tmp_path, *config(case), "--max-memory", memory)
    assert_same(tmp_path, truth(case))


@pytest.mark.parametrize("case", WITH_OPTIMIZER)
def test_optimizer_state(cli, tmp_path, case):
    cli("merge", checkpoint(case), tmp_path, "--state", "optimizer")
    assert_same(tmp_path, truth(case, "optimizer"))


@pytest.mark.parametrize("is_from_megatron", [False, True])
@pytest.mark.parametrize("case", LEGACY)
def test_legacy_rank_files_hold_what_megatrons_own_do(cli, tmp_path, case, is_from_megatron):
    out, options = tmp_path / "out", ("--to", "megatron-legacy", *LEGACY[case])
    if is_from_megatron:
        cli("convert", checkpoint(case), tmp_path / "dist", "--to", "megatron")
        cli("convert", tmp_path / "dist", out, *options)
    else:
        cli(
            "convert",
            truth(case),
            out,
            *config(case),
            *options,
            "--names",
            "megatron-local",
            "--vocab-multiple",
            8,
        )
    ours, theirs = step_folder(out), step_folder(checkpoint(case))
    assert sorted(p.name for p in ours.iterdir()) == sorted(p.name for p in theirs.iterdir())
    for rank in theirs.iterdir():
        actual, expected = (
            load_leniently(f / rank.name / "model_optim_rng.pt") for f in (ours, theirs)
        )
        chunks = [key for key in expected if key.startswith("model")]
        assert chunks == [key for key in actual if key.startswith("model")]
        for chunk in chunks:
            wanted = {
                key: tensor.clone() for key, tensor in expected[chunk].items() if tensor is not None
            }
            for key in wanted.keys() & {"embedding.word_embeddings.weight", "output_layer.weight"}:
                first = int(rank.name.split("_")[2]) * len(wanted[key])
                wanted[key][101 - first :] = 0
                actual[chunk][key][101 - first :] = 0
            assert_same(dict(actual[chunk]), wanted)


@pytest.mark.parametrize("case", cases("megatron-dist"))
def test_torch_dist_stays_as_megatron_wrote_it(cli, tmp_path, case):
    cli("convert", checkpoint(case), tmp_path)
    ours, theirs = step_folder(tmp_path), step_folder(checkpoint(case))
    assert (ours.name, (tmp_path / "latest_checkpointed_iteration.txt").read_text()) == (
        theirs.name,
        "1",
    )
    options = "--json", "--from", "dcp"
    keys = [cli("inspect", side, *options).json for side in (ours, theirs)]
    assert set(keys[1]["values"]) - set(keys[0]["values"]) <= {"common_state/shard_0_1"}
    assert keys[0]["tensors"].keys() == keys[1]["tensors"].keys()
    assert_same(*(dict(reshard.open(side, state="all").full()) for side in (ours, theirs)))


@pytest.mark.parametrize("case", ["megatron-dist-llama-tp2pp2", "megatron-dist-qwen3moe-ep2"])
def test_torch_dist_from_scratch_has_megatrons_keys(cli, tmp_path, case):
    cli(
        "convert",
        truth(case),
        tmp_path,
        *config(case),
        "--to",
        "megatron",
        "--names",
        "megatron-local",
    )
    ours, theirs = (
        dcp.index_of(step_folder(side)).state_dict_metadata for side in (tmp_path, checkpoint(case))
    )
    assert {key for key in theirs if not key.startswith(("rng_", "rerun_"))} <= ours.keys()
    assert all("_extra_state" in key for key in ours.keys() - theirs.keys())
    assert "decoder.final_layernorm._extra_state/shard_0_1" in ours


@pytest.mark.parametrize("case", WITH_OPTIMIZER)
def test_optimizer_state_at_another_layout(cli, tmp_path, case):
    cli("convert", checkpoint(case), tmp_path / "four", "--tp", 4, "--pp", 2)
    cli("merge", tmp_path / "four", tmp_path / "out", "--state", "all")
    assert_same(tmp_path / "out", stored(truth(case)) | stored(truth(case, "optimizer")))
    args = load_leniently(step_folder(tmp_path / "four") / "common.pt")["args"]
    assert (args.tensor_model_parallel_size, args.padded_vocab_size) == (4, 64)


def with_args(folder, case="megatron-dist-llama-tp2pp2", **changes):
    """A copy with no config near it."""
    source = shutil.copytree(checkpoint(case), folder / "run" / "ckpt")
    common = load_leniently(step_folder(source) / "common.pt")
    plain = {
        k: v for k, v in vars(common["args"]).items() if isinstance(v, int | float | str | None)
    }
    common = {
        "args": type(common["args"])(**plain | changes),
        "iteration": 1,
        "checkpoint_version": 3.0,
    }
    torch.save(common, step_folder(source) / "common.pt")
    return source


@pytest.mark.parametrize("case", ["megatron-dist-llama-tp2pp2", "megatron-dist-qwen3moe-ep2"])
def test_the_config_is_derived_from_args(cli, tmp_path, case):
    cli("merge", with_args(tmp_path, case, vocab_size=101), tmp_path / "out")
    assert_same(tmp_path / "out", truth(case))
    derived, true = (
        json.loads((f / "config.json").read_text()) for f in (tmp_path / "out", CORPUS / case)
    )
    assert {key: derived[key] for key in true} == true


def test_a_value_that_args_lack_is_named(cli, tmp_path):
    error = cli("merge", with_args(tmp_path), tmp_path / "out", "--names", "hf", status=1).stderr
    assert "vocab_size" in error and "--config" in error


@pytest.mark.parametrize(
    "setting", ["layernorm_zero_centered_gamma", "apply_layernorm_1p", "attention_output_gate"]
)
def test_settings_that_change_the_rows_are_refused(cli, tmp_path, setting):
    source, case = with_args(tmp_path, **{setting: True}), "megatron-dist-llama-tp2pp2"
    assert setting in cli("merge", source, tmp_path / "out", *config(case), status=1).stderr
    cli("convert", source, tmp_path / "legacy", "--to", "megatron-legacy", "--state", "model")
    assert (
        setting
        in cli("merge", tmp_path / "legacy", tmp_path / "out", *config(case), status=1).stderr
    )


def test_an_interleaved_rotary_embedding_is_reordered(cli, tmp_path):
    case = "megatron-dist-llama-tp2pp2"
    cli("merge", with_args(tmp_path, rotary_interleaved=True), tmp_path / "out", *config(case))
    expected = stored(truth(case))
    for name in [name for name in expected if "q_proj" in name or "k_proj" in name]:
        expected[name] = expected[name].view(-1, 4, 32)[:, [0, 2, 1, 3]].flatten(0, 1)
    assert_same(tmp_path / "out", expected)


def test_a_config_with_other_heads_is_refused(cli, tmp_path):
    case = "megatron-dist-llama-tp2pp2"
    values = json.loads(config(case)[1].read_text())
    values |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    (tmp_path / "other.json").write_text(json.dumps(values))
    result = cli(
        "merge", checkpoint(case), tmp_path / "out", "--config", tmp_path / "other.json", status=1
    )
    assert "num_attention_heads is 4" in result.stderr


def test_overwriting_spares_the_other_steps_of_a_run(cli, tmp_path):
    case = "megatron-legacy-llama-tp2pp2"
    run = shutil.copytree(checkpoint(case), tmp_path / "run")
    shutil.copytree(run / "iter_0000001", run / "iter_0000000")
    command = "convert", truth(case), run, *config(case), "--to", "megatron"
    assert "--overwrite" in cli(*command, status=1).stderr
    cli(*command, "--overwrite")
    assert sorted(path.name for path in run.iterdir() if path.is_dir()) == [
        "iter_0000000",
        "iter_0000001",
        "release",
    ]
