"""Cases in which every shape would be right, and the values in the wrong place."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import reshard
from tests.support import corpus, dcp, paddleformers
from tests.support.models import FAMILIES, build, loaded, logits_of, saved
from tests.support.tensors import assert_same
from tests.support.torch_files import load_leniently

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("transformers")]


def with_config(source, folder, **changes):
    config = json.loads((source / "config.json").read_text()) | changes
    (shutil.copytree(source, folder) / "config.json").write_text(json.dumps(config))
    return folder


def rules_of(family):
    return paddleformers.rule_sets(family, json.loads((saved(family) / "config.json").read_text()))


@pytest.fixture
def on_two(tmp_path):
    reshard.convert(saved("qwen2"), tmp_path / "two", to="paddle", tp=2)
    return tmp_path / "two"


def test_paddles_fused_columns_in_one_file(on_two, tmp_path):
    reshard.convert(on_two, tmp_path / "one.pdparams")
    assert reshard.verify(tmp_path / "one.pdparams", saved("qwen2")).ok


def test_paddles_fused_columns_under_a_layout_file(on_two, tmp_path):
    entry = '[[tensors]]\nmatch = "*up_gate_proj*"\nsplit = {tp = 1}'
    (tmp_path / "layout.toml").write_text(f"[mesh]\ntp = 2\n{entry}")
    reshard.convert(saved("qwen2"), tmp_path / "one", to="paddle")
    for number, source in enumerate((tmp_path / "one", saved("qwen2"))):
        reshard.convert(
            source, tmp_path / str(number), to="paddle", layout=tmp_path / "layout.toml"
        )
        assert_same(*(dict(reshard.open(tmp_path / n).full()) for n in (str(number), "two")))


def test_keep_leaves_them_as_stored(on_two, tmp_path):
    assert reshard.convert(on_two, tmp_path / "out", to="hf", names="keep").warnings
    assert_same(tmp_path / "out", dict(reshard.open(on_two).full()))


def test_paddles_fused_columns_in_a_dcp(tmp_path):
    reshard.convert(saved("qwen2"), tmp_path / "two", to="dcp", names="paddle", tp=2)
    reshard.convert(tmp_path / "two", tmp_path / "rows", fsdp=2)
    assert reshard.verify(tmp_path / "rows", saved("qwen2")).ok


def test_rules_that_leave_them_in_rank_order_get_a_warning(on_two, tmp_path):
    report = reshard.convert(
        on_two, tmp_path / "one", tp=1, rules=["model.norm.weight -> model.norm.weight"]
    )
    assert "order of the source's ranks" in report.warnings[0]


def test_verify_weaves_as_the_other_side_is_cut(tmp_path):
    rules = rules_of("qwen2").importing
    assert not any(
        "order" in w
        for w in reshard.convert(saved("qwen2"), tmp_path, to="paddle", tp=2, rules=rules).warnings
    )
    assert reshard.verify(saved("qwen2"), tmp_path, rules=rules).ok


def test_a_tag_on_the_axis_that_is_not_cut_gets_a_warning(tmp_path):
    reshard.convert(saved("phi3"), tmp_path / "two", to="paddle", tp=2)
    report = reshard.merge(tmp_path / "two", tmp_path / "out", rules=rules_of("phi3").exporting)
    assert any("needs the other axis" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "qwen3", "head_dim": 4}, "q_norm"),
        ("llama", {"model_type": "qwen2"}, "lacks the attention biases"),
        ("qwen2", {"model_type": "llama"}, "q_proj.bias"),
        ("llama", {"model_type": "mixtral"}, "gate.weight"),
    ],
)
def test_a_config_that_means_another_model(tmp_path, family, changes, message):
    with pytest.raises(reshard.Error, match=message):
        reshard.convert(
            with_config(saved(family), tmp_path / "in", **changes), tmp_path / "out", to="megatron"
        )


def test_other_head_counts_for_our_own_megatron_output(tmp_path):
    reshard.convert(saved("llama"), tmp_path / "megatron", to="megatron")
    other = with_config(
        saved("llama"), tmp_path / "other", num_attention_heads=4, num_key_value_heads=1, head_dim=8
    )
    with pytest.raises(reshard.Error, match="num_attention_heads is 4"):
        reshard.merge(tmp_path / "megatron", tmp_path / "out", config=other)


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForQuestionAnswering"])
def test_each_class_keeps_its_root(tmp_path, kind):
    model = build("llama", kind)
    model.save_pretrained(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "dcp", to="dcp")
    assert_same(dict(dcp.tree_in(tmp_path / "dcp")["model"]), dict(model.state_dict()))
    reshard.merge(tmp_path / "dcp", tmp_path / "out")
    loaded(tmp_path / "out", kind)


@pytest.mark.parametrize("family", FAMILIES)
def test_verls_optimizer_is_numbered_as_transformers_numbers_it(tmp_path, family):
    model = build(family)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    (optimizer := torch.optim.AdamW(model.parameters())).step()
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    model.config.save_pretrained(dcp.save(state, tmp_path / "in"))
    reshard.convert(tmp_path / "in", tmp_path / "megatron", to="megatron")
    reshard.convert(tmp_path / "megatron", tmp_path / "out", to="verl")
    order = [name for name, _ in model.named_parameters()]
    for group in load_leniently(tmp_path / "out/optim_world_size_1_rank_0.pt")["param_groups"]:
        assert group["param_names"] == [name for name in order if name in group["param_names"]]


@pytest.mark.parametrize(
    "case", ["deepspeed-zero2-round-robin", "deepspeed-zero2-moe", "paddle-sharding3-flat"]
)
def test_verl_files_name_their_state(tmp_path, case):
    reshard.convert(corpus.checkpoint(case), tmp_path, to="verl", fsdp=2)
    assert reshard.verify(corpus.checkpoint(case), tmp_path, state="all").ok


def test_a_value_heads_moments_reach_megatron(tmp_path):
    reshard.convert(corpus.checkpoint("dcp-fsdp2-adam-uneven"), tmp_path, to="megatron")
    assert "score.weight.exp_avg" in reshard.open(tmp_path, state="all")


def test_a_square_conv1d_beside_a_linear_head(tmp_path):
    import peft
    import transformers

    torch.manual_seed(0)
    base = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            n_embd=16, n_layer=1, n_head=2, vocab_size=20, tie_word_embeddings=False
        )
    )
    settings = peft.LoraConfig(r=2, target_modules=["c_proj", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(base, settings).eval()
    source = dcp.save({"model": model.state_dict()}, tmp_path / "in")
    base.config.save_pretrained(source)
    model.peft_config["default"].save_pretrained(source)
    reshard.merge(source, tmp_path / "out", lora="fold")
    torch.testing.assert_close(logits_of(loaded(tmp_path / "out")), logits_of(model))


def test_fp8_groups_of_the_configs_size(tmp_path):
    scales = torch.tensor([[1.0, 2.0]]).repeat(8, 1)
    weights = {"a.weight": torch.ones(8, 192).to(torch.float8_e4m3fn), "a.weight_scale": scales}
    save_file(weights | {"b.q_scale": torch.ones(3)}, tmp_path / "model.safetensors")
    assert "Taking 128" in str(reshard.merge(tmp_path, tmp_path / "guess", dequantize=True).notes)
    groups = {"group_0": {"weights": {"strategy": "group", "group_size": 96}}}
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": {"config_groups": groups}})
    )
    expected = {"a.weight": scales.repeat_interleave(96, 1).bfloat16(), "b.q_scale": torch.ones(3)}
    assert_same(dict(reshard.open(tmp_path, dequantize=True).full()), expected)
    other = {"c.weight": torch.ones(2, 2, dtype=torch.int8), "c.weight_scale": torch.ones(1)}
    save_file(weights | other, tmp_path / "model.safetensors")
    with pytest.raises(reshard.Error, match=r"c\.weight is quantized.* does not fit group_0"):
        reshard.open(tmp_path, dequantize=True)
