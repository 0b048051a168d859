"""--quantize fp8, with transformers as the judge."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

import reshard
from reshard._engine import watermark
from reshard._kernels.quantizing import round_to_e4m3
from tests.support import dcp, fp8, models
from tests.support.corpus import CORPUS
from tests.support.crashes import killed
from tests.support.tensors import assert_same, stored, tree_of

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("transformers")]
QUANTIZE = "--quantize", "fp8"
BLOCKS = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 2}
ATTENTION, MLP = {f"{x}_proj" for x in "qkvo"}, {"gate_proj", "up_proj", "down_proj"}
UP = "model.layers.0.mlp.up_proj.weight"


def llama(**changes):
    return models.saved("llama", **BLOCKS | changes)


def moe():
    return models.saved("qwen3_moe", **BLOCKS, **EXPERTS, mlp_only_layers=None)


def changed(source, folder, weights=None, **settings):
    shutil.copytree(source, folder)
    save_file(stored(source) | (weights or {}), folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def layers_in(folder):
    return {name.split(".")[-2] for name in fp8.quantized_in(folder)}


def assert_loads(folder, source, model_class=transformers.AutoModelForCausalLM):
    return fp8.assert_loads_both_ways(model_class, folder, source)


def test_rounding_is_torchs_around_every_border():
    """Only the upper 16 bits, and whether any below is set, can decide. See also the sweep."""
    upper = np.arange(0x43E0 + 1, dtype=np.uint32)[:, None] << 16
    bits = upper | np.array([0, 1, 0x8000, 0xFFFF], np.uint32)
    expected = torch.from_numpy(bits.view(np.float32)).to(fp8.FP8).view(torch.uint8).numpy()
    assert np.array_equal(round_to_e4m3(bits, np.empty_like(bits)), expected)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_the_bits_and_the_error_are_transformers(cli, tmp_path, dtype):
    source, out = tmp_path / "source", tmp_path / "out"
    torch.manual_seed(0)
    wide = torch.randn(256, 128) * torch.logspace(-9, 1, 128)
    wide[128:] = 0
    changed(llama(), source, {UP: wide})
    said = cli("merge", source, out, *QUANTIZE, "--json", *(["--dtype", dtype] if dtype else []))
    plain = {n: t.to(getattr(torch, dtype or "float32")) for n, t in stored(source).items()}
    assert len(fp8.assert_as_transformers_quantizes(out, plain)) == 14
    report = json.loads(said.stdout)
    assert report["largest_error"] == fp8.largest_error(out, plain)
    assert not report["warnings"]


def test_a_tied_model_loads_and_the_summary_has_the_error(cli, tmp_path):
    source, out = llama(tie_word_embeddings=True), tmp_path / "out"
    said = cli("merge", source, out, *QUANTIZE, "--verify").stdout
    error = fp8.largest_error(out, stored(source))
    assert f"Largest error of quantizing: {error['absolute']:.3g} in {error['tensor']}" in said
    assert fp8.settings_of(out)["ignored_layers"] == ["model.embed_tokens", "lm_head"]
    assert_loads(out, source)
    assert reshard.merge(source, tmp_path / "plain").largest_error is None


def test_experts_load_and_routers_stay(tmp_path):
    model = models.build("qwen3_moe", **BLOCKS, **EXPERTS)
    model.config.save_pretrained(dcp.save({"model": model.state_dict()}, tmp_path / "run"))
    reshard.merge(tmp_path / "run", tmp_path / "out", quantize="fp8")
    assert len(fp8.assert_as_transformers_quantizes(tmp_path / "out", stored(moe()))) == 20
    *_, narrow = assert_loads(tmp_path / "out", moe())
    reshard.convert(moe(), tmp_path / "live", to="dcp", fsdp=2, quantize="fp8")
    assert_same(dict(reshard.open(tmp_path / "live").full()), dict(narrow.state_dict()))


def test_what_a_server_fuses_stays_together(tmp_path):
    keep = ["*.0.self_attn.k_proj.*", "*.1.mlp.experts.1.up_proj.weight"]
    report = reshard.merge(moe(), tmp_path / "out", quantize="fp8", keep_dtype=keep)
    assert len(fp8.quantized_in(tmp_path / "out")) == 20 - 3 - 6
    assert any("fuses" in note and "q_proj" in note for note in report.notes)
    assert_loads(tmp_path / "out", moe())


def test_layers_with_partial_blocks_stay(tmp_path):
    source = llama(intermediate_size=192)
    report = reshard.merge(source, tmp_path / "out", quantize="fp8")
    assert layers_in(tmp_path / "out") == ATTENTION
    assert any("not 128 x 128" in note and "down_proj" in note for note in report.notes)
    assert_loads(tmp_path / "out", source)


@pytest.mark.parametrize(("inner", "quantized"), [(128, ATTENTION | MLP), (64, ATTENTION)])
def test_small_experts_need_whole_blocks_where_they_are_fused(tmp_path, inner, quantized):
    sizes = {"hidden_size": 64, "moe_intermediate_size": inner, "num_hidden_layers": 1}
    source = models.saved("qwen3_moe", **BLOCKS | EXPERTS | sizes)
    reshard.merge(source, tmp_path / "out", quantize="fp8")
    assert layers_in(tmp_path / "out") == quantized
    assert_loads(tmp_path / "out", source)


def test_a_model_smaller_than_a_block_is_only_for_transformers(tmp_path):
    source = models.saved("llama")
    [warning] = reshard.merge(source, tmp_path / "out", quantize="fp8").warnings
    assert "vLLM does not" in warning
    assert len(fp8.assert_as_transformers_quantizes(tmp_path / "out", stored(source))) == 28
    assert_loads(tmp_path / "out", source)
    served = reshard.convert(source, tmp_path / "served", for_="vllm", quantize="fp8")
    assert any("Nothing is quantized" in warning for warning in served.warnings)
    assert "quantization_config" not in (tmp_path / "served/config.json").read_text()
    assert_same(tmp_path / "served", source)


@pytest.mark.parametrize(
    ("model_type", "class_name", "quantized"),
    [
        ("gpt_oss", "GptOssForCausalLM", ATTENTION),
        ("mamba", "MambaForCausalLM", {"in_proj"}),
        ("llama", "LlamaForSequenceClassification", ATTENTION | MLP),
        ("gemma3", "Gemma3ForConditionalGeneration", ATTENTION | MLP),
    ],
)
def test_only_the_loaders_linear_layers_are_quantized(tmp_path, model_type, class_name, quantized):
    model_class = fp8.save_in_blocks(model_type, class_name, tmp_path / "source")
    report = reshard.merge(tmp_path / "source", tmp_path / "out", quantize="fp8")
    assert layers_in(tmp_path / "out") == quantized
    assert not any("vision" in name for name in fp8.quantized_in(tmp_path / "out"))
    assert any("stay plain" in own for own in report.warnings) == (model_type == "gpt_oss")
    assert_loads(tmp_path / "out", tmp_path / "source", model_class)


def test_experts_that_only_vllm_takes(cli, tmp_path):
    source, out, served = (tmp_path / name for name in ("source", "out", "served"))
    model_class = fp8.save_in_blocks("llama4_text", "Llama4ForCausalLM", source)
    assert "--to hf --for vllm" in cli("merge", source, out, *QUANTIZE).stderr
    assert_loads(out, source, model_class)
    said = cli("convert", source, served, *QUANTIZE, "--to", "hf", "--for", "vllm").stderr
    assert "for vllm alone" in said
    more = fp8.assert_as_transformers_quantizes(served, stored(source)) - fp8.quantized_in(out)
    assert more == {name for name in stored(source) if ".experts." in name} != set()
    reshard.merge(served, tmp_path / "back", dequantize=True, dtype="float32")
    codes, values = stored(served), stored(tmp_path / "back")
    assert all(torch.equal(values[n], fp8.values_of(codes[n], codes[n + fp8.SCALES])) for n in more)
    reshard.convert(source, tmp_path / "older", quantize="fp8", for_="vllm==0.11.0")
    assert_same(tmp_path / "older", out)


def test_a_model_that_transformers_would_fail_on(cli, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    fp8.save_in_blocks("hrm_text", "HrmTextForCausalLM", source)
    assert "--to hf --for vllm" in cli("merge", source, out, *QUANTIZE, status=1).stderr
    cli("convert", source, out, *QUANTIZE, "--to", "hf", "--for", "vllm")
    assert fp8.assert_as_transformers_quantizes(out, stored(source))


def test_an_unknown_model_goes_by_names_and_says_so(tmp_path):
    extra = {"model.layers.0.table.weight": torch.ones(128, 128)}
    source = changed(llama(), tmp_path / "source", extra, model_type="mine", architectures=["Mine"])
    report = reshard.merge(source, tmp_path / "out", quantize="fp8")
    assert len(fp8.assert_as_transformers_quantizes(tmp_path / "out", stored(source))) == 14
    assert "model.layers.0.table" in fp8.settings_of(tmp_path / "out")["modules_to_not_convert"]
    assert any("went by their names" in warning for warning in report.warnings)
    plan = reshard.merge(source, tmp_path / "plan", quantize="fp8", dry_run=True, keep_dtype=UP)
    assert sum(name.endswith("weight") for name in plan.renamed) == 12
    assert plan.largest_error is None


def test_no_config_is_a_warning(tmp_path):
    source = shutil.copy(llama() / "model.safetensors", tmp_path)
    report = reshard.merge(source, tmp_path / "bare", quantize="fp8")
    assert any("--config" in warning for warning in report.warnings)
    assert not reshard.merge(source, tmp_path / "out", quantize="fp8", config=llama()).warnings
    assert_same(tmp_path / "bare", tmp_path / "out")
    assert fp8.settings_of(tmp_path / "out")["weight_block_size"] == [128, 128]


def test_with_no_config_any_matrix_of_a_layer_is_quantized(tmp_path):
    """Scales that would not be aligned after the codes stay before them."""
    shapes = {"h.0.mine.weight": (301, 201), "h.0.up_proj.weight": (130, 8200)}
    plain = ("h.0.pos_embed.weight", "h.0.moe.gate.weight", "tokens.weight")
    weights = {
        n: torch.randn(own) for n, own in (shapes | dict.fromkeys(plain, (128, 128))).items()
    }
    save_file(weights, tmp_path / "in.safetensors")
    report = reshard.merge(tmp_path / "in.safetensors", tmp_path / "out", quantize="fp8")
    assert fp8.assert_as_transformers_quantizes(tmp_path / "out", weights) == shapes.keys()
    assert report.largest_error == fp8.largest_error(tmp_path / "out", weights)
    with safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert set(file.offset_keys()[-2:]) == shapes.keys()


def test_a_block_too_small_for_a_scale_keeps_its_values(tmp_path):
    tiny = torch.linspace(-1e-37, 1e-37, 256 * 128).reshape(256, 128)
    tiny[128:] *= 1e-6
    reshard.merge(changed(llama(), tmp_path / "in", {UP: tiny}), tmp_path / "out", quantize="fp8")
    out = stored(tmp_path / "out")
    assert (fp8.values_of(out[UP], out[UP + fp8.SCALES]) - tiny).abs().max() < 1e-37 / 16


@pytest.mark.parametrize(("value", "word"), [("nan", "NaN"), ("-inf", "an infinity")])
def test_a_value_that_is_not_finite_is_refused(cli, tmp_path, value, word):
    weight = torch.ones(256, 128)
    weight[200, 5] = float(value)
    job = "merge", changed(llama(), tmp_path / "in", {UP: weight}), tmp_path / "out", *QUANTIZE
    assert f"{UP}: it holds {word}" in cli(*job, status=1).stderr
    cli(*job, "--keep-dtype", UP)
    assert len(fp8.assert_as_transformers_quantizes(tmp_path / "out", stored(job[1]))) == 12


def test_a_quantized_source_is_dequantized_first(cli, tmp_path):
    once, again, plain = (tmp_path / name for name in ("once", "again", "plain"))
    cli("merge", llama(), once, *QUANTIZE)
    assert "Add --dequantize" in cli("merge", once, again, *QUANTIZE, status=1).stderr
    cli("merge", once, again, *QUANTIZE, "--dequantize", "--keep-dtype", "*.down_proj.weight")
    cli("merge", once, plain, "--dequantize")
    codes = stored(once)
    assert torch.equal(
        stored(plain)[UP], fp8.values_of(codes[UP], codes[UP + fp8.SCALES]).bfloat16()
    )
    assert len(fp8.assert_as_transformers_quantizes(again, stored(plain))) == 12
    assert_loads(again, plain)


@pytest.mark.parametrize(
    ("options", "words", "advised"),
    [
        ("--to megatron", "format megatron has no place", "--to hf"),
        ("--to paddle", "format paddle has no place", "--to hf"),
        ("--to deepspeed", "format deepspeed has no place", "--to hf"),
        ("--to verl", "format verl has no place", "--to hf"),
        ("--to hf --names meta", "meta naming has no place", "--to hf --names hf"),
        ("--to dcp", "--state model", "--to dcp --state model"),
    ],
)
def test_a_result_with_no_place_for_it(cli, tmp_path, options, words, advised):
    model = models.build("llama", num_hidden_layers=1)
    state = {"lm_head.weight": {"exp_avg": model.lm_head.weight.detach()}}
    tree = {"model": model.state_dict(), "optimizer": {"state": state}}
    model.config.save_pretrained(dcp.save(tree, tmp_path / "run"))
    job = "convert", tmp_path / "run", tmp_path / "out", *QUANTIZE
    assert words in cli(*job, *options.split(), status=2 if "format" in words else 1).stderr
    cli(*job, *advised.split())
    assert sum(name.endswith(fp8.SCALES) for name in reshard.open(tmp_path / "out")) == 7


@pytest.mark.parametrize("trainer", ["torchtitan", "paddleformers"])
def test_a_trainer_would_take_codes_for_weights(cli, tmp_path, trainer):
    job = "convert", llama(), tmp_path / "out", "--to", "hf", "--for", trainer
    assert "Leave out --quantize" in cli(*job, *QUANTIZE, status=2).stderr
    cli(*job)
    assert_same(tmp_path / "out", llama())


def test_folding_and_averaging_take_one_pass(cli, tmp_path):
    lora = CORPUS / "dcp-lora/ckpt"
    job = "merge", lora, tmp_path / "no", *QUANTIZE
    assert "--lora fold" in cli(*job, "--lora", "adapter", status=2).stderr
    assert "--lora fold" in cli(*job, "--names", "keep", status=1).stderr
    other = changed(llama(), tmp_path / "other", {UP: torch.ones(256, 128) / 3})
    for command, options in [
        (("merge", lora), ("--lora", "fold", "--dtype", "bf16")),
        (("average", llama(), other), ()),
    ]:
        one, plain = tmp_path / f"one-{command[0]}", tmp_path / f"plain-{command[0]}"
        cli(*command, one, *options, *QUANTIZE)
        cli(*command, plain, *options)
        assert fp8.assert_as_transformers_quantizes(one, stored(plain))


@pytest.mark.parametrize("release", ["vllm", "sglang"])
def test_a_servers_files_are_those_of_the_quantized_folder(tmp_path, release):
    served = {"to": "vllm", "tp": 2, "for_": release, "dtype": "bf16"}
    keep = "*.0.self_attn.qkv_proj.weight"
    reshard.merge(moe(), tmp_path / "plain", dtype="bf16")
    first = reshard.merge(
        tmp_path / "plain", tmp_path / "fp8", quantize="fp8", keep_dtype=keep.replace("qkv", "q")
    )
    reshard.convert(tmp_path / "fp8", tmp_path / "two", **served)
    report = reshard.convert(
        tmp_path / "plain", tmp_path / "one", **served, quantize="fp8", keep_dtype=keep
    )
    assert report.largest_error == first.largest_error
    assert fp8.settings_of(tmp_path / "one") == fp8.settings_of(tmp_path / "two")
    assert reshard.verify(tmp_path / "one", tmp_path / "two", names="keep").ok
    assert reshard.verify(tmp_path / "fp8", tmp_path / "one").ok
    reshard.convert(
        tmp_path / "plain",
        tmp_path / "like",
        like=tmp_path / "two",
        quantize="fp8",
        keep_dtype=keep,
    )
    assert reshard.verify(tmp_path / "like", tmp_path / "two", names="keep").ok


def test_verify_tells_its_own_result_from_another(tmp_path):
    reshard.merge(llama(), tmp_path / "out", quantize="fp8")
    other = changed(llama(), tmp_path / "other", {UP: stored(llama())[UP] + 2})
    found = dict(reshard.verify(other, tmp_path / "out").differences)
    assert found.keys() == fp8.quantized_in(tmp_path / "out")
    assert "not as --quantize fp8 makes it: the values differ by at most 2.0" in found.pop(UP)
    assert set(found.values()) == {"FP8 in OTHER, exactly as --quantize fp8 makes it"}


def test_a_weight_is_read_once_and_any_memory_gives_the_same(tmp_path):
    source = llama(intermediate_size=8320, num_hidden_layers=1)  # Wider than one tile.
    once = reshard.merge(source, tmp_path / "once", quantize="fp8", workers=1)
    assert once.bytes_read < 1.02 * (source / "model.safetensors").stat().st_size
    assert fp8.assert_as_transformers_quantizes(tmp_path / "once", stored(source))
    small = reshard.merge(source, tmp_path / "small", quantize="fp8", workers=3, max_memory="1MiB")
    assert tree_of(tmp_path / "small") == tree_of(tmp_path / "once")
    assert small.largest_error == once.largest_error


@pytest.mark.parametrize("layout", [{"to": "hf"}, {"to": "dcp", "fsdp": 3}])
def test_a_job_goes_on_within_a_matrix_of_several_bands(tmp_path, monkeypatch, layout):
    weights = {UP: torch.randn(2560, 1024).bfloat16()}  # Five tiles.
    save_file(weights, tmp_path / "in.safetensors")
    monkeypatch.setattr(watermark, "BYTES_BETWEEN_MARKS", 1)

    def job(out, **options):
        source = tmp_path / "in.safetensors"
        return reshard.convert(source, tmp_path / out, quantize="fp8", **layout, **options)

    whole, writes = job("whole"), itertools.count()
    assert killed(
        monkeypatch,
        lambda: job("out", max_memory="200KiB"),
        lambda _, call, given: call == "pwritev" and next(writes) == 7,
    )
    resumed = job("out", max_memory="3MiB", verify=True)
    assert resumed.bytes_written < 0.9 * whole.bytes_written
    assert resumed.largest_error == whole.largest_error
    assert tree_of(tmp_path / "out") == tree_of(tmp_path / "whole")


def test_the_error_outlives_an_interruption(tmp_path, monkeypatch):
    first = next(name for name in stored(llama()) if "proj" in name)
    source = changed(llama(), tmp_path / "in", {first: stored(llama())[first] * 9})
    whole = reshard.merge(source, tmp_path / "whole", quantize="fp8")
    monkeypatch.setattr(watermark, "BYTES_BETWEEN_MARKS", 30_000)

    def job():
        return reshard.merge(
            source, tmp_path / "out", quantize="fp8", workers=1, max_memory="64KiB"
        )

    assert killed(monkeypatch, job, lambda _, call, given: call == "pwritev" and given[2] > 450_000)
    resumed = job()
    assert resumed.bytes_written < whole.bytes_written / 2
    assert resumed.largest_error == whole.largest_error
    assert whole.largest_error["tensor"] == first
    assert tree_of(tmp_path / "out") == tree_of(tmp_path / "whole")
