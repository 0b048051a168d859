"""Each family of `tests/support/tiny` against a record of the real vLLM's state.

tests/releases/test_vllm_families.py has the real one, and makes the record.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support import tiny_states
from tests.support.served_tiny import CASES, RECORD, SERVED, digest, saved
from tests.support.tensors import assert_same, stored
from tests.support.vllm import rank_files

RECORDED = json.loads(RECORD.read_text())
LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("variant", "tp"),
    [pytest.param(v, tp, marks=[] if v in SERVED and tp == 2 else LONG) for v, tp in CASES],
)
def test_the_ranks_are_vllms_own_and_merge(variant, tp, tmp_path):
    report = reshard.convert(saved(variant), tmp_path / "ranks", to="vllm", tp=tp)
    assert digest(rank_files(tmp_path / "ranks")) == RECORDED[f"{variant} {tp}"]
    assert report.loading[0].startswith("It loads in vllm>=") and not report.warnings
    assert not reshard.merge(tmp_path / "ranks", tmp_path / "merged").warnings
    assert_same(tmp_path / "merged", saved(variant))


@pytest.mark.parametrize("release", ["vllm==0.19.1", "sglang"])
def test_a_release_whose_keys_are_not_recorded_is_not_promised(cli, release, tmp_path):
    job = ("convert", saved("gemma2"), tmp_path / "out", "--for", release)
    error = cli(*job, "--to", "vllm", status=1).stderr
    assert "does not know its Gemma 2" in error and "--to hf" in error
    cli(*job, "--to", "hf")
    assert_same(tmp_path / "out", saved("gemma2"))


@pytest.mark.parametrize("variant", ["gpt_oss", "falcon_h1.one-group", "qwen3_vl"])
def test_a_recut_is_vllms_own_too(variant, tmp_path):
    reshard.convert(saved(variant), tmp_path / "two", to="vllm", tp=2)
    reshard.convert(tmp_path / "two", tmp_path / "one", tp=1, verify=True)
    reshard.convert(tmp_path / "one", tmp_path / "again", tp=2, verify=True)
    assert digest(rank_files(tmp_path / "again")) == RECORDED[f"{variant} 2"]
    assert reshard.verify(saved(variant), tmp_path / "again").ok


@pytest.mark.parametrize(
    ("family", "what"), [("gpt_oss", "2 key/value heads"), ("falcon_h1", "2 groups")]
)
def test_more_ranks_than_vllm_repeats_for_are_refused(cli, family, what, tmp_path):
    error = cli("convert", saved(family), tmp_path, "--to", "vllm", "--tp", 4, status=1).stderr
    assert f"cannot share {what}" in error and "would work: 1, 2." in error


def test_a_family_without_the_naming_is_sent_to_the_usual_loader(cli, tmp_path):
    source = tiny_states.published("deepseek_v32")
    assert "`reshard merge`" in cli("convert", source, tmp_path, "--to", "vllm", status=1).stderr
    cli("merge", source, tmp_path)
    assert_same(tmp_path, source)


@pytest.mark.parametrize(
    ("family", "added"),
    [
        ("glm4_moe_lite", {"first_k_dense_replace": 1, "topk_method": "noaux_tc"}),
        ("minimax_m2", {"rotary_dim": 4, "use_routing_bias": True, "scoring_func": "sigmoid"}),
    ],
)
def test_the_config_gets_what_vllm_must_be_told(family, added, tmp_path):
    file = shutil.copytree(saved(family), tmp_path / "in") / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps({key: own for key, own in config.items() if key not in added}))
    reshard.convert(file.parent, tmp_path / "out", to="vllm")
    assert added.items() <= json.loads((tmp_path / "out/config.json").read_text()).items()


def test_a_tie_that_only_the_top_of_the_config_states_is_told_to_the_language_model(tmp_path):
    reshard.convert(saved("qwen3_5"), tmp_path, to="vllm")
    configs = [
        json.loads((own / "config.json").read_text()) for own in (saved("qwen3_5"), tmp_path)
    ]
    assert [own["text_config"]["tie_word_embeddings"] for own in configs] == [False, True]


def test_mambas_rates_from_float32_and_from_another_device(cli, tmp_path):
    name, rates = "model.layers.0.mamba.A_log", "model.layers.0.mamba.mamba.A"
    source = shutil.copytree(saved("falcon_h1"), tmp_path / "in")
    weights = stored(source) | {name: torch.linspace(-3, 5, 8)}
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    cli("convert", source, tmp_path / "out", "--to", "vllm", "--dtype", "bf16")
    ranks = load_file(file := tmp_path / "out/model-rank-0-part-0.safetensors")
    assert torch.equal(ranks[rates], -weights[name].double().exp().float())

    other = "model.layers.1.mamba.mamba.A"  # Its A_log is bfloat16, and a GPU's exp is a bit off.
    save_file(ranks | {other: ranks[other].nextafter(torch.zeros(8))}, file)
    cli("merge", tmp_path / "out", tmp_path / "back")
    back = stored(tmp_path / "back")
    assert torch.allclose(back.pop(name), weights.pop(name), rtol=2**-22, atol=2**-23)
    assert_same(back, weights)

    save_file(ranks | {rates: -ranks[rates]}, file)
    assert "is above 0" in cli("merge", tmp_path / "out", tmp_path / "no", status=1).stderr


def test_mambas_rates_take_no_optimizer_state(cli, tmp_path):
    job = ("convert", tiny_states.trained("falcon_h1"), tmp_path, "--to", "dcp", "--names", "vllm")
    assert "--state model" in cli(*job, status=1).stderr
    cli(*job, "--state", "model")
    assert reshard.verify(tiny_states.published("falcon_h1"), tmp_path).ok


def test_an_untied_head_that_vllm_lacks_is_refused(cli, tmp_path):
    error = cli("convert", saved("gemma2.other-tie"), tmp_path, "--to", "vllm", status=1).stderr
    assert "has no place for lm_head.weight" in error
