"""A quantized weight and its companions stay as they are, and together, whatever the job."""

import json
import shlex

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import reshard
from tests.support.corpus import CORPUS, REPORTS, truth
from tests.support.quantized import METHODS, MOE, quantized_model
from tests.support.tensors import assert_same, stored

UP = "model.layers.0.mlp.up_proj."
OF_ONE_DTYPE = ("torchao", "quanto", "hqq", "nvfp4")


def sweep(methods):
    """Leave all but a few to `make test-long`."""
    usual = ("bitsandbytes-float32", "compressed-tensors", "unlisted", "vptq")
    return [pytest.param(own, marks=() if own in usual else pytest.mark.long) for own in methods]


def projections(weights):
    return {name: tensor for name, tensor in weights.items() if "_proj." in name}


def write(path, text):
    path.write_text(text)
    return path


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_what_bitsandbytes_wrote_merges_unchanged(cli, out):
    case = REPORTS / "quantized-qwen2-fp4"
    assert not cli("merge", case / "ckpt", out).stderr
    assert_same(out, case / "weights.safetensors")
    assert (out / "config.json").read_text() == (case / "ckpt/config.json").read_text()


@pytest.mark.parametrize("method", sweep(METHODS))
def test_each_method_passes_through_unchanged(cli, tmp_path, source, out, method):
    weights = quantized_model(source, method)
    assert not cli("merge", source, out).stderr
    assert_same(out, weights)
    assert "quantization_config" in json.loads((out / "config.json").read_text())
    cli("convert", source, tmp_path / "dcp", "--to", "dcp", "--fsdp", 2, "--pp", 2)
    assert not cli("merge", tmp_path / "dcp", tmp_path / "back", "--config", source).stderr
    assert_same(tmp_path / "back", weights)


@pytest.mark.parametrize("method", sweep(own for own in METHODS if own not in OF_ONE_DTYPE))
def test_no_cast_changes_a_part_even_without_a_config(source, out, method):
    weights = quantized_model(source, method)
    (source / "config.json").unlink()
    try:
        reshard.merge(source, out, dtype="fp64")
    except reshard.ConversionError as refusal:
        assert method.startswith(("bitsandbytes", "gptq"))
        keep = shlex.split(str(refusal).rstrip(".").partition(" with ")[2])[1::2]
        reshard.merge(source, out, dtype="fp64", keep_dtype=keep)
    else:
        assert_same(projections(dict(reshard.open(source).full("fp64"))), projections(weights))
    assert_same(projections(stored(out)), projections(weights))
    assert stored(out)["model.norm.weight"].dtype == torch.float64


def test_the_parts_of_a_packed_weight_share_a_file(cli, source, out):
    weights = quantized_model(source, "bitsandbytes")
    cli("merge", source, out, "--max-shard-size", 500)
    files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert all(files[name] == files[name.partition(".weight")[0] + ".weight"] for name in files)
    assert_same(out, weights)


def test_a_chosen_group_is_guarded_like_the_model(cli, tmp_path, source, out):
    weights = quantized_model(source, "bitsandbytes-int8")
    torch.save({"model": weights, "ema": weights}, file := tmp_path / "both.pt")
    cli("merge", file, out, "--include", "ema.*.weight", "--dtype", "fp16")
    assert_same(projections(stored(out)), projections(weights))


def test_a_quantizers_files_stay_only_while_they_are_true(cli, tmp_path, source, out):
    quantized_model(source, "fp8")
    own = [write(source / name, "{}").name for name in ("hf_quant_config.json", "quanto_qmap.json")]
    cli("convert", source, tmp_path / "dcp", "--to", "dcp")
    cli("merge", tmp_path / "dcp", out)
    assert all((out / name).exists() for name in own)
    dropped = cli("merge", source, tmp_path / "wide", "--dequantize", "--json").json["dropped"]
    assert all(name in dropped and not (tmp_path / "wide" / name).exists() for name in own)


