"""Gated attention, the gated delta net with its norm minus one, and Megatron's paired layers."""

import json
import re
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import tiny_states as states
from tests.support.tensors import assert_same, stored

NORM = "model.layers.0.linear_attn.norm.weight"
OUT_NORM = "decoder.layers.0.self_attention.out_norm.weight"
PAIRED = "megatron-core==0.21"


def variant(folder, family, tensors=None, **settings):
    """The family's model with other tensors or settings. None removes a setting."""
    folder.mkdir()
    config = json.loads((states.published(family) / "config.json").read_text()) | settings
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    save_file(tensors or states.weights_of(family), folder / "model.safetensors", {"format": "pt"})
    return folder


def with_small_norm(folder, dtype):
    weights = {name: t.to(dtype) for name, t in states.weights_of("qwen3_5_text").items()}
    weights[NORM] = torch.linspace(-0.013, 0.37, 8).to(dtype)
    return variant(folder, "qwen3_5_text", weights), weights


def assert_verifies(one, other):
    assert reshard.verify(one, other).ok
    assert reshard.verify(other, one).ok


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_norm_is_widened_where_minus_one_would_round(tmp_path, dtype):
    source, weights = with_small_norm(tmp_path / "hf", dtype)
    reshard.convert(source, tmp_path / "run", to="megatron")
    assert_same(
        {NORM: reshard.open(tmp_path / "run")[OUT_NORM][...]}, {NORM: weights[NORM].float() - 1}
    )
    reshard.merge(tmp_path / "run", tmp_path / "back")
    assert_same(stored(tmp_path / "back"), weights)
    assert_verifies(source, tmp_path / "run")


def test_verify_accepts_the_rounding_of_minus_one_and_no_more(tmp_path):
    source, weights = with_small_norm(tmp_path / "hf", torch.float32)
    assert not torch.equal(weights[NORM] - 1 + 1, weights[NORM])
    reshard.convert(source, tmp_path / "run", to="megatron")
    assert_verifies(source, tmp_path / "run")
    other = variant(tmp_path / "other", "qwen3_5_text", weights | {NORM: weights[NORM] + 1e-6})
    assert list(reshard.verify(tmp_path / "run", other).differences) == [NORM]
    assert list(reshard.verify(other, tmp_path / "run").differences) == [OUT_NORM]


def test_16_bits_that_are_asked_for_round_as_bridge_does(tmp_path):
    source, weights = with_small_norm(tmp_path / "hf", torch.bfloat16)
    reshard.convert(source, tmp_path / "run", to="megatron", dtype="bf16")
    reshard.convert(source, tmp_path / "like", like=tmp_path / "run")
    for name in ("run", "like"):
        assert_same({NORM: reshard.open(tmp_path / name)[OUT_NORM][...]}, {NORM: weights[NORM] - 1})
    reshard.merge(tmp_path / "run", tmp_path / "back")
    assert_same(stored(tmp_path / "back"), weights | {NORM: weights[NORM] - 1 + 1})
    assert_verifies(source, tmp_path / "run")


def test_ranks_must_share_the_key_heads(tmp_path):
    source = variant(tmp_path / "hf", "qwen3_next", linear_num_key_heads=2, linear_key_head_dim=8)
    with pytest.raises(reshard.Error, match=r"2 key heads of the gated delta net.*1, 2\."):
        reshard.convert(source, tmp_path / "out", to="megatron-legacy", tp=4)
    reshard.convert(source, tmp_path / "out", to="megatron-legacy", tp=2)
    assert_verifies(source, tmp_path / "out")


def test_a_published_config_gives_the_kinds_by_an_interval(tmp_path):
    source = variant(tmp_path / "hf", "qwen3_next", layer_types=None, full_attention_interval=2)
    reshard.convert(source, tmp_path / "out", to="megatron")
    assert_verifies(states.published("qwen3_next"), tmp_path / "out")


def test_packed_multi_token_experts_come_back_as_the_folder_of_config_has_them(tmp_path):
    weights, experts = dict(states.weights_of("qwen3_5_moe")), "mtp.layers.0.mlp.experts."
    gate, up, down = (
        torch.stack([weights.pop(f"{experts}{n}.{part}_proj.weight") for n in range(4)])
        for part in ("gate", "up", "down")
    )
    weights |= {f"{experts}gate_up_proj": torch.cat([gate, up], 1), f"{experts}down_proj": down}
    source = variant(tmp_path / "hf", "qwen3_5_moe", weights)
    reshard.convert(source, tmp_path / "run", to="megatron")
    assert_verifies(source, tmp_path / "run")
    reshard.merge(tmp_path / "run", tmp_path / "packed", config=source)
    assert_same(stored(tmp_path / "packed"), weights)
    reshard.merge(tmp_path / "run", tmp_path / "apart")
    assert_same(stored(tmp_path / "apart"), states.weights_of("qwen3_5_moe"))


def test_paired_layers_are_written_for_their_release_and_then_stay(cli, tmp_path):
    source, plain, paired = states.published("qwen3_5"), tmp_path / "plain", tmp_path / "paired"
    assert f"--for {PAIRED}" in cli("convert", source, plain, "--to", "megatron").stdout
    told = cli("convert", source, paired, "--to", "megatron", "--for", PAIRED).stdout
    assert "layer pattern G-*-G-*-" in told
    names = set(reshard.open(paired))
    assert "language_model.decoder.layers.7.mlp.linear_fc2.weight" in names
    assert "language_model.mtp.layers.0.mtp_model_layer.layers.1.mlp.linear_fc2.weight" in names
    reshard.convert(paired, tmp_path / "ranks", to="megatron-legacy", names="megatron", pp=2)
    reshard.convert(source, tmp_path / "like", like=paired)
    assert set(reshard.open(tmp_path / "ranks")) == set(reshard.open(tmp_path / "like")) == names
    assert_verifies(plain, tmp_path / "ranks")
    assert_verifies(source, paired)


