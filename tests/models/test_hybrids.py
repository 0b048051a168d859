"""Nemotron-H and Falcon-H1: their configs, and the args and stages of Megatron's hybrid stack."""

import json
from argparse import Namespace

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file

import reshard
from tests.support.megatron import step_folder
from tests.support.tensors import assert_same, stored
from tests.support.tiny_families import JOB_SIZES, build, saved
from tests.support.tiny_states import rank_tensors
from tests.support.torch_files import load_leniently

FAMILY, PATTERN = "nemotron_h", "ME*-EM"
TO_RANKS = "--to", "megatron-legacy"
SPEC = ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"]
JOB = {  # What a Megatron-LM job for the tiny model has, apart from its pattern.
    **JOB_SIZES,
    "num_layers": 6,
    "mamba_num_heads": 8,
    "mamba_head_dim": 6,
    "mamba_num_groups": 4,
    "mamba_state_dim": 5,
    "num_experts": 4,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 12,
    "moe_shared_expert_intermediate_size": 20,
    "moe_latent_size": 16,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_topk_scaling_factor": 2.5,
    "mtp_num_layers": 1,
    "position_embedding_type": "none",
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-5,
    "swiglu": False,
    "squared_relu": True,
    "untie_embeddings_and_output_weights": True,
    "spec": SPEC,
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
}


def edited(source, folder, tensors=None, without=(), **settings):
    folder.mkdir()
    config = json.loads((source / "config.json").read_text()) | settings
    config = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or stored(source), folder / "model.safetensors", {"format": "pt"})
    return folder


def trained(folder, to, **args):
    """The tiny model as a job with these args saves it, with no config."""
    reshard.convert(saved(FAMILY), folder, to=to, tp=2, pp=2)
    (folder / "config.json").unlink()
    for path in folder.rglob("*.pt"):
        own = {key: value for key, value in load_leniently(path).items() if key != "reshard"}
        torch.save(own | {"args": Namespace(**JOB | args)}, path)
    return folder


def args_in(folder):
    return vars(load_leniently(min(step_folder(folder).rglob("*.pt")))["args"])


def assert_computes_as(folder, model):
    tokens = torch.arange(3, 15)[None]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(
    "args",
    [
        {
            "hybrid_layer_pattern": "ME*|-EM/*E/*E",
            "mtp_num_layers": 2,
            "mtp_use_repeated_layer": True,
        },
        {"hybrid_override_pattern": PATTERN, "mtp_hybrid_override_pattern": "*E"},
    ],
)
def test_rank_files_need_no_config(cli, tmp_path, args):
    said = cli("merge", trained(tmp_path / "run", "megatron-legacy", **args), tmp_path / "out")
    assert "unchecked" not in said.stderr
    assert_same(tmp_path / "out", saved(FAMILY))
    assert_computes_as(tmp_path / "out", build(FAMILY))
    assert json.loads((tmp_path / "out/config.json").read_text())["num_nextn_predict_layers"] == 1


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"hybrid_layer_pattern": "ME*-EG/*E"}, "another hybrid_override_pattern"),
        ({"moe_router_score_function": "softmax"}, "another router"),
        ({"position_embedding_type": "rope"}, "another position_embedding_type"),
        ({"squared_relu": False}, "squared_relu"),
    ],
)
def test_other_hybrids_get_no_config(cli, tmp_path, args, cause):
    run = trained(tmp_path / "run", "megatron", **{"hybrid_layer_pattern": f"{PATTERN}/*E"} | args)
    assert cause in cli("merge", run, tmp_path / "out", "--names", "hf", status=1).stderr


def test_a_config_with_other_groups_is_refused(cli, tmp_path):
    run = trained(tmp_path / "run", "megatron", hybrid_layer_pattern=f"{PATTERN}/*E")
    other = edited(saved(FAMILY), tmp_path / "other", n_groups=2, ssm_state_size=10)
    said = cli("merge", run, tmp_path / "out", "--config", other, status=1).stderr
    assert "mamba_num_groups is 2 there, but 4 in Megatron's args" in said
    cli("merge", run, tmp_path / "out", "--config", saved(FAMILY))


def test_new_args_are_those_of_the_job(cli, tmp_path):
    said = cli("convert", saved(FAMILY), tmp_path / "out", "--to", "megatron", "--tp", 2).stdout
    args = args_in(tmp_path / "out")
    stated = {name: value for name, value in args.items() if name in JOB}
    assert stated.items() <= (JOB | {"pipeline_model_parallel_size": 1}).items()
    assert {"mamba_num_groups", "moe_latent_size", "squared_relu"} <= stated.keys()
    assert (args["hybrid_layer_pattern"], args["moe_layer_freq"]) == (f"{PATTERN}/*E", 1)
    assert f"layer pattern {PATTERN}" in said and "--transformer-impl" not in said
    assert "It loads in megatron-core>=0.16.0" in said