def test_codes_that_are_stored_as_floats_may_look_like_nan(cli, source):
    weights = quantized_model(source, "bitsandbytes-float32")
    weights[UP + "weight"][0] = torch.nan
    save_file(weights, source / "model.safetensors")
    assert not cli("verify", source).stderr


@pytest.mark.parametrize("method", ["bitsandbytes", *OF_ONE_DTYPE[:-1]])
def test_only_a_cast_that_changes_something_is_refused(cli, source, out, method):
    weights = quantized_model(source, method)
    assert "Leave out --dtype" in cli("merge", source, out, "--dtype", "fp64", status=1).stderr
    cli("merge", source, out, "--dtype", weights["model.norm.weight"].dtype)
    assert_same(out, weights)


def test_nvfp4_is_cast_only_to_the_dtype_that_it_unpacks_to(cli, source, out):
    weights = quantized_model(source, "nvfp4")
    advice = cli("merge", source, out, "--dtype", "fp16", status=1).stderr.rstrip(".\n").split()
    cli("merge", source, out, *advice[-2:])
    assert_same(out, {n: t.bfloat16() for n, t in weights.items()} | projections(weights))


def test_a_cast_tells_a_norms_gain_from_a_scale(cli, tmp_path, out):
    kept = {"a.weight": torch.ones(4, 4, dtype=torch.int8), "a.SCB": torch.rand(4)}
    kept |= {"act.scales": torch.rand(4), "attn.k_scale": torch.rand(4, 1)}
    gains = {name: torch.rand(4) for name in ("norm.scale", "block.layer_scale", "a.bias")}
    save_file(kept | gains, tmp_path / "in.safetensors")
    cli("merge", tmp_path / "in.safetensors", out, "--dtype", "bf16")
    assert_same(out, kept | {name: tensor.bfloat16() for name, tensor in gains.items()})


def test_integer_buffers_do_not_make_a_module_quantized(cli, tmp_path, out):
    floats = ("attn.relative_position_bias_table", "attn.logit_scale", "h.masked_bias", "g.weight")
    weights = {
        name: torch.rand(4, 4)
        for name in (*floats, "a.W_q", "a.W_k", "c.weight_g", "c.weight_v", "m.token")
    }
    weights["attn.relative_position_index"] = torch.ones(4, 4, dtype=torch.int32)
    weights |= {name: torch.ones(4, 4, dtype=torch.uint8) for name in ("h.bias", "g.routes")}
    weights["m.table"] = torch.ones(4, 4, dtype=torch.int32)
    others = ("qk.q_scale", "qk.k_scale", "svd.B", "svd.s", "t.scale", "l.gamma", "p.logit_scale")
    weights |= {name: torch.rand(4) for name in others}
    weights |= {name: torch.ones(4, 4, dtype=torch.uint8) for name in ("t.tril", "l.palette")}
    weights["p.offsets"] = torch.ones(4, 4, dtype=torch.int32)
    save_file(weights, tmp_path / "in.safetensors")
    cli("merge", tmp_path / "in.safetensors", out, "--dtype", "bf16")
    assert_same(out, {n: t.bfloat16() if t.is_floating_point() else t for n, t in weights.items()})


@pytest.mark.parametrize("settings", [{"case": MOE}, {"model_type": "new", "architectures": []}])
def test_experts_and_unknown_models(cli, source, out, settings):
    weights = quantized_model(source, "hqq", **settings)
    cli("merge", source, out)
    assert_same(out, weights)


