"""--dequantize on what each quantizing library wrote, against that library's own result."""

import json
import shutil
from fnmatch import fnmatch

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support.corpus import REPORTS
from tests.support.quantized import quantized_model
from tests.support.tensors import assert_same, stored

MODELS = ("int4-qwen3", "mixed-llama", "nf4-gpt2", "fp4-llama", "int8-llama", "mxfp4-gpt-oss")
Q, UP = "model.layers.0.self_attn.q_proj.", "model.layers.0.mlp.up_proj."
OUT, FC = "model.layers.0.self_attn.o_proj.", "transformer.h.0.mlp.c_fc."
STATE = FC + "weight.quant_state.bitsandbytes__nf4"
EXPERTS = "model.layers.0.mlp.experts."


def sample(case):
    return REPORTS / case / "ckpt"


def truth(case):
    return stored(REPORTS / case / "weights.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def changed(case, folder, tensors=(), **settings):
    """Copy a sample with a function applied to some tensors, or None for those that are lost."""
    shutil.copytree(sample(case), folder)
    weights = stored(folder)
    for name, change in dict(tensors).items():
        old = weights.pop(name, None)
        weights |= {name: change(old).contiguous()} if change else {}
    save_file(weights, folder / "model.safetensors")
    if settings:
        config = config_of(folder)
        config["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_state(**values):
    def change(old):
        text = json.dumps(json.loads(bytes(old.tolist())) | values)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("case", [*MODELS, "actorder-layer"])
def test_the_result_is_the_librarys_own(cli, out, case):
    result = cli("merge", sample(case), out, "--dequantize", "--verify", "--json")
    assert not result.stderr
    assert_same(out, truth(case))
    gone = stored(sample(case)).keys() - truth(case).keys()
    assert {name for name in gone if not name.endswith(("_packed", "_blocks"))} == set(
        result.json["dropped"]
    )
    if case in MODELS:
        assert "quantization" not in str(config_of(out)) and config_of(out)["dtype"] == "bfloat16"


@pytest.mark.parametrize("case", [*MODELS, "actorder-layer"])
def test_any_slice_has_the_same_values(case):
    weights, expected = reshard.open(sample(case), dequantize=True), truth(case)
    for name in (own for own, tensor in expected.items() if tensor.dim() > 1):
        assert torch.equal(weights[name][..., 1:5, 3:17], expected[name][..., 1:5, 3:17]), name


@pytest.mark.framework
@pytest.mark.xdist_group("transformers")
def test_transformers_loads_each_result(tmp_path):
    from transformers import AutoModelForCausalLM

    for case in MODELS:
        reshard.merge(sample(case), tmp_path / case, dequantize=True)
        _, info = AutoModelForCausalLM.from_pretrained(tmp_path / case, output_loading_info=True)
        assert not any(info.values()), case


@pytest.mark.parametrize("case", ["mixed-llama", "fp4-llama"])
def test_a_wider_dtype_has_what_the_library_rounded(cli, out, case):
    cli("merge", sample(case), out, "--dequantize", "--dtype", "fp32", "--max-memory", "2kB")
    assert_same(out, {name: tensor.float() for name, tensor in truth(case).items()})
    assert config_of(out)["dtype"] == "float32"


def test_openais_own_files_keep_their_order_of_axes(cli, tmp_path, out):
    weights, name = stored(sample("mxfp4-gpt-oss")), "block.0.mlp.mlp1_weight"
    own = {f"{name}.{r}": weights[f"{EXPERTS}gate_up_proj_{r}"] for r in ("blocks", "scales")}
    bias = {"block.0.mlp.mlp1_bias": weights[EXPERTS + "gate_up_proj_bias"]}
    save_file(own | bias, source := tmp_path / "in.safetensors")
    cli("merge", source, out, "--dequantize")
    assert_same(out, {name: truth("mxfp4-gpt-oss")[EXPERTS + "gate_up_proj"].mT} | bias)


@pytest.mark.parametrize(
    ("case", "to"), [("int4-qwen3", "megatron"), ("mixed-llama", "vllm"), ("fp4-llama", "dcp")]
)
def test_a_refusal_to_cut_leads_to_dequantizing(cli, tmp_path, out, case, to):
    job = "convert", sample(case), tmp_path / "cut", "--to", to, "--tp", 2
    assert "--dequantize" in cli(*job, status=1).stderr
    cli(*job, "--dequantize")
    cli("merge", tmp_path / "cut", out)
    assert_same(out, truth(case))
    assert "quantization_config" not in config_of(out)


@pytest.mark.parametrize("case", ["mixed-llama", "nf4-gpt2", "mxfp4-gpt-oss"])
def test_a_sharded_source_stays_sharded(cli, tmp_path, out, case):
    cli("convert", sample(case), tmp_path / "in", "--to", "dcp", "--fsdp", 3)
    cli("convert", tmp_path / "in", tmp_path / "cut", "--dequantize")
    assert len(list((tmp_path / "cut").glob("*.distcp"))) == 3
    cli("merge", tmp_path / "cut", out)
    assert_same(out, truth(case))


def test_a_refusal_to_cast_leads_to_dequantizing(cli, out):
    job = "merge", sample("fp4-llama"), out, "--dtype", "fp16"
    assert "pass --dequantize" in cli(*job, status=1).stderr
    cli(*job, "--dequantize")
    assert_same(out, {name: tensor.half() for name, tensor in truth("fp4-llama").items()})


@pytest.mark.parametrize("role", ["weight", "weight_packed", "*"])
def test_a_glob_takes_a_weight_by_its_plain_or_its_stored_name(cli, tmp_path, out, role):
    job, rest = ("merge", sample("int4-qwen3")), truth("int4-qwen3")
    cli(*job, out, "--dequantize", "--include", f"*.up_proj.{role}")
    assert_same(out, {UP + "weight": rest.pop(UP + "weight")})
    cli(*job, tmp_path / "rest", "--dequantize", "--exclude", f"*.up_proj.{role}")
    assert_same(tmp_path / "rest", rest)


@pytest.mark.parametrize(
    ("case", "key"), [("int4-qwen3", "ignore"), ("fp4-llama", "llm_int8_skip_modules")]
)
def test_a_partly_plain_model_has_a_true_config(cli, out, case, key):
    options = "--dequantize", "--dtype", "bf16", "--keep-dtype", "*.up_proj.weight"
    assert not cli("merge", sample(case), out, *options).stderr
    expected = {name: own for name, own in truth(case).items() if not name.startswith(UP)}
    matrices = {name.removesuffix(".weight") for name, own in expected.items() if own.dim() == 2}
    assert set(config_of(out)["quantization_config"][key]) == matrices
    assert_same(out, expected | {n: t for n, t in stored(sample(case)).items() if n.startswith(UP)})


def test_no_config_can_say_that_half_of_a_module_is_plain(cli, out):
    job = "merge", sample("mxfp4-gpt-oss"), out, "--dequantize", "--overwrite", "--keep-dtype"
    assert "Spare all of them, or none" in cli(*job, "*.down_proj").stderr
    assert not cli(*job, "*.experts.*").stderr
    assert_same(out, sample("mxfp4-gpt-oss"))


def test_nested_settings_and_the_recipe_go(cli, tmp_path, out):
    source = changed("int4-qwen3", tmp_path / "in")
    inner = config_of(source) | {"_pre_quantization_dtype": "float16"}
    (source / "config.json").write_text(json.dumps({"model_type": "own", "decoder": inner}))
    (source / "recipe.yaml").write_text("default_stage: {}")
    assert "recipe.yaml" in cli("merge", source, out, "--dequantize", "--json").json["dropped"]
    assert "quantization" not in str(config_of(out))
    assert_same(out, truth("int4-qwen3"))


@pytest.mark.parametrize(
    ("case", "name", "change", "fault"),
    [
        ("int4-qwen3", Q + "weight_scale", None, "weight_scale is missing"),
        ("int4-qwen3", Q + "weight_shape", None, "weight_shape is missing"),
        ("int4-qwen3", Q + "weight_packed", None, "lacks its codes or scales"),
        ("int4-qwen3", Q + "weight_shape", lambda t: t + 1, "is [33, 33]"),
        ("int4-qwen3", Q + "weight_scale", lambda t: t[:, :1], "does not fit group_0"),
        ("int4-qwen3", Q + "weight_packed", lambda t: t[:, :3], "does not fit group_0"),
        ("int4-qwen3", Q + "weight_scale", lambda t: t.int(), "is int32, not"),
        ("int4-qwen3", Q + "weight_g_idx", lambda _: torch.zeros(32).int(), "16 columns into"),
        ("int4-qwen3", Q + "pre_quant_scale", lambda _: torch.ones(32), "pre_quant_scale"),
        ("mixed-llama", Q + "weight_zero_point", None, "weight_zero_point is missing"),
        ("mixed-llama", Q + "weight_zero_point", lambda t: t[1:], "[3, 2], not [4, 2]"),
        ("mixed-llama", OUT + "weight_global_scale", None, "weight_global_scale is missing"),
        ("mixed-llama", OUT + "weight_global_scale", lambda t: t * 0, "is [0.0]"),
        ("nf4-gpt2", STATE, None, "bitsandbytes__nf4 is missing"),
        ("nf4-gpt2", STATE, lambda t: t[:-9], "not valid JSON"),
        ("nf4-gpt2", STATE, with_state(shape=[72, 20]), "takes [360, 1] of bfloat16"),
        ("nf4-gpt2", STATE, with_state(blocksize=0), "gives 0 as its blocksize"),
        ("nf4-gpt2", STATE, with_state(blocksize=128), "[21], not [11]"),
        ("nf4-gpt2", STATE, with_state(quant_type="fp4"), "'fp4' as its quant_type"),
        ("nf4-gpt2", FC + "weight.quant_map", lambda t: -t, "not the table of NF4"),
        ("nf4-gpt2", FC + "weight.nested_absmax", None, "nested_absmax is missing"),
        ("nf4-gpt2", FC + "weight.absmax", None, "lacks its codes or scales"),
        ("fp4-llama", Q + "weight.absmax", None, "weight.absmax is missing"),
        ("int8-llama", Q + "SCB", None, "SCB is missing"),
        ("int8-llama", Q + "SCB", lambda t: t[1:], "[31], not [32]"),
        ("int8-llama", Q + "weight_format", lambda t: t + 2, "col_turing"),
        ("mxfp4-gpt-oss", EXPERTS + "down_proj_scales", None, "with no scales"),
        ("mxfp4-gpt-oss", EXPERTS + "down_proj_scales", lambda t: t[1:], "not [3, 32, 1]"),
    ],
)
def test_damage_is_named_before_anything_is_written(cli, tmp_path, out, case, name, change, fault):
    source = changed(case, tmp_path / "in", {name: change})
    assert fault in cli("merge", source, out, "--dequantize", status=1).stderr
    assert not out.exists()


def test_a_damaged_weight_can_be_left_out(cli, tmp_path, out):
    source = changed("int8-llama", tmp_path / "in", {Q + "SCB": None})
    assert "--exclude" in cli("merge", source, out, "--dequantize", status=1).stderr
    cli("merge", source, out, "--dequantize", "--exclude", Q + "weight")
    assert_same(out, {n: t for n, t in truth("int8-llama").items() if not n.startswith(Q)})


def rotations(*places):
    return {
        "config_groups": {"R": {"type": "hadamard", "apply": [{"location": p} for p in places]}}
    }


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        ({"transform_config": rotations("input", "weight_input")}, "transform_config"),
        ({"config_groups": {"lut": {"weights": {"type": "codebook"}}}}, "codebook"),
        ({"config_groups": {"wide": {"weights": {"group_size": 16}}}}, "wide (int8"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(cli, tmp_path, out, settings, fault):
    source = changed("int4-qwen3", tmp_path / "in", **settings)
    assert fault in cli("merge", source, out, "--dequantize", status=1).stderr
    cli("merge", source, out)
    assert_same(out, source)


def test_zeros_and_rotations_that_are_in_the_weights_need_no_settings(cli, tmp_path, out):
    source = changed(
        "int4-qwen3",
        tmp_path / "in",
        sparsity_config={"format": "dense", "sparsity_structure": "2:4"},
        transform_config=rotations("weight_input", "weight_output"),
    )
    cli("merge", source, out, "--dequantize")
    assert_same(out, truth("int4-qwen3"))


@pytest.mark.parametrize(("case", "cause"), [("mixed-llama", "settle"), ("nf4-gpt2", "Conv1D")])
def test_what_the_shapes_leave_open_needs_the_config(cli, tmp_path, out, case, cause):
    (tmp_path / "in").mkdir()
    job = "merge", shutil.copy(sample(case) / "model.safetensors", tmp_path / "in"), out
    said = cli(*job, "--dequantize", status=1).stderr
    assert cause in said and "--config" in said
    cli(*job, "--dequantize", "--config", sample(case))
    assert_same(out, truth(case))


@pytest.mark.parametrize(
    ("method", "title"),
    [
        *(("gptq", "GPTQ"), ("modelopt", "ModelOpt"), ("mlx", "MLX"), ("torchao", "torchao")),
        *(("hqq", "HQQ"), ("quanto", "quanto"), ("bitnet", "bitnet"), ("eetq", "EETQ")),
    ],
)
def test_other_methods_are_refused_by_name(cli, tmp_path, out, method, title):
    quantized_model(tmp_path / "in", method)
    assert f"by {title}" in cli("merge", tmp_path / "in", out, "--dequantize", status=1).stderr


def test_fp8_under_any_name_takes_its_scale(cli, tmp_path, out):
    codes, scale = torch.randn(4, 4).to(torch.float8_e4m3fn), torch.rand(4, 1)
    names = {"a.pos_embed": "a.pos_embed_scale", "b.in_proj_weight": "b.in_proj_scale"}
    weights = {name: codes.clone() for name in names} | {n: scale.clone() for n in names.values()}
    save_file(weights, source := tmp_path / "in.safetensors")
    cli("merge", source, out, "--dequantize")
    assert_same(out, dict.fromkeys(names, (codes.float() * scale).bfloat16()))


@pytest.mark.parametrize(("order", "status"), [("row", 0), ("col_ampere", 1)])
def test_old_releases_name_the_order_of_int8_in_words(cli, tmp_path, out, order, status):
    weights = stored(sample("int8-llama"))
    weights |= {name: order for name in weights if name.endswith("weight_format")}
    torch.save(weights, source := tmp_path / "pytorch_model.bin")
    said = cli("merge", source, out, "--dequantize", status=status).stderr
    if status:
        assert order in said
    else:
        assert_same(out, truth("int8-llama"))


def test_deepspeeds_masters_are_what_the_library_rounded(cli, tmp_path, out):
    options = "--to", "deepspeed", "--dequantize", "--dtype", "bf16"
    cli("convert", sample("int4-qwen3"), tmp_path / "zero", *options)
    cli("merge", tmp_path / "zero", out, "--dtype", "fp32")
    assert_same(out, {name: tensor.float() for name, tensor in truth("int4-qwen3").items()})


def test_each_byte_of_e4m3_has_torchs_value(tmp_path):
    codes = torch.arange(1 << 17).div(3).to(torch.int64).to(torch.uint8).view(torch.float8_e4m3fn)
    weights = {"a.weight": codes.view(256, -1), "a.weight_scale": torch.ones(1)}
    save_file(weights, tmp_path / "in.safetensors")
    plain = reshard.open(tmp_path / "in.safetensors", dequantize=True)["a.weight"][...]
    expected = weights["a.weight"].bfloat16()
    assert_same(*({"a": own.nan_to_num(999)} for own in (plain, expected)))


@pytest.mark.parametrize("case", ["fp4-llama", "int4-qwen3"])
def test_an_adapter_is_folded_into_the_plain_weights(cli, tmp_path, out, case):
    root, folder = "base_model.model.", tmp_path / "adapter"
    right, left = torch.randint(-4, 4, (2, 32)) / 8, torch.randint(-4, 4, (64, 2)) / 8
    adapter = {f"{root}{UP}lora_A.weight": right, f"{root}{UP}lora_B.weight": left}
    expected = truth(case)
    expected[UP + "weight"] = (expected[UP + "weight"] + left @ right).bfloat16()
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    save_file(adapter, folder / "adapter_model.safetensors")
    cli("merge", folder, out, "--base", sample(case))
    assert_same(out, expected)
    base = {root + n.replace(UP, UP + "base_layer."): t for n, t in stored(sample(case)).items()}
    whole = shutil.copytree(sample(case), tmp_path / "whole")
    shutil.copy(folder / "adapter_config.json", whole)
    save_file(base | adapter, whole / "model.safetensors")
    job = "merge", whole, tmp_path / "folded", "--lora", "fold"
    assert "--dequantize" in cli(*job, status=1).stderr
    cli(*job, "--dequantize")
    assert_same(tmp_path / "folded", expected)


def as_linear_layers(folder, spelling):
    """Store gpt-oss's experts as a quantizer does that knows only linear layers."""
    weights = truth("mxfp4-gpt-oss")
    for name in [own for own in weights if own.startswith(EXPERTS)]:
        part = name.removeprefix(EXPERTS).partition("_proj")[0]
        for at, own in enumerate(weights.pop(name)):
            parts = {part: own.t()}
            if part == "gate_up" and "projs" not in spelling:
                parts = {"gate": own.t()[::2], "up": own.t()[1::2]}
            for layer, tensor in parts.items():
                module = EXPERTS + spelling.format(part=layer, at=at)
                if name.endswith("bias"):
                    weights[f"{module}.bias"] = tensor
                    continue
                # FP8 has each value of MXFP4, with a scale for each block of 32.
                scales = tensor.float().unflatten(1, (-1, 32)).abs().amax(-1).log2().floor().exp2()
                codes = tensor / scales.repeat_interleave(32, 1)
                weights[f"{module}.weight"] = codes.to(torch.float8_e4m3fn)
                weights[f"{module}.weight_scale"] = scales
    if "projs" in spelling:
        weights = {n.replace("router.", "router.linear."): own for n, own in weights.items()}
    changed("mxfp4-gpt-oss", folder, quant_method="fp8", weight_block_size=[1, 32])
    weights = {name: own.contiguous().clone() for name, own in weights.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "spelling", ["{at}.{part}_proj", "experts.{at}.{part}_proj", "{part}_projs.{at}"]
)
def test_experts_that_became_linear_layers_are_stacked_again(cli, tmp_path, out, spelling):
    source = as_linear_layers(tmp_path / "in", spelling)
    assert not cli("merge", source, out, "--dequantize", "--verify").stderr
    assert_same(out, truth("mxfp4-gpt-oss"))
    cli("merge", source, tmp_path / "kept", "--dequantize", "--names", "keep")
    assert stored(tmp_path / "kept").keys() == {n for n in stored(source) if "_scale" not in n}
    cli("convert", source, tmp_path / "like", "--dequantize", "--like", tmp_path / "kept")
    assert_same(tmp_path / "like", tmp_path / "kept")


def test_experts_of_which_one_is_missing_are_not_stacked(cli, tmp_path, out):
    source = as_linear_layers(tmp_path / "in", "{at}.{part}_proj")
    for lost in ("*.experts.2.*", "*.experts.1.up_proj.*"):
        weights = stored(source)
        folder = shutil.copytree(source, tmp_path / "part", dirs_exist_ok=True)
        kept = {name: own for name, own in weights.items() if not fnmatch(name, lost)}
        save_file(kept, folder / "model.safetensors")
        assert ".experts." in cli("merge", folder, out, "--dequantize", status=1).stderr


def test_a_head_that_was_quantized_apart_from_its_embedding_is_untied(cli, tmp_path, out):
    codes, scales = torch.randint(-9, 9, (61, 32), dtype=torch.int8), torch.full((61,), 127.0)
    head = {"lm_head.weight": lambda _: codes, "lm_head.SCB": lambda _: scales}
    source = changed("int8-llama", tmp_path / "in", head)
    config = config_of(source) | {"tie_word_embeddings": True}
    (source / "config.json").write_text(json.dumps(config))
    assert "is false" in cli("merge", source, out, "--dequantize").stdout
    assert config_of(out)["tie_word_embeddings"] is False
    assert_same(out, truth("int8-llama") | {"lm_head.weight": codes.bfloat16()})


@pytest.mark.parametrize("model_type", ["jais", "qwen", "own"])
def test_a_conv1d_of_an_unknown_model_gets_a_warning(cli, tmp_path, out, model_type):
    source, expected = changed("nf4-gpt2", tmp_path / "in"), truth("nf4-gpt2")
    config = config_of(source) | {"model_type": model_type, "architectures": ["Own"]}
    (source / "config.json").write_text(json.dumps(config))
    said = cli("merge", source, out, "--dequantize").stderr
    assert ("Conv1D" in said) == (model_type == "own")
    turned = [name for name in expected if ".c_" in name and name.endswith("weight")]
    if model_type == "own":
        assert f"`{turned[0]}^T -> {turned[0]}`" in said
        (rules := tmp_path / "rules").write_text("".join(f"{n}^T -> {n}\n" for n in turned))
        job = "merge", source, out, "--dequantize", "--overwrite", "--rules", rules
        assert "Conv1D" not in cli(*job).stderr
    elif model_type == "qwen":
        expected |= {name: expected[name].T for name in turned}
    assert_same(out, expected)


@pytest.mark.parametrize(
    ("method", "settings", "file", "title"),
    [
        ("int8", {}, "hf_quant_config.json", "ModelOpt"),
        ("bitnet", {"quantization": {"mode": "mxfp4"}}, "README.md", "MLX"),
    ],
)
def test_a_quantizer_that_states_no_method_is_named_too(
    cli, tmp_path, out, method, settings, file, title
):
    quantized_model(source := tmp_path / "in", method, quantization_config=None, **settings)
    (source / file).write_text("{}")
    assert f"by {title}" in cli("merge", source, out, "--dequantize", status=1).stderr


def test_fp8_whose_inputs_are_scaled_first_is_refused(cli, tmp_path, out):
    weights = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}
    weights |= {"a.weight_scale": torch.ones(()), "a.pre_quant_scale": torch.rand(4)}
    save_file(weights, source := tmp_path / "in.safetensors")
    assert "by ModelOpt" in cli("merge", source, out, "--dequantize", status=1).stderr


def test_the_config_of_another_quantizer_is_named_as_the_cause(cli, tmp_path, out):
    source = changed("int4-qwen3", tmp_path / "in", quant_method="bitsandbytes")
    said = cli("merge", source, out, "--dequantize", status=1).stderr
    assert "quant_method is bitsandbytes. Pass the --config" in said
    cli("merge", source, out, "--dequantize", "--config", sample("int4-qwen3"))
    assert_same(out, truth("int4-qwen3"))


@pytest.mark.parametrize("spelled", [float, str])
def test_sizes_that_are_spelled_otherwise(tmp_path, out, spelled):
    groups = config_of(sample("int4-qwen3"))["quantization_config"]["config_groups"]
    weights = groups["group_0"]["weights"]
    weights |= {key: spelled(weights[key]) for key in ("num_bits", "group_size")}
    source = changed("int4-qwen3", tmp_path / "in", config_groups=groups)
    reshard.merge(source, out, dequantize=True)
    assert_same(out, truth("int4-qwen3"))
