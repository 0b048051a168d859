"""Weights against their config: what is named, what is corrected, and what is refused."""

import json

import pytest
import torch
import transformers

import reshard
from tests.support import dcp
from tests.support.architectures import case
from tests.support.models import build, loaded, logits_of
from tests.support.tensors import assert_same, stored

pytestmark = pytest.mark.framework


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def without(weights, part):
    assert any(part in name for name in weights)
    return {name: tensor for name, tensor in weights.items() if part not in name}


def trained(model, base, folder):
    """A fine-tune's weights, and the base model's config."""
    base.config.architectures = [type(base).__name__]
    base.config.save_pretrained(folder / "base")
    torch.save(model.state_dict(), folder / "step-9.pt")
    return folder / "step-9.pt", folder / "out", "--config", folder / "base/config.json"


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("qwen3_next.causal", "layers.1.mlp.experts.2.up_proj"),
        ("qwen3_next.causal", "layers.0.mlp.experts.3."),
        ("qwen3_next.causal", "layers.2.self_attn.k_norm"),
        ("qwen3_next.causal", "lm_head"),
        ("gemma3.causal", "vision_tower"),
        ("t5.seq2seq", "shared"),
        ("bert.masked", "layer.1.output.dense.bias"),
    ],
)
def test_what_is_missing_is_named(cli, tmp_path, name, part):
    folder = case(name).as_folder(tmp_path / "in", without(case(name).saved, part))
    assert part in cli("merge", folder, tmp_path / "out", status=1).stderr
    assert part in cli("merge", folder, tmp_path / "out", "--names", "keep").stderr
    assert cli("inspect", folder).stderr.count(" lacks ") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 2}, "there is no transformer.h.2."),
        ({"n_embd": 128}, "has the shape"),
        ({"add_cross_attention": True}, "lacks transformer.h.0.crossattention"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"model_type": "opt", "architectures": None}, "are not the names of"),
    ],
)
def test_a_config_of_another_model(cli, tmp_path, changes, message):
    folder = case("gpt2.causal").as_folder(tmp_path / "in", **changes)
    assert message in cli("merge", folder, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize("layers", [10**9, "3", [3]])
def test_a_config_that_settles_nothing(cli, tmp_path, layers):
    folder = case("gpt2.causal").as_folder(tmp_path / "in", num_hidden_layers=layers)
    assert "Some names are unchecked" in cli("merge", folder, tmp_path / "out").stderr


def copies(**sides):
    return {
        f"{side}.{name}".removeprefix("root."): tensor + at
        for at, (side, weights) in enumerate(sides.items())
        for name, tensor in weights.items()
    }


@pytest.mark.parametrize("lacking", ["lm_head", ".h.1."])
def test_a_model_that_is_there_twice(cli, tmp_path, lacking):
    own = case("gpt2.causal")
    both = copies(actor=without(own.live, lacking), ref=own.live)
    source = own.as_dcp(tmp_path / "in", {"model": both})
    assert "--include 'actor.*'" in cli("merge", source, tmp_path / "out", status=1).stderr
    said = cli("merge", source, tmp_path / "out", "--include", "actor.*").stderr
    assert ("lacks actor.transformer.h.1." in said) == (lacking == ".h.1.")
    assert_same(tmp_path / "out", {n: t for n, t in own.saved.items() if lacking not in n})


@pytest.mark.parametrize("name", ["mixtral.causal", "qwen3_next.causal", "gemma3.causal"])
@pytest.mark.parametrize("prefix", ["model.", "model.model.", "_fsdp_wrapped_module.lm."])
def test_a_wrapper_that_is_called_as_the_model_is(tmp_path, name, prefix):
    for form, weights in (("live", case(name).live), ("saved", case(name).saved)):
        wrapped = {prefix + own: tensor for own, tensor in weights.items()}
        reshard.merge(case(name).as_folder(tmp_path / form, wrapped), tmp_path / f"{form}-out")
        assert_same(tmp_path / f"{form}-out", case(name).saved)


def test_a_copy_beside_a_model_that_has_no_prefix(cli, tmp_path):
    own = case("gpt2.causal")
    source = own.as_dcp(tmp_path / "in", {"model": copies(root=own.saved, average=own.live)})
    assert "has average." in cli("merge", source, tmp_path / "out").stderr
    assert_same(own.loaded(tmp_path / "out"), own.live)


def test_both_copies_keep_their_float32(tmp_path):
    own = case("deepseek_v3.causal")
    source = own.as_dcp(tmp_path / "in", {"model": copies(actor=own.live, ref=own.live)})
    reshard.merge(source, tmp_path / "out", names="keep", dtype="bf16")
    wide = [name for name, own in stored(tmp_path / "out").items() if own.dtype == torch.float32]
    assert len(wide) == 2 * len(own.facts["fp32"]) > 0


def test_a_delta_takes_the_dtypes_of_its_base(cli, tmp_path):
    own = case("deepseek_v3.causal")
    old = own.as_folder(tmp_path / "old", {n: (t + 1).bfloat16() for n, t in own.saved.items()})
    cli("delta", "create", old, own.dcp, tmp_path / "stream", "--dtype", "bf16")
    cli("delta", "apply", old, tmp_path / "stream", tmp_path / "local")
    assert_same(tmp_path / "local", {name: tensor.bfloat16() for name, tensor in own.saved.items()})


def test_a_pooler_may_be_missing(cli, tmp_path):
    own = case("bert.masked")
    weights = without(own.saved, "cls.")
    folder = own.as_folder(tmp_path / "in", weights, architectures=["BertModel"])
    assert "lacks pooler.dense.weight" in cli("merge", folder, tmp_path / "out").stderr


@pytest.mark.parametrize("name", ["llama.causal", "qwen3_next.causal"])
def test_a_value_head_in_the_place_of_the_head(cli, tmp_path, name):
    weights = without(case(name).saved, "lm_head") | {"value_head.weight": torch.ones(1, 64)}
    said = cli("merge", case(name).as_folder(tmp_path / "in", weights), tmp_path / "out").stderr
    assert "lacks lm_head.weight" in said and "has value_head.weight" in said
    assert_same(tmp_path / "out", weights)


def test_a_folders_names_that_stay_in_a_trainers_format(cli, tmp_path):
    own = case("qwen3_next.causal")
    torch.save(own.saved, tmp_path / "old.pt")
    arguments = tmp_path / "old.pt", tmp_path / "out", "--to", "dcp", "--config", own.hf
    assert "--names hf gives" in cli("convert", *arguments).stderr
    assert not cli("convert", *arguments, "--names", "hf", "--overwrite").stderr


def test_a_witness_says_nothing_of_another_frameworks_padding(cli, tmp_path):
    own = case("llama.causal")
    cli("merge", own.hf, tmp_path / "padded", "--names", "vllm")
    result = cli("merge", tmp_path / "padded", tmp_path / "out", "--config", own.hf)
    assert not result.stderr and "Changed" not in result.stdout
    assert_same(tmp_path / "out", own.saved)


@pytest.mark.parametrize("options", [[], ["--names", "keep"]])
@pytest.mark.parametrize(("family", "rows"), [("mistral", 104), ("gemma2", 104), ("qwen2", 96)])
def test_added_tokens(cli, tmp_path, family, rows, options):
    model = build(family, head_dim=8)
    model.resize_token_embeddings(rows, mean_resizing=False)
    said = cli("merge", *trained(model, build(family, head_dim=8), tmp_path), *options).stdout
    assert f"vocab_size from 101 to {rows}" in said
    assert torch.equal(logits_of(loaded(tmp_path / "out")), logits_of(model))


@pytest.mark.parametrize("name", ["gemma3.causal", "gemma4_text.causal", "t5gemma.seq2seq"])
def test_added_tokens_in_several_places(cli, tmp_path, name):
    own = case(name)
    model = own.new_model()
    model.resize_token_embeddings(140, mean_resizing=False)
    cli("merge", *trained(model, own.new_model(), tmp_path))
    assert_same(own.loaded(tmp_path / "out"), dict(model.state_dict()))


def test_a_vocabulary_that_the_weights_do_not_determine(cli, tmp_path):
    own = case("qwen3_next.causal")
    longer = own.as_folder(tmp_path / "longer", own.saved | {"lm_head.weight": torch.ones(140, 64)})
    assert "lm_head.weight has the shape" in cli("merge", longer, tmp_path / "out", status=1).stderr
    cut = {n: t[:100] if t.shape[0] == 136 else t for n, t in own.saved.items()}
    shorter = own.as_folder(tmp_path / "shorter", cut, pad_token_id=120)
    assert "does not fit" in cli("merge", shorter, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    ("family", "kind", "labels"),
    [
        ("llama", "AutoModelForSequenceClassification", 1),
        ("qwen2", "AutoModelForTokenClassification", 1),
        ("gemma2", "AutoModelForSequenceClassification", 3),
        ("gemma2", "AutoModel", 2),
    ],
)
def test_the_class_and_the_labels_of_a_reward_model(cli, tmp_path, family, kind, labels):
    model = build(family, kind, num_labels=labels, head_dim=8, tie_word_embeddings=labels != 2)
    base = build(family, head_dim=8, tie_word_embeddings=labels != 2)
    said = cli("merge", *trained(model, base, tmp_path)).stdout
    assert f"to {type(model).__name__}" in said
    assert config_in(tmp_path / "out")["architectures"] == [type(model).__name__]
    assert_same(dict(loaded(tmp_path / "out", kind).state_dict()), dict(model.state_dict()))


def test_a_head_that_two_classes_have(cli, tmp_path):
    base = case("bert.masked").new_model()
    config = transformers.BertConfig.from_pretrained(case("bert.masked").hf, num_labels=1)
    model = transformers.BertForSequenceClassification(config)
    said = cli("merge", *trained(model, base, tmp_path), status=1).stderr
    assert "BertForSequenceClassification as well as BertForMultipleChoice" in said


@pytest.mark.parametrize(
    ("settings", "stays"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, False),
        ({"quant_method": "bitnet", "quantization_mode": "online"}, True),
    ],
)
def test_quantization_config_over_plain_weights(cli, tmp_path, settings, stays):
    folder = case("gpt2.causal").as_folder(tmp_path / "in", quantization_config=settings)
    assert ("no quantization_config" in cli("merge", folder, tmp_path / "out").stdout) != stays
    assert ("quantization_config" in config_in(tmp_path / "out")) == stays