def test_stacked_experts_that_cannot_be_taken_apart_merge_as_they_are(cli, tmp_path, out):
    live = tmp_path / "live.pt"
    weights = {
        name: tensor for name, tensor in stored(truth(MOE)).items() if ".experts." not in name
    }
    for layer in {name.partition("mlp")[0] for name in weights if "mlp" in name}:
        for stack in (f"{layer}mlp.experts.gate_up_proj", f"{layer}mlp.experts.down_proj"):
            weights[f"{stack}_blocks"] = torch.ones(4, 8, 1, 16, dtype=torch.uint8)
            weights[f"{stack}_scales"] = torch.ones(4, 8, 1, dtype=torch.uint8)
    torch.save(weights, live)
    cli("convert", live, tmp_path / "dcp", "--to", "dcp")
    cli("merge", tmp_path / "dcp", out, "--config", CORPUS / MOE / "config.json")
    assert_same(out, weights)


def test_a_library_with_its_own_loader_keeps_its_own_names(cli, source, out):
    weights = quantized_model(source, "mlx", MOE)
    weights = {n.replace("experts.0", "switch_mlp"): t for n, t in weights.items()}
    save_file(weights, source / "model.safetensors", {"format": "mlx"})
    assert not cli("merge", source, out).stderr
    assert_same(out, weights)


@pytest.mark.parametrize("model_type", ["llama", "helium"])
def test_a_wrapper_comes_off_all_parts_and_the_caches_scales_stay(cli, tmp_path, model_type):
    source = tmp_path / "in"
    weights = quantized_model(
        source, "torchao", model_type=model_type, architectures=[], head_dim=6
    )
    weights["model.layers.0.self_attn.k_scale"] = torch.rand(1)
    torch.save({f"module.{name}": tensor for name, tensor in weights.items()}, tmp_path / "in.pt")
    options = "--config", source / "config.json", "--names", "hf"
    cli("convert", tmp_path / "in.pt", tmp_path / "dcp", "--to", "dcp", *options)
    cli("merge", tmp_path / "dcp", tmp_path / "out", *options)
    assert_same(tmp_path / "out", weights)


@pytest.mark.parametrize("method", sweep(["compressed-tensors", "bitsandbytes", "mlx", "int8"]))
@pytest.mark.parametrize("to", ["megatron", "paddle", "vllm", "deepspeed", "deepspeed-universal"])
def test_a_format_with_no_place_for_them_is_refused_by_name(cli, source, out, method, to):
    quantized_model(source, method)
    said = cli("convert", source, out, "--to", to, status=1).stderr
    is_known = method in ("compressed-tensors", "bitsandbytes")
    assert "_proj.weight" in said and ("--dequantize" in said) == is_known
    assert ("as it was before it was quantized" in said) != is_known


def test_fp8_with_scales_of_the_cache_is_dequantized_for_another_framework(cli, source, out):
    weights = quantized_model(source, "fp8")
    weights["model.layers.0.self_attn.k_scale"] = torch.rand(1)
    save_file(weights, source / "model.safetensors")
    assert "Pass --dequantize" in cli("convert", source, out, "--to", "vllm", status=1).stderr
    cli("convert", source, out, "--to", "vllm", "--dequantize")
    cli("verify", out, reshard.merge(source, out.parent / "wide", dequantize=True).destination)


def test_a_glob_takes_or_leaves_a_weight_with_all_its_parts(cli, tmp_path, source, out):
    weights = quantized_model(source, "bitsandbytes")
    up = {name: tensor for name, tensor in weights.items() if name.startswith(UP)}
    for option in ("--include", "--exclude"):
        said = cli("merge", source, out, option, UP + "weight.absmax", status=1).stderr
        assert f"A glob that matches {UP}weight takes or leaves all" in said
    cli("merge", source, out, "--include", UP + "weight")
    assert_same(out, up)
    cli("merge", source, tmp_path / "rest", "--exclude", UP + "weight")
    assert_same(tmp_path / "rest", {n: t for n, t in weights.items() if n not in up})


