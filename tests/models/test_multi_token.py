"""Multi-token layers, which Megatron gives to any family, and latent attention's rotary order."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support.models import build, logits_of, saved
from tests.support.tensors import assert_same, stored

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("transformers")]

APART = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
AS_LAYER = ("enorm", "hnorm", "shared_head.norm", "eh_proj")


def with_multi_token(folder, family, count=1):
    """The layers after the fourth of a deeper model become multi-token ones."""
    weights = stored(saved(family, num_hidden_layers=4 + count))
    is_apart = family.startswith("qwen3")
    for at in range(count):
        old = f"model.layers.{4 + at}."
        new = f"mtp.layers.{at}." if is_apart else old
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
        *norms, projection = APART if is_apart else AS_LAYER
        start = "mtp." if is_apart and not at else new
        weights |= {f"{start}{norm}.weight": torch.randn(32) for norm in norms}
        weights[f"{start}{projection}.weight"] = torch.randn(32, 64)
    shutil.copytree(saved(family), folder)
    save_file(weights, folder / "model.safetensors")
    return weights


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize(("family", "count"), [("qwen3", 1), ("qwen3_moe", 2), ("llama", 2)])
def test_any_family_has_them(tmp_path, family, count, to):
    weights = with_multi_token(tmp_path / "in", family, count)
    reshard.convert(tmp_path / "in", tmp_path / "there", to=to, tp=2, pp=2)
    there = reshard.open(tmp_path / "there")
    first = weights.get("mtp.fc.weight", weights.get("model.layers.4.eh_proj.weight"))
    assert torch.equal(there["mtp.layers.0.eh_proj.weight"][...], first)
    assert f"mtp.layers.{count - 1}.transformer_layer.self_attention.linear_qkv.weight" in there
    assert not any(name.startswith("decoder.layers.4") for name in there)
    reshard.merge(tmp_path / "there", tmp_path / "back")
    assert_same(tmp_path / "back", weights)


def test_a_familys_own_roles_are_in_them_too(tmp_path):
    family = tmp_path / "own.toml"
    family.write_text(
        'version = 1\ntitle = "Own"\nmodel_types = ["llama"]\narchitecture = "LlamaForCausalLM"\n'
        'like = "llama"\n[[names.megatron]]\no = "decoder.layers.{layer}.other.linear_proj."\n'
    )
    with_multi_token(tmp_path / "in", "llama")
    reshard.convert(tmp_path / "in", tmp_path / "there", to="megatron", family=family)
    there = reshard.open(tmp_path / "there")
    assert "mtp.layers.0.transformer_layer.other.linear_proj.weight" in there


def test_paddle_has_no_place_for_them(tmp_path):
    weights = with_multi_token(tmp_path / "in", "qwen3")
    with pytest.raises(reshard.Error, match=r"no place for mtp\..*--exclude"):
        reshard.convert(tmp_path / "in", tmp_path / "out", to="paddle")
    reshard.convert(tmp_path / "in", tmp_path / "out", to="paddle", exclude="mtp.*")
    reshard.merge(tmp_path / "out", tmp_path / "back")
    assert_same(tmp_path / "back", {n: t for n, t in weights.items() if "mtp" not in n})


def test_rank_files_have_the_name_of_the_release(cli, tmp_path):
    def modules(folder):
        names = reshard.open(tmp_path / folder)
        return {name.split(".")[3] for name in names if "linear_qkv" in name and "mtp" in name}

    with_multi_token(tmp_path / "in", "qwen3")
    to_ranks = ("--to", "megatron-legacy")
    said = cli("convert", tmp_path / "in", tmp_path / "old", *to_ranks).stderr
    assert "would stay random" in said
    cli("convert", tmp_path / "old", tmp_path / "new", "--for", "megatron-core==0.17", "--verify")
    cli("convert", tmp_path / "in", tmp_path / "like", "--like", tmp_path / "new")
    cli("convert", tmp_path / "new", tmp_path / "dist", "--to", "megatron", "--verify")
    assert modules("old") == modules("dist") == {"transformer_layer"}
    assert modules("new") == modules("like") == {"mtp_model_layer"}
    for folder in ("old", "dist"):
        cli("verify", tmp_path / "new", tmp_path / folder)


@pytest.mark.parametrize("q_lora_rank", [24, None])
def test_megatron_gets_neighbouring_rotary_pairs(tmp_path, q_lora_rank):
    """Megatron's model is transformers' with `rope_interleave` on."""
    changes = {"q_lora_rank": q_lora_rank, "qk_rope_head_dim": 8}
    halves = saved("deepseek_v3", rope_interleave=False, **changes)
    reshard.convert(halves, tmp_path / "there", to="megatron", tp=2)
    reshard.merge(tmp_path / "there", tmp_path / "back")
    assert_same(tmp_path / "back", halves)
    config = json.loads((halves / "config.json").read_text()) | {"rope_interleave": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    reshard.merge(tmp_path / "there", tmp_path / "pairs", config=tmp_path / "config.json")
    model = build("deepseek_v3", rope_interleave=False, **changes)
    pairs = type(model).from_pretrained(tmp_path / "pairs")
    torch.testing.assert_close(logits_of(pairs), logits_of(model), atol=1e-4, rtol=0)
    with pytest.raises(reshard.Error, match="rope_interleave off"):
        reshard.convert(tmp_path / "there", tmp_path / "served", to="vllm")
