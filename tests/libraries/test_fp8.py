"""--quantize fp8 on every language model of transformers, in vLLM, and on a real model."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import reshard
from reshard._edits.quantizing import known
from reshard._kernels.quantizing import round_to_e4m3
from tests.models.test_real_model import answer, original  # noqa: F401
from tests.oracles.architectures import TASKS, architectures
from tests.scale.test_engines import ended, launched
from tests.support import fp8, models
from tests.support.processes import started
from tests.support.releases import judge
from tests.support.tensors import stored, tree_of
from tests.support.vllm import APART

UNLOADABLE = {
    "ergo",
    "ernie4_5_vl_moe",
    "hrm_text",
    "nemo_speechlm",
    "qianfan_ocr",
    "unlimited_ocr",
}
SERVED = [
    *("llama", "qwen2", "qwen3_moe", "mixtral", "deepseek_v3", "phi3", "gemma2"),
    *("qwen3_next", "qwen2_moe", "olmoe", "gpt_neox", "granitemoe", "minicpm3"),
    *("gemma3n_text", "qwen2_5_vl", "qwen3_5_moe", "glm_ocr", "blip-2"),
]


def test_rounding_is_torchs_for_every_float32_up_to_the_largest_code():
    last, step = int(np.float32(464).view(np.uint32)), 1 << 20
    for start in range(0, last, step):
        bits = np.arange(start, min(start + step, last), dtype=np.uint32)
        expected = torch.from_numpy(bits.view(np.float32)).to(fp8.FP8).view(torch.uint8).numpy()
        assert np.array_equal(round_to_e4m3(bits, np.empty_like(bits)), expected)


def judge_architecture(model_type, model_class, source, out):
    """Says how far it could be judged."""
    if model_type in UNLOADABLE:
        with pytest.raises(reshard.ConversionError, match="transformers would not load"):
            reshard.merge(source, out, quantize="fp8")
        return "refused"
    reshard.merge(source, out, quantize="fp8")
    if not fp8.assert_as_transformers_quantizes(out, stored(source)):
        return "plain"
    loaded = fp8.assert_loads_both_ways(model_class, out, source)
    try:
        fp8.logits_of(loaded[0])
    except Exception:  # It needs images, or other sizes.
        return "loaded"
    fp8.assert_same_logits(*loaded)
    return "run"


@pytest.mark.parametrize("quarter", range(4))
def test_transformers_loads_every_architecture(quarter, subtests, tmp_path):
    transformers.logging.disable_progress_bar()
    verdicts, source = [], tmp_path / "case/source"
    for model_type, _, class_name in architectures()[quarter::4]:
        shutil.rmtree(source.parent, ignore_errors=True)
        try:
            model_class = fp8.save_in_blocks(model_type, class_name, source)
        except Exception:  # It has no small form.
            continue
        with subtests.test(class_name):
            out = source.with_name("out")
            verdicts.append(judge_architecture(model_type, model_class, source, out))
    assert verdicts.count("run") > 55


def saved(model_type, folder):
    name = (TASKS["causal"] | TASKS["image-text"])[model_type]
    fp8.save_in_blocks(model_type, name, folder)
    return folder


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen4_exp"])
def test_the_language_model_alone_loads_from_a_multimodal_folder(tmp_path, model_type):
    source = saved(model_type, tmp_path / "source")
    reshard.merge(source, tmp_path / "out", quantize="fp8")
    model_class = transformers.AutoModelForCausalLM
    fp8.assert_same_logits(*fp8.assert_loads_both_ways(model_class, tmp_path / "out", source))


def test_vllm_loads_the_folder(tmp_path):
    folders, spared = [], ["*.0.self_attn.k_proj.weight", "*.1.*.experts.2.*"]
    cases = [(own, []) for own in SERVED] + [("qwen3_moe", spared), ("mixtral", spared)]
    for number, (model_type, keep) in enumerate(cases):
        folders += saved(model_type, tmp_path / f"plain-{number}"), tmp_path / f"fp8-{number}"
        reshard.merge(*folders[-2:], quantize="fp8", keep_dtype=keep)
    assert "unserved" not in judge("vllm_fp8.py", *folders, path=[APART]).stdout


def test_vllm_loads_the_experts_that_transformers_would_not(tmp_path):
    folders = []
    for model_type in known()["experts_in"]["vllm"]:
        source, out = saved(model_type, tmp_path / model_type), tmp_path / f"{model_type}-fp8"
        if model_type == "qwen3_vl_moe":
            as_published(source)
        reshard.convert(source, out, to="hf", for_="vllm", quantize="fp8")
        assert any(".experts." in name for name in fp8.quantized_in(out))
        folders += source, out
    assert "unserved" not in judge("vllm_fp8.py", *folders, path=[APART]).stdout


def as_published(folder):
    """vLLM wants Qwen3-VL's experts transposed, and a setting that transformers has dropped."""
    weights = {n: t.mT.contiguous() if ".experts." in n else t for n, t in stored(folder).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["norm_topk_prob"] = True
    (folder / "config.json").write_text(json.dumps(config))


def test_a_model_that_vllm_would_get_wrong(tmp_path):
    source = saved("falcon_h1", tmp_path / "source")
    with pytest.raises(reshard.ConversionError, match="Leave out --quantize"):
        reshard.convert(source, tmp_path / "served", for_="vllm", quantize="fp8")
    reshard.convert(source, tmp_path / "served", for_="vllm")
    [warning] = reshard.merge(source, tmp_path / "out", quantize="fp8").warnings
    assert "vLLM would take" in warning
    said = judge("vllm_fp8.py", tmp_path / "served", tmp_path / "out", path=[APART], check=False)
    assert said.stdout.startswith("FAIL")


def test_vllm_loads_the_shards(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    sizes |= {"num_hidden_layers": 2, "head_dim": 128, "num_attention_heads": 2}
    folders = []
    for family, keep in [("llama", []), ("phi3", []), ("qwen3_moe", ["*.0.mlp.experts.*"])]:
        source, shards = models.saved(family, **sizes), tmp_path / f"{family}-shards"
        options = {"quantize": "fp8", "dtype": "bf16", "keep_dtype": keep}
        reshard.convert(source, shards, to="vllm", tp=2, for_="vllm", **options)
        reshard.merge(source, tmp_path / family, **options)
        folders += shards, tmp_path / family
    assert judge("vllm_load.py", *folders, path=[APART]).stdout.count("ok ") == 3


def test_ranks_and_ray_give_the_same_bytes_and_error(tmp_path):
    source = saved("mixtral", tmp_path / "source")
    expected = reshard.merge(source, tmp_path / "local", quantize="fp8", max_shard_size="300KB")
    options = "--quantize", "fp8", "--max-shard-size", "300KB"
    first, _ = ended(launched(("merge", source, tmp_path / "ranks", *options), 2), 0)
    job = "merge", source, tmp_path / "ray", *options, "--engine", "ray", "--json"
    [on_ray] = ended([started(*job, RAY_ADDRESS="")], 0)
    assert first["largest_error"] == on_ray["largest_error"] == expected.largest_error
    assert expected.largest_error == fp8.largest_error(tmp_path / "local", stored(source))
    assert tree_of(tmp_path / "ranks") == tree_of(tmp_path / "ray") == tree_of(tmp_path / "local")


@pytest.mark.parametrize("layout", [{"to": "dcp", "fsdp": 3}, {"to": "vllm", "tp": 2}])
def test_ranks_cut_matrices_of_several_bands(tmp_path, layout):
    sizes = {"hidden_size": 512, "intermediate_size": 8448, "num_hidden_layers": 1}
    source = models.saved("llama", **sizes, head_dim=128, num_attention_heads=4)
    expected = reshard.convert(source, tmp_path / "local", quantize="fp8", **layout)
    options = [word for key, value in layout.items() for word in (f"--{key}", value)]
    job = "convert", source, tmp_path / "ranks", *options, "--quantize", "fp8", "--verify"
    first, *_ = ended(launched((*job, "--max-memory", "3MiB"), 3), 0)
    assert first["largest_error"] == expected.largest_error
    assert tree_of(tmp_path / "ranks") == tree_of(tmp_path / "local")


def test_a_real_model_says_the_same(original, tmp_path):  # noqa: F811
    """SmolLM2 has 576 columns, and so stays plain. Widened with zeros, it is the same model."""
    folder, text = original
    [warning] = reshard.merge(folder, tmp_path / "plain", quantize="fp8").warnings
    assert "Nothing is quantized" in warning
    assert answer(tmp_path / "plain") == text

    config = json.loads((tmp_path / "plain/config.json").read_text())
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}
    sizes["rms_norm_eps"] = config["rms_norm_eps"] * 576 / 768
    wide = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | sizes))
    weights = wide.state_dict()
    for name, tensor in stored(tmp_path / "plain").items():
        values = tensor.float() * ((576 / 768) ** 0.5 if "norm" in name else 1)
        weights[name].zero_()[tuple(map(slice, tensor.shape))] = values
    wide.bfloat16().save_pretrained(tmp_path / "plain")
    assert not reshard.merge(tmp_path / "plain", tmp_path / "fp8", quantize="fp8").warnings
    assert len(fp8.quantized_in(tmp_path / "fp8")) == 7 * 30
    assert "The capital of France is Paris" in answer(tmp_path / "fp8")