def test_virtual_stages_are_in_the_pattern(cli, tmp_path):
    command = "convert", saved(FAMILY), tmp_path / "out", *TO_RANKS, "--pp", 2, "--vpp", 3, "--for"
    assert "virtual from 0.17 on" in cli(*command, "megatron-core==0.16.1", status=1).stderr
    said = cli(*command, "megatron-core==0.17.1").stdout
    assert "--hybrid-layer-pattern 'M|E|*|-|E|M/*E'" in said
    assert args_in(tmp_path / "out")["num_layers_per_virtual_pipeline_stage"] is None
    assert reshard.verify(tmp_path / "out", saved(FAMILY)).ok


def test_stages_follow_the_sources_pattern(cli, tmp_path):
    run = trained(tmp_path / "run", "megatron", hybrid_layer_pattern="M|E*-EM/*E")
    cli("convert", run, tmp_path / "same", *TO_RANKS, "--tp", 2, "--pp", 2)
    first = [key for key in rank_tensors(tmp_path / "same") if key.startswith("mp_rank_00_000")]
    assert {key.split(".")[2] for key in first if "decoder" in key} == {"0"}
    for stages, pattern in ((3, "ME|*-|EM/*E"), (1, "ME*-EM/*E")):
        cli("convert", run, tmp_path / pattern[:3], "--pp", stages)
        assert args_in(tmp_path / pattern[:3])["hybrid_layer_pattern"] == pattern


def test_the_convolution_has_the_name_of_the_release(cli, tmp_path):
    def names(folder):
        return {key.rpartition("mixer.")[2] for key in rank_tensors(folder) if "conv1d" in key}

    old, new = tmp_path / "old", tmp_path / "new"
    said = cli("convert", saved(FAMILY), old, *TO_RANKS).stderr
    assert "conv1d_weight from then on" in said and names(old) == {"conv1d.weight", "conv1d.bias"}
    cli("convert", old, new, "--for", "megatron-core==0.21.0")
    cli("convert", new, tmp_path / "recut", "--tp", 2)
    assert names(new) == names(tmp_path / "recut") == {"conv1d_weight", "conv1d_bias"}
    cli("convert", tmp_path / "recut", tmp_path / "dist", "--to", "megatron", "--verify")
    cli("verify", tmp_path / "dist", tmp_path / "recut", "--names", "keep")
    assert reshard.verify(tmp_path / "dist", saved(FAMILY)).ok


def test_norms_of_their_own_follow_a_template(cli, tmp_path):
    cli("convert", saved(FAMILY), tmp_path / "local", *TO_RANKS, "--names", "megatron-local")
    cli("convert", saved(FAMILY), tmp_path / "out", "--like", tmp_path / "local")
    assert_same(rank_tensors(tmp_path / "out"), rank_tensors(tmp_path / "local"))


def test_a_model_as_the_hub_has_it(cli, tmp_path):
    """transformers 4's keys, code of its own, and some vectors in float32."""
    wide = (".A_log", ".D", "correction_bias", "mixer.gate.weight")
    tensors = {k: t if k.endswith(wide) else t.bfloat16() for k, t in stored(saved(FAMILY)).items()}
    settings = {
        "hybrid_override_pattern": PATTERN,
        "mtp_hybrid_override_pattern": "*E",
        "num_hidden_layers": 6,
        "attention_head_dim": 8,
        "torch_dtype": "bfloat16",
        "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
    }
    newer = "layers_block_type", "mtp_layers_block_type", "dtype"
    hub = edited(saved(FAMILY), tmp_path / "hub", tensors, newer, **settings)
    cli("convert", hub, tmp_path / "dist", "--to", "megatron", "--tp", 2, "--ep", 2)
    cli("merge", tmp_path / "dist", tmp_path / "back")
    assert_same(tmp_path / "back", tensors)


def test_the_embeddings_other_name_is_read(cli, tmp_path):
    tensors = {k.replace("embeddings.", "embedding."): t for k, t in stored(saved(FAMILY)).items()}
    source = edited(saved(FAMILY), tmp_path / "source", tensors)
    cli("convert", source, tmp_path / "dist", "--to", "megatron")
    assert reshard.verify(tmp_path / "dist", saved(FAMILY)).ok


def test_a_tied_nemotron_loads_in_transformers_which_never_ties_it(cli, tmp_path):
    tensors = stored(saved(FAMILY))
    tensors["lm_head.weight"] = tensors["backbone.embeddings.weight"].clone()
    tied = edited(saved(FAMILY), tmp_path / "tied", tensors, tie_word_embeddings=True)
    cli("convert", tied, tmp_path / "dist", "--to", "megatron")
    assert "output_layer.weight" not in reshard.open(tmp_path / "dist")
    cli("merge", tmp_path / "dist", tmp_path / "back")
    assert_same(tmp_path / "back", tensors)


def test_multi_token_stacks_must_be_as_long_as_the_config_says(cli, tmp_path):
    cli("convert", saved(FAMILY), tmp_path / "dist", "--to", "megatron")
    for length in (1, 3):
        kinds = ["moe"] * length
        other = edited(saved(FAMILY), tmp_path / f"{length}", mtp_layers_block_type=kinds)
        for source, to in ((tmp_path / "dist", "hf"), (saved(FAMILY), "megatron")):
            said = cli("convert", source, tmp_path / "out", "--to", to, "--config", other, status=1)
            assert "The config does not fit" in said.stderr


