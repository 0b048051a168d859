"""Each family in each naming, judged by transformers, megatron-core and PaddleFormers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import dcp, paddleformers
from tests.support.models import FAMILIES, build, loaded, logits_of, saved
from tests.support.processes import python
from tests.support.tensors import assert_same, stored

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("transformers")]

BUILT_BY_MEGATRON = [family for family in FAMILIES if family not in ("glm4_moe", "ernie4_5_moe")]
LAYOUTS = [
    {"to": "megatron", "tp": 2, "pp": 2},
    {"to": "megatron-legacy", "tp": 4, "pp": 3},
    {"to": "megatron-legacy", "tp": 2, "pp": 2, "vpp": 2, "names": "megatron-local"},
    {"to": "paddle", "tp": 2, "pp": 2, "fsdp": 2},
    {"to": "vllm", "tp": 4},
    {"to": "dcp", "tp": 4, "pp": 2, "fsdp": 3},
]


def config_of(family):
    return json.loads((saved(family) / "config.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_what_a_trainer_saved(tmp_path, family):
    model = build(family)
    source = dcp.save({"model": model.state_dict()}, tmp_path / "in")
    reshard.merge(source, tmp_path / "out", config=saved(family))
    assert_same(tmp_path / "out", saved(family))
    assert torch.equal(logits_of(loaded(tmp_path / "out")), logits_of(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trainers_format_gets_the_form_in_memory(tmp_path, family):
    reshard.convert(saved(family), tmp_path, to="dcp", tp=2, fsdp=2)
    assert_same(dict(dcp.tree_in(tmp_path)["model"]), dict(build(family).state_dict()))


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(map(str, layout.values())))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layout_comes_back(tmp_path, family, layout):
    has_experts = any("expert" in name for name in FAMILIES[family])
    experts = {"ep": 4} if has_experts and layout["to"] != "vllm" else {}
    reshard.convert(saved(family), tmp_path / "there", **layout, **experts)
    reshard.merge(tmp_path / "there", tmp_path / "back")
    assert_same(tmp_path / "back", saved(family))


@pytest.fixture(scope="module")
def megatron_logits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    for family in BUILT_BY_MEGATRON:
        experts = 4 if any("expert" in name for name in FAMILIES[family]) else 1
        for names in ("megatron", "megatron-local"):
            out = folder / f"{family}-{names}"
            reshard.convert(saved(family), out, to="megatron", names=names, tp=2, pp=2, ep=experts)
            if family in ("phi3", "ernie4_5"):  # In Megatron these are Llamas.
                config = {**config_of(family), "model_type": "llama"}
                (out / "config.json").write_text(json.dumps(config))
    python("-m", "tests.programs.megatron_logits", folder)
    return folder


@pytest.mark.parametrize("names", ["megatron", "megatron-local"])
@pytest.mark.parametrize("family", BUILT_BY_MEGATRON)
def test_megatron_gives_the_logits_of_transformers(megatron_logits, family, names):
    logits = np.load(megatron_logits / f"{family}-{names}.npy")
    np.testing.assert_allclose(logits, logits_of(build(family)), atol=2e-4)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("family", [f for f in FAMILIES if f not in ("mistral", "mixtral")])
def test_paddleformers_own_rules_give_the_paddle_naming(tmp_path, family, tp):
    switches = {"using_sonic_moe": False, "mtp_num_layers": 0, "num_nextn_predict_layers": 0}
    rules = paddleformers.rule_sets(family, config_of(family) | switches).importing
    reshard.convert(saved(family), tmp_path / "named", to="paddle", tp=tp)
    reshard.convert(saved(family), tmp_path / "ruled", to="paddle", tp=tp, rules=rules)
    assert_same(*(dict(reshard.open(tmp_path / side).full()) for side in ("named", "ruled")))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "ernie4_5"])
def test_paddleformers_export_rules_undo_its_import_rules(tmp_path, family):
    rules = paddleformers.rule_sets(family, config_of(family) | {"using_sonic_moe": False})
    reshard.convert(saved(family), tmp_path / "there", to="paddle", tp=2, rules=rules.importing)
    reshard.merge(tmp_path / "there", tmp_path / "back", rules=rules.exporting, dtype="fp32")
    assert_same(tmp_path / "back", saved(family))


@pytest.mark.parametrize("family", ["qwen2", "phi3", "qwen3_moe"])
def test_paddle_fuses_anew_for_other_ranks(tmp_path, family):
    reshard.convert(saved(family), tmp_path / "two", to="paddle", tp=2)
    reshard.convert(saved(family), tmp_path / "expected", to="paddle", fsdp=2)
    reshard.convert(tmp_path / "two", tmp_path / "recut", fsdp=2)
    reshard.convert(tmp_path / "recut", tmp_path / "like", like=tmp_path / "two")
    two, expected, recut, like = (
        dict(reshard.open(tmp_path / name).full()) for name in ("two", "expected", "recut", "like")
    )
    assert any(not torch.equal(two[name], expected[name]) for name in two)
    assert_same(recut, expected)
    assert_same(like, two)


def test_each_expert_is_where_its_global_number_says(tmp_path):
    weights = stored(saved("qwen3_moe"))
    reshard.convert(saved("qwen3_moe"), tmp_path, to="megatron-legacy", ep=4, tp=2)
    for expert in range(8):
        gate, up, down = (
            weights[f"model.layers.3.mlp.experts.{expert}.{part}_proj.weight"]
            for part in ("gate", "up", "down")
        )
        for rank in range(2):
            file = tmp_path / f"release/mp_rank_{rank:02d}_{expert // 2:03d}/model_optim_rng.pt"
            state = torch.load(file)["model"]
            local = f"decoder.layers.3.mlp.experts.local_experts.{expert % 2}."
            fused = torch.cat([gate.chunk(2)[rank], up.chunk(2)[rank]])
            assert torch.equal(state[local + "linear_fc1.weight"], fused)
            assert torch.equal(state[local + "linear_fc2.weight"], down.chunk(2, 1)[rank])


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy", "paddle", "vllm"])
def test_a_classifier_keeps_its_head(tmp_path, to):
    model = build("qwen2", "AutoModelForSequenceClassification", num_labels=3)
    model.save_pretrained(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "there", to=to, tp=2, pp=1 + (to != "vllm"))
    reshard.merge(tmp_path / "there", tmp_path / "back")
    assert_same(tmp_path / "back", tmp_path / "in")
    loaded(tmp_path / "back", "AutoModelForSequenceClassification")


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy", "paddle"])
def test_biases(tmp_path, to):
    source = saved("llama", attention_bias=True, mlp_bias=True)
    reshard.convert(source, tmp_path / "there", to=to, tp=2)
    reshard.merge(tmp_path / "there", tmp_path / "back")
    assert_same(tmp_path / "back", source)


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy", "paddle"])
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_multi_token_layers(tmp_path, family, to):
    weights = stored(saved(family, num_hidden_layers=5))
    extra = {
        "embed_tokens": weights["model.embed_tokens.weight"].clone(),
        "shared_head.head": weights["lm_head.weight"].clone(),
        "eh_proj": torch.randn(32, 64),
        **{norm: torch.randn(32) for norm in ("enorm", "hnorm", "shared_head.norm")},
    }
    weights |= {f"model.layers.4.{name}.weight": tensor for name, tensor in extra.items()}
    save_file(weights, tmp_path / "in.safetensors")
    reshard.convert(
        tmp_path / "in.safetensors", tmp_path / "there", config=saved(family), to=to, tp=2, pp=2
    )
    if to != "paddle":
        there = reshard.open(tmp_path / "there")
        assert torch.equal(there["mtp.layers.0.eh_proj.weight"][...], extra["eh_proj"])
        assert "mtp.layers.0.transformer_layer.mlp.router.weight" in there
    reshard.merge(tmp_path / "there", tmp_path / "back")
    assert_same(tmp_path / "back", weights)


@pytest.mark.parametrize("family", ["gpt2", "llava"])
def test_a_model_of_no_family_stays_with_transformers(cli, tmp_path, family):
    import transformers

    small = {
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    if family == "gpt2":
        kind, config = (
            "AutoModelForCausalLM",
            transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2),
        )
    else:
        vision = {**small, "model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
        kind = "AutoModelForImageTextToText"
        config = transformers.LlavaConfig(
            vision_config=vision, text_config={**small, "model_type": "llama"}
        )
    model = getattr(transformers, kind).from_config(config).eval()
    config.save_pretrained(dcp.save({"model": model.state_dict()}, tmp_path / "in"))
    cli("convert", tmp_path / "in", tmp_path / "three", "--fsdp", 3)
    cli("merge", tmp_path / "three", tmp_path / "out")
    assert torch.equal(logits_of(loaded(tmp_path / "out", kind)), logits_of(model))
    cut = cli("convert", tmp_path / "in", tmp_path / "cut", "--to", "torch", "--tp", 2, status=1)
    assert "--layout" in cut.stderr
    assert (
        "--rules"
        in cli("convert", tmp_path / "in", tmp_path / "m", "--to", "megatron", status=1).stderr
    )