OWN_CODE = {
    "model_type": "own",
    "auto_map": {"AutoModel": "modeling.Own"},
    "architectures": ["Own"],
}


def test_a_model_that_is_in_no_table(cli, tmp_path):
    folder = case("gpt2.causal").as_folder(tmp_path / "in", **OWN_CODE)
    result = cli("merge", folder, tmp_path / "out")
    assert (result.stdout + result.stderr).count("unchecked") == 1
    assert_same(tmp_path / "out", folder)


def test_a_model_folder_is_a_witness(cli, tmp_path):
    own = case("gpt2.causal")
    base = own.as_folder(tmp_path / "base", **OWN_CODE)
    weights = without(own.saved, ".h.1.") | {"probe.weight": torch.ones(2)}
    weights["transformer.wte.weight"] = torch.ones(140, 64)
    source = dcp.save({"model": {f"net.{n}": t for n, t in weights.items()}}, tmp_path / "in")
    result = cli("merge", source, tmp_path / "out", "--config", base)
    assert "lacks transformer.h.1." in result.stderr and "has probe.weight" in result.stderr
    assert "unchecked" not in result.stderr
    assert_same(tmp_path / "out", weights)
    assert config_in(tmp_path / "out")["vocab_size"] == 140


def test_a_witness_has_what_transformers_passes_over(tmp_path):
    own = case("qwen3_next.causal")
    base = own.as_folder(tmp_path / "base", own.saved | {"mtp.fc.weight": torch.ones(4, 4)})
    [warning] = reshard.merge(own.dcp, tmp_path / "out", config=base).warnings
    assert "lacks mtp.fc.weight" in warning


def test_a_known_type_with_its_own_code_is_not_refused(cli, tmp_path):
    own = case("gpt2.causal")
    weights = without(own.saved, "ln_f")
    folder = own.as_folder(tmp_path / "in", weights, auto_map=OWN_CODE["auto_map"])
    assert "lacks transformer.ln_f" in cli("merge", folder, tmp_path / "out").stderr
    assert_same(tmp_path / "out", weights)