def test_ranks_never_share_a_group(cli, tmp_path):
    command = "convert", saved("falcon_h1_unnormed"), tmp_path / "out", *TO_RANKS
    assert "1 groups of Mamba's state" in cli(*command, "--tp", 2, status=1).stderr
    cli(*command, "--tp", 1)


def test_falcons_mamba_may_be_sized_by_expand(cli, tmp_path):
    source = saved("falcon_h1", mamba_d_ssm=None)
    cli("convert", source, tmp_path / "ranks", *TO_RANKS, "--tp", 2)
    assert list(
        reshard.open(tmp_path / "ranks")["decoder.layers.0.mamba_mixer.norm.weight"].shape
    ) == [96]
    assert reshard.verify(tmp_path / "ranks", source).ok


def test_falcons_stages_are_even(cli, tmp_path):
    command = "convert", saved("falcon_h1"), tmp_path / "out", "--pp", 3, "--for", "megatron-core"
    assert "--pp must divide the layers" in cli(*command, *TO_RANKS, status=1).stderr
    cli(*command, "--to", "megatron")


@pytest.mark.parametrize(
    "change", [{"mamba_proj_bias": True}, {"projectors_bias": True}, {"mamba_conv_bias": False}]
)
def test_what_megatron_cannot_build_is_refused(cli, tmp_path, change):
    source = saved("falcon_h1_unnormed", **change)
    said = cli("convert", source, tmp_path / "out", "--to", "megatron", status=1).stderr
    assert "bias" in said and "which megatron cannot build" in said
    cli("convert", source, tmp_path / "out", "--to", "dcp")


def test_bridges_settings_give_the_config_and_follow_a_recut(cli, tmp_path):
    run = tmp_path / "run"
    reshard.convert(saved(FAMILY), run, to="megatron", tp=2, pp=2)
    (run / "config.json").unlink()
    torch.save({"checkpoint_version": 3.0}, run / "release/common.pt")
    only_args = "spec", "swiglu", "squared_relu", "num_experts", "max_position_embeddings"
    model = {name: value for name, value in JOB.items() if name not in only_args} | {
        "_target_": "megatron.bridge.models.hybrid.hybrid_provider.HybridModelProvider",
        "activation_func": {"_call_": False, "_target_": "megatron.core.activations.squared_relu"},
        "gated_linear_unit": False,
        "hybrid_layer_pattern": "ME*|-EM/*E",
        "hybrid_override_pattern": None,
        "num_moe_experts": 4,
        "seq_length": 64,
    }
    (run / "release/run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    cli("merge", run, tmp_path / "out")
    assert_same(tmp_path / "out", saved(FAMILY))
    cli("convert", run, tmp_path / "recut", "--pp", 3, "--vpp", 2)
    new = yaml.safe_load((step_folder(tmp_path / "recut") / "run_config.yaml").read_text())["model"]
    assert new["hybrid_layer_pattern"] == "M|E|*|-|E|M/*E"


def test_nemotron_h_8bs_key_for_the_size_of_a_head(tmp_path):
    run = trained(tmp_path / "run", "megatron", hybrid_layer_pattern=f"{PATTERN}/*E")
    published = {"hybrid_override_pattern": PATTERN, "attention_head_dim": 8}
    without = ["head_dim", "layers_block_type", "layer_types"]
    older = edited(saved(FAMILY), tmp_path / "older", without=without, **published)
    reshard.merge(run, tmp_path / "out", config=older)
    assert_same(tmp_path / "out", saved(FAMILY))


@pytest.mark.parametrize(("head", "release"), [(8, "0.11.0"), (6, "0.13.0")])
def test_mambas_width_is_free_from_0_13_on(tmp_path, head, release):
    source = saved(
        "nemotron_h_older", hybrid_override_pattern="M*", mamba_num_heads=8, mamba_head_dim=head
    )
    report = reshard.convert(source, tmp_path / "out", to="megatron")
    assert report.loading[0] == f"It loads in megatron-core>={release}"


def test_falcon_h1_is_not_taken_for_a_llama(tmp_path):
    reshard.convert(saved("falcon_h1"), run := tmp_path / "run", to="megatron")
    (run / "config.json").unlink()
    args = Namespace(**JOB_SIZES, position_embedding_type="rope", rotary_base=1, norm_epsilon=1e-5)
    path = step_folder(run) / "common.pt"
    torch.save({"args": args, "checkpoint_version": 3.0}, path)
    with pytest.raises(reshard.Error, match=r"another mixer.*Pass --config"):
        reshard.merge(run, tmp_path / "out", names="hf")
    reshard.merge(run, tmp_path / "out", config=saved("falcon_h1"))
    assert_same(tmp_path / "out", saved("falcon_h1"))