def test_a_run_takes_the_other_form_by_way_of_dcp(tmp_path):
    family, plain, paired = "qwen3_5_text", tmp_path / "plain", tmp_path / "paired"
    reshard.convert(states.trained(family), plain, to="megatron")
    reshard.convert(states.trained(family), paired, to="megatron", for_=PAIRED)
    with pytest.raises(reshard.Error, match="--to dcp --names keep first"):
        reshard.convert(plain, tmp_path / "out", like=paired)
    reshard.convert(plain, tmp_path / "dcp", to="dcp", names="keep")
    reshard.convert(tmp_path / "dcp", tmp_path / "out", like=paired)
    assert reshard.verify(tmp_path / "out", paired, state="all").ok


def trained(tmp_path, family, **changes):
    """A run of Megatron-LM, with its args and no config."""
    run = tmp_path / "run"
    reshard.convert(states.published(family), run, to="megatron")
    (run / "config.json").unlink()
    args = vars(torch.load(run / "release/common.pt", weights_only=False)["args"])
    args = {name: value for name, value in args.items() if not name.startswith("reshard")} | {
        "vocab_size": 101,
        "untie_embeddings_and_output_weights": True,
        "bf16": True,
        "qk_layernorm": True,
        "rotary_percent": 0.25,
        "linear_attention_freq": 2,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 12,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 8,
    }
    common = {"iteration": 0, "checkpoint_version": 3.0, "args": Namespace(**args | changes)}
    torch.save(common, run / "release/common.pt")
    return run


@pytest.mark.parametrize(
    ("family", "args"),
    [
        ("qwen3_next", {"moe_shared_expert_gate": True}),
        ("qwen3_5_text", {"linear_attention_freq": [1, 0, 1, 0]}),
    ],
)
def test_args_give_the_config(tmp_path, family, args):
    from transformers import AutoModelForCausalLM

    reshard.merge(trained(tmp_path, family, **args), tmp_path / "out")
    assert_same(stored(tmp_path / "out"), states.weights_of(family))
    found, expected = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.arange(9)[None])
        for folder in (tmp_path / "out", states.published(family))
    )
    assert torch.equal(found.logits, expected.logits)


def test_a_config_with_other_key_heads_is_refused(tmp_path):
    """Its shapes are the same, and its rows would be in another order."""
    run, changes = (
        trained(tmp_path, "qwen3_next"),
        {"linear_num_key_heads": 2, "linear_key_head_dim": 8},
    )
    other = variant(tmp_path / "other", "qwen3_next", **changes)
    with pytest.raises(reshard.Error, match=re.escape("linear_num_key_heads is 2 there, but 4")):
        reshard.merge(run, tmp_path / "out", config=other)
    states.assert_merges("qwen3_next", run, tmp_path, with_state=False)


def test_ms_swifts_save_keeps_its_names(tmp_path):
    run, config = trained(tmp_path, "qwen3_next", tuner_type="full"), states.published("qwen3_next")
    with pytest.raises(reshard.Error, match=r"tuner_type.*--names keep"):
        reshard.merge(run, tmp_path / "out", config=config)
    reshard.merge(run, tmp_path / "out", config=config, names="keep")
    assert OUT_NORM in stored(tmp_path / "out")


def test_slimes_wrapped_module_is_read_and_written(tmp_path):
    """Its delta net has transformers' names and values, and is whole on each rank."""
    source, weights = states.published("qwen3_next"), states.weights_of("qwen3_next")
    reshard.convert(source, tmp_path / "run", to="megatron")
    own = dict(reshard.open(tmp_path / "run").full())
    for layer in (0, 2):
        new, old = f"decoder.layers.{layer}.self_attention.", f"model.layers.{layer}."
        own = {name: tensor for name, tensor in own.items() if not name.startswith(new)}
        wrapped = (n for n in weights if n.startswith((f"{old}linear_attn.", f"{old}input_")))
        own |= {name.replace(old, new): weights[name] for name in wrapped}
    torch.save(own, tmp_path / "slime.pt")
    slime, options = tmp_path / "slime", {"to": "megatron-legacy", "names": "keep", "tp": 2}
    reshard.convert(tmp_path / "slime.pt", slime, config=source, **options)
    reshard.merge(slime, tmp_path / "back")
    assert_same(stored(tmp_path / "back"), weights)
    reshard.convert(source, tmp_path / "like", like=slime)
    assert reshard.verify(tmp_path / "like", slime, names="keep").ok


def test_the_summary_says_what_the_job_needs(cli, tmp_path):
    source, options = states.published("qwen3_5_text"), ("--to", "megatron", "--for")
    refused = cli("convert", source, tmp_path / "out", *options, "megatron-core==0.15", status=1)
    assert "came with 0.16" in refused.stderr
    options += ("megatron-core==0.16", "--exclude", "mtp.*")
    assert "mtp_num_layers=null" in cli("convert", source, tmp_path / "out", *options).stdout
