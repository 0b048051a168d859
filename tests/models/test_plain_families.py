"""What single families have that keeps its shape when it is wrong. tests/bridge judges the rest."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

import reshard
from tests.support.corpus import REPORTS
from tests.support.tensors import assert_same, stored
from tests.support.tiny_families import JOB_SIZES, build, saved
from tests.support.tiny_states import assert_equal, rank_tensors

LAYER = "decoder.layers.0."
JOB = {
    **JOB_SIZES,
    "position_embedding_type": "rope",
    "rotary_base": 10000,
    "norm_epsilon": 1e-5,
    "untie_embeddings_and_output_weights": True,
    "swiglu": True,
    "normalization": "RMSNorm",
}
EXPERTS = {"num_experts": 4, "moe_router_topk": 2}
JOBS = {
    "nemotron": {
        "swiglu": False,
        "squared_relu": True,
        "normalization": "LayerNorm",
        "apply_layernorm_1p": True,
        "rotary_percent": 0.5,
    },
    "glm4": {
        "add_qkv_bias": True,
        "rotary_percent": 0.5,
        "rotary_interleaved": True,
        "norm_epsilon": 1.5625e-07,
    },
    "olmoe": EXPERTS
    | {"num_query_groups": 8, "kv_channels": 4, "qk_layernorm": True}
    | {"moe_router_pre_softmax": True},
    "minimax_m2": EXPERTS
    | {"qk_layernorm": True, "rotary_percent": 0.5, "rotary_base": 5000000, "norm_epsilon": 1e-6}
    | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
    "qwen2_moe": EXPERTS
    | {"kv_channels": 4, "add_qkv_bias": True, "norm_epsilon": 1e-6, "moe_layer_freq": [1, 0, 1, 1]}
    | {"moe_ffn_hidden_size": 16, "moe_shared_expert_intermediate_size": 24}
    | {"moe_router_pre_softmax": True},
    "gpt_oss": EXPERTS
    | {"ffn_hidden_size": 32, "swiglu": False, "quick_geglu": True, "add_bias_linear": True}
    | {"glu_linear_offset": 1.0, "activation_func_clamp_value": 7.0, "softmax_type": "learnable"}
    | {"window_size": (4, 0), "window_attn_skip_freq": 2, "rotary_base": 150000}
    | {"position_embedding_type": "yarn", "rotary_scaling_factor": 32.0, "mscale": 1.0}
    | {"yarn_correction_range_round_to_int": False, "mscale_all_dim": 0.0},
}


def as_saved(source, folder, args=None, to="megatron-legacy", **layout):
    """A checkpoint as a job leaves it: with no config, and none of reshard's own records."""
    reshard.convert(source, folder, to=to, **layout)
    (folder / "config.json").unlink()
    for path in folder.rglob("*.pt"):
        values = torch.load(path, weights_only=False)
        kept = {key: value for key, value in values.items() if key not in ("args", "reshard")}
        torch.save(kept | ({"args": Namespace(**args)} if args else {}), path)
    return folder