@pytest.mark.parametrize(
    ("method", "rules", "fault"),
    [
        ("fp8", "{0}weight -> x.weight", "move"),
        ("fp8", "{0}weight -> x.weight\n{0}weight_scale_inv -> y.weight_scale_inv", "apart"),
        ("fp8", "{0}weight_scale_inv -> x.weight_scale_inv", "move"),
        ("fp8", "{0}weight_scale_inv -> _", "remove"),
        ("fp8", "{0}weight^T -> {0}weight", "do not repack"),
        ("fp8", "{0}weight_scale_inv -> {0}weight_scale_inv, dtype='bfloat16'", "cannot be cast"),
        ("mlx", "{0}weight -> x.weight\n{0}scales -> x.scales", "move"),
        ("mlx", "{0}scales^T -> {0}scales", "Rules can rename it"),
        ("bitsandbytes-int8", "{0}SCB -> {0}SCB, dtype='float16'", "cannot be cast"),
    ],
)
def test_rules_move_all_parts_or_none(cli, tmp_path, source, out, method, rules, fault):
    weights = quantized_model(source, method)
    file = write(tmp_path / "rules", rules.format(UP))
    assert fault in cli("merge", source, out, "--rules", file, status=1).stderr
    names = {name: name.replace(UP, "x.") for name in weights}
    write(file, "\n".join(f"{old} -> {new}" for old, new in names.items() if old != new))
    cli("merge", source, out, "--rules", file)
    assert_same(out, {names[name]: tensor for name, tensor in weights.items()})


def test_rules_may_turn_fp8_with_its_scales(cli, tmp_path, source, out):
    weights = quantized_model(source, "fp8")
    turned = {name: weights[name].T for name in (UP + "weight", UP + "weight_scale_inv")}
    file = write(tmp_path / "rules", "\n".join(f"{name}^T -> {name}" for name in turned))
    cli("merge", source, out, "--rules", file)
    assert_same(out, weights | turned)


FUSE, SPLIT = "q.{0}, k.{0} -> a.{0}, axis=", "q.{0} -> a.{0}, b.{0}, axis="


@pytest.mark.parametrize(
    ("scales", "of_codes", "wrong", "right"),
    [
        ((2, 2), FUSE + "0", FUSE + "1", FUSE + "0"),
        ((2, 2), FUSE + "0", "k.{0}, q.{0} -> a.{0}, axis=0", FUSE + "0"),
        ((2, 2), SPLIT + "1", SPLIT + "0", SPLIT + "1"),
        ((2, 2), SPLIT + "0", "q.{0} -> b.{0}, a.{0}, axis=0", SPLIT + "0"),
        ((2, 2), "q.{0}^T -> a.{0}", "q.{0} -> a.{0}", "q.{0} -> a.{0}, permute='[1, 0]'"),
        ((8, 1), SPLIT + "1", "q.{0} -> a.{0}", "q.{0} -> a.{0}\nq.{0} -> b.{0}"),
        ((8,), SPLIT + "0", "q.{0} -> a.{0}\nq.{0} -> b.{0}", SPLIT + "0"),
        ((), SPLIT + "0", "q.{0} -> a.{0}", "q.{0} -> a.{0}\nq.{0} -> b.{0}"),
        ((8, 1), FUSE + "0", "q.{0} -> a.{0}\nk.{0} -> b.{0}", FUSE + "0"),
    ],
)
def test_rules_repack_scales_as_they_do_codes(cli, tmp_path, out, scales, of_codes, wrong, right):
    weights = {f"{own}.weight": torch.randn(8, 8).to(torch.float8_e4m3fn) for own in "qk"}
    weights |= {f"{own}.weight_scale": torch.rand(scales) for own in "qk"}
    save_file(weights, source := tmp_path / "in.safetensors")
    rules, file = of_codes.format("weight") + "\n", tmp_path / "rules"
    write(file, rules + wrong.format("weight_scale"))
    assert "the same rule" in cli("merge", source, out, "--rules", file, status=1).stderr
    cli("merge", source, out, "--rules", write(file, rules + right.format("weight_scale")))
    cli("merge", out, wide := tmp_path / "wide.safetensors", "--dequantize")
    cli("merge", source, out, "--dequantize", "--rules", write(file, rules), "--overwrite")
    assert_same(wide, out)


