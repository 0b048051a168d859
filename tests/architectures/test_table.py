"""The shipped table. tests/sweeps checks all of it."""

import subprocess
import sys
import zlib

import pytest
import transformers

import reshard
from reshard._architectures.table import FOLDER, entry
from tests.support.architectures import case
from tests.support.predictions import assert_predicted, built, first_config, wrong_predictions
from tools.architectures.__main__ import make_table

pytestmark = pytest.mark.framework


def test_it_is_what_the_generator_makes():
    made = make_table(["llama", "gemma3", "qwen3_next", "deepseek_v3", "zamba", "t5"])
    assert len(made["models"]) > 25
    for file in ("models", "types", "conversions", "common"):
        for key, own in made[file].items():
            assert entry(file, key) == own, "Run `make architectures`."
    for key, own in made["configs"].items():
        for kind in ("defaults", "derived", "aliases"):  # The whole table reads more settings.
            assert own.get(kind, {}).items() <= entry("configs", key).get(kind, {}).items()


def test_it_adds_under_a_megabyte_to_the_wheel():
    assert sum(len(zlib.compress(path.read_bytes())) for path in FOLDER.iterdir()) < 1_000_000


def test_every_entry_is_found():
    keys = [line.split('"')[1] for line in (FOLDER / "types.jsonl").read_text().splitlines()[1:]]
    assert len(keys) > 800
    assert all(entry("types", key) for key in keys)
    assert [entry("types", key) for key in ("", "0", "llam", "zzz", 'a"b')] == [None] * 5


@pytest.mark.parametrize(
    "name", ["Qwen3MoeForCausalLM", "Gemma4ForCausalLM", "LlavaForConditionalGeneration"]
)
def test_it_holds_for_other_settings(name):
    assert assert_predicted(getattr(transformers, name), count=10) > 3


def test_a_wrong_prediction_would_show():
    model_class = transformers.LlamaForCausalLM
    values = first_config(model_class)
    model = built(model_class, values)
    for change in ({"mlp_bias": True}, {"num_hidden_layers": 1}, {"tie_word_embeddings": True}):
        assert wrong_predictions(model, values | change)


@pytest.mark.parametrize(
    ("text", "vision"), [("qwen3_moe", "siglip_vision_model"), ("gemma2", "pixtral")]
)
def test_parts_in_any_combination(text, vision, tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    small |= {"num_attention_heads": 4}
    experts = {"num_experts": 11, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
    config = transformers.LlavaConfig(
        text_config={
            "model_type": text,
            "vocab_size": 50,
            "num_key_value_heads": 2,
            **small,
            **experts,
        },
        vision_config={"model_type": vision, "image_size": 8, "patch_size": 4, **small},
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "hf")
    report = reshard.convert(tmp_path / "hf", tmp_path / "dcp", to="dcp")
    assert not report.warnings
    assert reshard.open(tmp_path / "dcp").keys() == model.state_dict().keys()
    reshard.merge(tmp_path / "dcp", tmp_path / "back")
    assert reshard.verify(tmp_path / "back", tmp_path / "hf", names="keep").ok


def test_a_job_never_imports_transformers(tmp_path):
    program = f"""
import sys, reshard
reshard.merge({str(case("gpt2.causal").dcp)!r}, {str(tmp_path / "out")!r})
assert not {{"transformers", "torch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