@pytest.mark.parametrize("family", JOBS)
def test_a_jobs_args_give_a_config_with_the_same_logits(tmp_path, family):
    run = as_saved(saved(family), tmp_path / "run", JOB | JOBS[family], to="megatron")
    reshard.merge(run, tmp_path / "out")
    model, tokens = build(family), torch.arange(3, 19)[None]
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(merged) is type(model)
    torch.testing.assert_close(merged(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(
    ("family", "args"),
    [("gemma", {"apply_layernorm_1p": True}), ("gemma3_text", {"qk_layernorm": True})],
)
def test_no_other_familys_config_is_derived(tmp_path, family, args):
    run = as_saved(saved(family), tmp_path / "run", JOB | args, to="megatron")
    with pytest.raises(reshard.Error, match="Pass --config"):
        reshard.merge(run, tmp_path / "out", names="hf")


@pytest.mark.parametrize(("family", "tp"), [("minimax_m2", 4), ("minimax_m2", 8), ("olmoe", 2)])
def test_norms_of_all_heads_are_joined_without_a_config(tmp_path, family, tp):
    run = as_saved(saved(family), tmp_path / "run", tp=tp)
    joined, weights = reshard.open(run), stored(saved(family))
    for x in "qk":
        norm = joined[f"{LAYER}self_attention.{x}_layernorm.weight"][...]
        assert torch.equal(norm, weights[f"model.layers.0.self_attn.{x}_norm.weight"])


def test_ms_swifts_order_of_olmoes_rows_is_refused(tmp_path):
    run = as_saved(saved("olmoe"), tmp_path / "run", {"tuner_type": "full"}, to="megatron")
    with pytest.raises(reshard.Error, match=r"tuner_type full.*--names keep"):
        reshard.merge(run, tmp_path / "out", config=saved("olmoe"))
    reshard.merge(run, tmp_path / "out", config=saved("olmoe"), names="keep")
    assert reshard.verify(tmp_path / "out", run, names="keep").ok


def test_norms_of_one_head_are_copies_with_one_head_on_each_rank(tmp_path):
    run = as_saved(saved("qwen3"), tmp_path / "run", tp=8)
    assert reshard.open(run)[f"{LAYER}self_attention.q_layernorm.weight"].shape == (8,)


def test_only_a_config_tells_how_ranks_share_norms_of_all_heads(tmp_path):
    source, options = saved("minimax_m2"), {"to": "megatron-legacy", "tp": 4}
    run = as_saved(source, tmp_path / "run", to="megatron")
    with pytest.raises(reshard.Error, match=r"_layernorm.*Pass --config"):
        reshard.convert(run, tmp_path / "out", **options)
    reshard.convert(run, tmp_path / "out", config=source, **options)
    norm = stored(source)["model.layers.0.self_attn.k_norm.weight"]
    ranks, name = rank_tensors(tmp_path / "out"), f"{LAYER}self_attention.k_layernorm.weight"
    held = [ranks[f"mp_rank_0{rank} model {name}"].tolist() for rank in range(4)]
    assert held == [norm[:8].tolist()] * 2 + [norm[8:].tolist()] * 2


def test_experts_with_biases_are_not_cut(tmp_path):
    run = as_saved(saved("gpt_oss"), tmp_path / "run", tp=2)
    name = f"mp_rank_01 model {LAYER}mlp.experts.local_experts.3.linear_fc1.bias"
    bias = stored(saved("gpt_oss"))["model.layers.0.mlp.experts.gate_up_proj_bias"][3]
    assert torch.equal(rank_tensors(run)[name], torch.cat([bias[::2], bias[1::2]]))
    reshard.merge(run, tmp_path / "out", config=saved("gpt_oss"))
    assert_same(tmp_path / "out", saved("gpt_oss"))


def test_mxfp4_goes_straight_to_megatron(tmp_path):
    case = REPORTS / "mxfp4-gpt-oss"
    with pytest.raises(reshard.Error, match="--dequantize"):
        reshard.convert(case / "ckpt", tmp_path / "run", to="megatron")
    reshard.convert(case / "ckpt", tmp_path / "run", to="megatron", dequantize=True)
    reshard.merge(tmp_path / "run", tmp_path / "out")
    assert_same(tmp_path / "out", case / "weights.safetensors")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


def test_fp8_with_the_settings_of_absent_multi_token_layers(tmp_path):
    source, plain = shutil.copytree(saved("minimax_m2"), tmp_path / "in"), {}
    weights = stored(source)
    for name in [n for n in weights if n.endswith(("_proj.weight", "w1.weight", "w2.weight"))]:
        weights[name] = weights[name].to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([n // 16 for n in weights[name].shape], 2.0)
        plain[name] = weights[name].float() * 2
    save_file(weights, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config |= {"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (source / "config.json").write_text(json.dumps(config))
    reshard.convert(source, tmp_path / "run", to="megatron", dequantize=True, ep=2)
    reshard.merge(tmp_path / "run", tmp_path / "out")
    found = {name: tensor.float() for name, tensor in stored(tmp_path / "out").items()}
    assert_equal(found, stored(saved("minimax_m2")) | plain)


def test_rotary_pairs_in_a_part_of_each_head(tmp_path):
    """Rows 0 to 3 of 8 turn. transformers pairs 0 with 1, and such a job 0 with 2."""
    source, name = saved("glm4"), f"{LAYER}self_attention.linear_qkv.bias"
    args = JOB | JOBS["glm4"] | {"rotary_interleaved": False}
    run = as_saved(source, tmp_path / "run", args, to="megatron")
    reshard.convert(source, tmp_path / "like", like=run)
    bias = stored(source)["model.layers.0.self_attn.q_proj.bias"]
    assert torch.equal(reshard.open(tmp_path / "like")[name][:8], bias[[0, 2, 1, 3, 4, 5, 6, 7]])
    reshard.convert(tmp_path / "like", tmp_path / "dcp", to="dcp", names="keep")
    for made in ("like", "dcp"):
        reshard.merge(tmp_path / made, tmp_path / f"{made}-back")
        assert_same(tmp_path / f"{made}-back", source)
    bare = as_saved(source, tmp_path / "bare", tp=2)
    assert torch.equal(reshard.open(bare)[name][:8], bias[:8])
    reshard.merge(bare, tmp_path / "bare-back", config=source)
    assert_same(tmp_path / "bare-back", source)


@pytest.mark.parametrize(
    ("family", "usual", "other"),
    [
        ("glm4", "post_mlp_layernorm", "mlp.post_mlp_layernorm"),
        ("minimax_m2", "k_layernorm", "k_norm"),
    ],
)
def test_ms_swifts_names_are_read_and_written_with_like(tmp_path, family, usual, other):
    run = as_saved(saved(family), tmp_path / "run")
    [path] = run.rglob("*.pt")
    values = torch.load(path)
    values["model"] = {name.replace(usual, other): t for name, t in values["model"].items()}
    torch.save(values, path)
    reshard.merge(run, tmp_path / "back", config=saved(family))
    assert_same(tmp_path / "back", saved(family))
    reshard.convert(saved(family), tmp_path / "like", like=run)
    assert_equal(rank_tensors(tmp_path / "like"), rank_tensors(run))


@pytest.mark.parametrize(
    ("family", "names", "releases", "unable"),
    [
        ("gpt_oss", "megatron", ">=0.15.0", "0.14.0"),
        ("falcon_h1", "megatron", ">=0.18.0", "0.17.0"),
        ("deepseek_v2_lite", "megatron-local", ">=0.11.0,<0.19.0", "0.19.2"),
    ],
)
def test_no_release_is_promised_that_cannot_build_it(tmp_path, family, names, releases, unable):
    options = {"to": "megatron", "names": names}
    report = reshard.convert(saved(family), tmp_path / "any", **options)
    assert report.loading[0] == f"It loads in megatron-core{releases}"
    with pytest.raises(reshard.Error, match="would not load"):
        reshard.convert(saved(family), tmp_path / "out", for_=f"megatron-core=={unable}", **options)


@pytest.mark.parametrize(
    ("family", "needs"),
    [
        ("deepseek_v2_lite", "get_deepseek_decoder_block_spec"),
        ("gemma", "scale the embedding's output"),
        ("olmoe", "one that is made for olmoe"),
    ],
)
def test_the_summary_says_what_the_usual_model_lacks(tmp_path, family, needs):
    """tests/bridge builds each of them so."""
    report = reshard.convert(saved(family), tmp_path / "out", to="megatron")
    assert needs in " ".join(report.loading) and not report.warnings


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_next"])
def test_local_names_that_no_spec_builds_get_a_warning(tmp_path, family):
    local = reshard.convert(saved(family), tmp_path / "a", to="megatron", names="megatron-local")
    assert "only with Transformer Engine" in " ".join(local.warnings)
    assert not reshard.convert(tmp_path / "a", tmp_path / "b", names="megatron").warnings


def test_like_a_live_model_leaves_out_multi_token_layers(tmp_path):
    live = build("qwen3_next").state_dict()
    torch.save(live, tmp_path / "live.pt")
    reshard.convert(saved("qwen3_next"), tmp_path / "run", to="megatron")
    report = reshard.convert(tmp_path / "run", tmp_path / "out.pt", like=tmp_path / "live.pt")
    assert_equal(torch.load(tmp_path / "out.pt"), live)
    assert "mtp.fc.weight" in report.dropped