def test_rules_do_not_fuse_within_a_block(cli, tmp_path, out):
    weights = {f"{own}.weight": torch.randn(192, 2).to(torch.float8_e4m3fn) for own in "qk"}
    weights |= {f"{own}.weight_scale": torch.rand(2, 1) for own in "qk"}
    save_file(weights, source := tmp_path / "in.safetensors")
    rules = [FUSE.format(role) + "0" for role in ("weight", "weight_scale")]
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    job = "merge", source, out, "--config", write(tmp_path / "config.json", json.dumps(config))
    said = cli(*job, "--rules", write(tmp_path / "rules", "\n".join(rules)), status=1).stderr
    assert "between blocks" in said and "--dequantize" in said
    cli(*job, "--rules", write(tmp_path / "rules", rules[0]), "--dequantize")
    assert stored(out)["a.weight"].shape == (384, 2)


def test_a_scale_is_not_cast_under_the_name_that_rules_gave_it(cli, tmp_path, out):
    weights = {"q.weight": torch.ones(4, 4, dtype=torch.int8), "q.SCB": torch.rand(4)}
    save_file(weights, source := tmp_path / "in.safetensors")
    rules = write(tmp_path / "rules", "q.weight -> w\nq.SCB -> s")
    cli("merge", source, out, "--rules", rules, "--dtype", "bf16")
    assert_same(out, dict(zip("ws", weights.values(), strict=True)))


def test_a_weight_that_is_spared_from_dequantizing_keeps_its_scales(cli, source, out):
    weights = quantized_model(source, "fp8")
    spared = "--dequantize", "--keep-dtype", UP + "weight"
    cli("merge", source, out, *spared, "--include", UP + "weight")
    assert_same(out, {name: tensor for name, tensor in weights.items() if name.startswith(UP)})


def test_an_fp8_weight_with_no_scales_can_be_left_out_of_dequantizing(cli, source, out):
    weights = quantized_model(source, "fp8")
    cli("merge", source, wide := out.with_name("wide"), "--dequantize")
    save_file(
        weights | {"mtp.weight": weights[UP + "weight"].clone()}, source / "model.safetensors"
    )
    job = "merge", source, out, "--dequantize"
    assert "with --exclude" in cli(*job, status=1).stderr
    assert "`modules_to_not_convert`" in cli(*job, "--keep-dtype", "mtp.*", "--dry-run").stdout
    cli(*job, "--exclude", "mtp.*")
    assert_same(out, wide)
    assert "quantization_config" not in (out / "config.json").read_text()


@pytest.mark.parametrize("scale", ["scale_weight", "weight_scale"])
def test_dequantizing_leaves_no_scale_or_mark(cli, tmp_path, scale):
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    codes, factor = torch.randn(4, 4).to(torch.float8_e4m3fn), torch.rand(1)
    weights = {"a.weight": codes, f"a.{scale}": factor, "a.scale_input": torch.rand(1)}
    weights["a.output_scale"] = torch.rand(1)
    weights |= {"scaled_fp8": codes[0].clone(), "a.comfy_quant": torch.ones(9, dtype=torch.uint8)}
    save_file(weights, source, {"_quantization_metadata": '{"layers": {"a": {}}}'})
    cli("merge", source, out, "--dequantize")
    assert_same(out, {"a.weight": (codes.float() * factor).bfloat16()})
    with safe_open(out, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_int8_takes_a_servers_names_and_any_fp8_is_cut_for_dcp(cli, tmp_path, source, out):
    quantized_model(source, "int8")
    cli("merge", source, out, "--names", "vllm")
    cli("verify", source, out)
    quantized_model(fp8 := tmp_path / "fp8", "fbgemm")
    cli("convert", fp8, tmp_path / "dcp", "--to", "dcp", "--tp", 2)
    cli("verify", fp8, tmp_path / "dcp")


def test_like_neither_drops_nor_casts_a_companion(cli, tmp_path, source, out):
    weights, like = quantized_model(source, "bitsandbytes-int8"), tmp_path / "like.safetensors"
    lacking = {name: tensor for name, tensor in weights.items() if name != UP + "SCB"}
    for other in (lacking, lacking | {UP + "SCB": weights[UP + "SCB"].half()}):
        save_file(other, like)
        said = cli("convert", source, out, "--like", like, status=1).stderr
        assert UP + "SCB" in said and "quantized in the same way" in said
    save_file(weights, like)
    cli("convert", source, tmp_path / "out.safetensors", "--like", like)
    assert_same(tmp_path / "out.safetensors", weights)


def layout(path, **entries):
    tables = (f'[[tensors]]\nmatch = "{UP}{role}"\n{how}\n' for role, how in entries.items())
    return write(path, "[mesh]\ntp = 2\n" + "".join(tables))


ROWS, COLUMNS, FIRST = "split = { tp = 0 }", "split = { tp = 1 }", "at = { tp = 0 }"


@pytest.mark.parametrize(
    ("method", "wrong", "right"),
    [
        ("fp8", {"weight": ROWS}, {"weight*": ROWS}),
        ("fp8", {"weight": ROWS, "weight_scale_inv": COLUMNS}, {"weight*": COLUMNS}),
        ("int8", {"weight_scale": FIRST}, {"weight*": FIRST}),
        ("int8", {"weight*": COLUMNS}, {"weight": COLUMNS}),
        ("gptq", {"*": ROWS}, {"g_idx": "", "*": COLUMNS}),
        ("bitsandbytes", {"weight*": ROWS}, {"weight*": FIRST}),
    ],
)
def test_a_layout_gives_each_rank_its_own_scales(cli, tmp_path, source, out, method, wrong, right):
    weights, file = quantized_model(source, method), tmp_path / "layout.toml"
    job = "convert", source, out, "--to", "torch", "--layout", file
    layout(file, **wrong)
    assert UP in cli(*job, status=1).stderr
    layout(file, **right)
    cli(*job)
    cli("merge", out, tmp_path / "back", "--from-layout", file)
    assert_same(tmp_path / "back", weights)


@pytest.mark.parametrize("method", ["bitsandbytes", "fp8"])
def test_fsdp_cuts_through_blocks_only_where_the_loader_joins_them(cli, source, out, method):
    quantized_model(source, method)
    assert "--to dcp" in cli("convert", source, out, "--to", "torch", "--fsdp", 3, status=1).stderr
    cli("convert", source, out, "--to", "dcp", "--fsdp", 3)
    cli("verify", source, out)


def test_ranks_are_not_joined_without_their_scales(cli, tmp_path, source, out):
    source.mkdir()
    codes, scales = torch.arange(16).to(torch.int8).reshape(4, 4), torch.ones(4, 1)
    for rank in range(2):
        own = {UP + "weight": codes.chunk(2)[rank], UP + "weight_scale": scales.chunk(2)[rank]}
        save_file(own, source / f"rank{rank}.safetensors")
    file = layout(tmp_path / "layout.toml", weight=ROWS)
    assert "the same split" in cli("merge", source, out, "--from-layout", file, status=1).stderr
    layout(file, weight=ROWS, weight_scale=COLUMNS)
    assert "the same split" in cli("merge", source, out, "--from-layout", file, status=1).stderr
    cli("merge", source, out, "--from-layout", layout(file, **{"weight*": ROWS}))
    assert_same(out, {UP + "weight": codes, UP + "weight_scale": scales})


@pytest.mark.parametrize(
    ("companions", "split"),
    [
        ({"weight_scale": 1}, {"weight": ROWS}),
        ({"weight_scale": 1}, {"weight*": ROWS}),
        ({"weight.absmax": 2, "weight.quant_map": 16}, {"weight*": ROWS}),
    ],
)
def test_ranks_that_were_quantized_apart_are_not_joined(cli, source, out, companions, split):
    source.mkdir()
    for rank in range(2):
        own = {UP + role: torch.rand(length) for role, length in companions.items()}
        own[UP + "weight"] = torch.ones(4, 4, dtype=torch.int8)
        save_file(own, source / f"rank{rank}.safetensors")
    file = layout(out.with_name("layout.toml"), **split)
    assert "on each rank" in cli("merge", source, out, "--from-layout", file, status=1).stderr


def test_a_description_in_the_header_is_neither_lost_nor_made_false(cli, tmp_path, source, out):
    header = {"tensor_names": json.dumps([UP + "weight"]), UP + "weight": '{"_type": "Int8Tensor"}'}
    quantized_model(source, "torchao", header=header)
    assert "reshard merge" in cli("convert", source, out, "--to", "dcp", status=1).stderr
    rules = "\n".join(f"{UP}_weight_{role} -> x._weight_{role}" for role in ("qdata", "scale"))
    said = cli("merge", source, out, "--rules", write(tmp_path / "rules", rules), status=1).stderr
    assert "under its old name" in said
    cli("merge", source, out, "--names", "keep")
    with safe_open(out / "model.safetensors", "pt") as file:
        assert header.items() <= file.metadata().items()


@pytest.mark.parametrize("method", ["bitsandbytes-float32", "gptq", "fp8"])
def test_nothing_is_folded_into_codes(cli, source, out, method):
    weights = quantized_model(source, method)
    root = "base_model.model."
    adapter = {f"{root}{UP}lora_A.weight": torch.rand(2, 32)}
    adapter[f"{root}{UP}lora_B.weight"] = torch.rand(48, 2)
    base = {root + name.replace(UP, UP + "base_layer."): own for name, own in weights.items()}
    save_file(base | adapter, source / "model.safetensors")
    write(source / "adapter_config.json", '{"r": 2, "lora_alpha": 2}')
    for options in ([], ["--lora", "fold"]):
        said = cli("merge", source, out, *options, status=1).stderr
        assert "--lora adapter" in said and ("--dequantize" in said) == (method != "gptq")
        assert "--lora fold" not in said or method != "gptq"
    if method == "fp8":
        cli("merge", source, folded := out.with_name("folded"), "--lora", "fold", "--dequantize")
        scales = weights[UP + "weight_scale_inv"].repeat_interleave(4, 0).repeat_interleave(4, 1)
        right, left = adapter.values()
        expected = weights[UP + "weight"].float() * scales + left @ right
        assert torch.allclose(stored(folded)[UP + "weight"].float(), expected, rtol=0.02)
    cli("merge", source, out, "--lora", "adapter")
    assert_same(out / "adapter_model.safetensors", adapter)


def test_load_fills_all_parts_as_they_are_or_nothing(source):
    weights = quantized_model(source, "int8")
    scale = UP + "weight_scale"
    target = {name: torch.zeros_like(weights[name]) for name in (UP + "weight", scale)}
    for wrong in ({UP + "weight": target[UP + "weight"]}, target | {scale: target[scale].half()}):
        with pytest.raises(reshard.ConversionError, match=f"{scale}.*Nothing was loaded"):
            reshard.load(wrong, source)
    reshard.load(target, source)
    assert_same(target, {name: weights[name] for name in target})


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_quantized_tensors_are_not_called_damaged(cli, tmp_path, out):
    codes = torch.quantize_per_tensor(torch.rand(4, 4), 0.1, 0, torch.qint8)
    torch.save({"weight": codes}, tmp_path / "in.pt")
    said = cli("merge", tmp_path / "in.pt", out, status=1).stderr
    assert "torch.ao's quantized tensors" in said and "damaged" not in said
