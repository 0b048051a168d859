"""Layouts and namings that cannot work, quantized weights, and layout files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support import dcp
from tests.support.corpus import CORPUS, checkpoint, truth
from tests.support.tensors import assert_same, stored

LLAMA, TIED, MOE = (
    "megatron-dist-llama-tp2pp2",
    "megatron-legacy-qwen2-vpp-tied",
    "megatron-dist-qwen3moe-ep2",
)


def model(folder, case=LLAMA, weights=None, **settings):
    folder.mkdir()
    save_file(weights or stored(truth(case)), folder / "model.safetensors")
    config = json.loads((CORPUS / case / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.mark.parametrize("to", ["dcp", "paddle", "megatron", "megatron-legacy", "torch"])
@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (LLAMA, ("--tp", 3), "These sizes would work: 1, 2, 4, 8."),
        (LLAMA, ("--pp", 5), "from 1 to 4"),
        (LLAMA, ("--vpp", 2), "needs --pp 2"),
        (LLAMA, ("--ep", 2), "needs experts"),
        (MOE, ("--ep", 3), "These sizes would work: 1, 2, 4."),
    ],
)
def test_impossible_layouts(cli, tmp_path, to, case, options, message):
    source = model(tmp_path / "in", case)
    assert (
        message in cli("convert", source, tmp_path / "out", "--to", to, *options, status=1).stderr
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("to", "option"), [("hf", "--tp"), ("vllm", "--pp"), ("megatron", "--fsdp")]
)
def test_layouts_that_a_format_cannot_express(cli, tmp_path, to, option):
    result = cli(
        "convert", model(tmp_path / "in"), tmp_path / "out", "--to", to, option, 2, status=2
    )
    assert option in result.stderr


@pytest.mark.parametrize(
    ("pp", "vpp", "layers", "advice"),
    [
        (3, 1, [3, 3, 2], "--decoder-last-pipeline-num-layers 2"),
        (3, 2, [2, 1, 1, 1, 1, 2], "Et*2|t*1"),
    ],
)
def test_uneven_stages(cli, tmp_path, pp, vpp, layers, advice):
    source = model(tmp_path / "in", TIED)
    result = cli(
        "convert", source, tmp_path / "out", "--to", "megatron-legacy", "--pp", pp, "--vpp", vpp
    )
    assert advice in result.stdout
    files = [torch.load(file) for file in sorted((tmp_path / "out").glob("release/*/*.pt"))]
    chunks = [file[f"model{n}" if vpp > 1 else "model"] for n in range(vpp) for file in files]
    assert [sum("linear_proj" in name for name in chunk) for chunk in chunks] == layers
    assert torch.equal(
        chunks[0]["embedding.word_embeddings.weight"], chunks[-1]["output_layer.weight"]
    )
    cli("merge", tmp_path / "out", tmp_path / "back")
    assert_same(tmp_path / "back", source)


def test_tensor_and_data_parallel_chunks_are_those_of_torch(tmp_path):
    case = "dcp-fsdp2-tp2"
    reshard.convert(checkpoint(case), tmp_path, tp=2, fsdp=2)
    ours, theirs = dcp.chunks_of(tmp_path), dcp.chunks_of(checkpoint(case))
    linears = [key for key in theirs if "_proj" in key]
    assert len(linears) == 14
    assert {key: ours[key] for key in linears} == {key: theirs[key] for key in linears}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_key_value_heads": 2}, "k_proj.weight has the shape [16, 32], not [8, 32]"),
        ({"num_hidden_layers": 3}, "it has 3 layers"),
        ({"num_hidden_layers": 5}, "lacks model.layers.4.input_layernorm.weight"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from model.embed_tokens.weight"),
        ({"hidden_size": "32"}, "not a size"),
    ],
)
def test_a_config_that_does_not_fit(cli, tmp_path, settings, message):
    source = model(tmp_path / "in", **settings)
    assert message in cli("merge", source, tmp_path / "out", status=1).stderr
    cli("merge", source, tmp_path / "out", "--names", "keep")


def test_names_that_transformers_would_not_load(cli, tmp_path):
    weights = stored(truth(LLAMA))
    foreign = model(
        tmp_path / "foreign", weights={k.replace(".", "_"): v for k, v in weights.items()}
    )
    assert "--rules" in cli("merge", foreign, tmp_path / "out", status=1).stderr
    assert "--lora fold" in cli("merge", checkpoint("dcp-lora"), tmp_path / "out", status=1).stderr
    wrapped = model(tmp_path / "wrapped", weights={f"module.{k}": v for k, v in weights.items()})
    cli("merge", wrapped, tmp_path / "out")
    assert_same(tmp_path / "out", weights)


def test_with_no_config_auto_keeps_and_a_named_naming_fails(cli, tmp_path):
    source = shutil.copytree(checkpoint("paddle-tp2-bf16"), tmp_path / "run" / "in")
    assert "names stay as they are" in cli("merge", source, tmp_path / "out").stdout
    assert "--config" in cli("merge", source, tmp_path / "named", "--names", "hf", status=1).stderr


def test_paddles_older_prefix_and_its_optimizer_state(cli, tmp_path):
    case, sizes = "paddle-tp2-tied", {"num_hidden_layers": 2, "intermediate_size": 24}
    config = model(tmp_path / "config", TIED, **sizes)
    cli("merge", checkpoint(case), tmp_path / "out", "--config", config, "--state", "all")
    result, weights, state = (
        stored(tmp_path / "out"),
        stored(truth(case)),
        stored(truth(case, "optimizer")),
    )
    assert "lm_head.weight" not in result
    for name in ("self_attn.k_proj.weight", "self_attn.q_proj.weight"):
        assert torch.equal(result[f"model.layers.1.{name}"], weights[f"qwen2.layers.1.{name}"].T)
        assert torch.equal(
            result[f"model.layers.1.{name}.exp_avg"], state[f"qwen2.layers.1.{name}.moment1_0"].T
        )
    assert torch.equal(
        result["model.embed_tokens.weight.exp_avg_sq"], state["lm_head.weight.moment2_0"]
    )


def test_an_unknown_tensor_is_not_guessed_at(cli, tmp_path):
    extra = {"model.layers.0.mlp.adapter.weight": torch.ones(4, 32)}
    source = model(tmp_path / "in", weights=stored(truth(LLAMA)) | extra)
    for options in (("--to", "paddle"), ("--to", "megatron"), ("--to", "torch", "--tp", 2)):
        assert "mlp.adapter" in cli("convert", source, tmp_path / "out", *options, status=1).stderr
    cli("convert", source, tmp_path / "out", "--to", "dcp", "--tp", 2)
    assert_same(dict(reshard.open(tmp_path / "out").full()), source)


def in_fp8(folder, block):
    weights = stored(truth(LLAMA))
    for name in [name for name in weights if "_proj" in name]:
        weights[f"{name}_scale_inv"] = torch.rand(
            [-(-size // block) for size in weights[name].shape]
        )
        weights[name] = weights[name].to(torch.float8_e4m3fn)
    method = {"quant_method": "fp8", "weight_block_size": [block, block]}
    return model(folder, weights=weights, quantization_config=method)


@pytest.mark.parametrize("to", ["vllm", "dcp"])
def test_fp8_scales_are_cut_with_their_weights(cli, tmp_path, to):
    source = in_fp8(tmp_path / "in", 8)
    error = cli("convert", source, tmp_path / "out", "--to", to, "--tp", 4, status=1).stderr
    assert "FP8 scale block" in error and "would work: 1, 2." in error
    cli("convert", source, tmp_path / "out", "--to", to, "--tp", 2)
    cli("merge", tmp_path / "out", tmp_path / "back")
    assert_same(tmp_path / "back", source)
    if to == "vllm":
        name, whole = "model.layers.0.self_attn.{}_proj.weight_scale_inv", stored(source)
        expected = torch.cat([whole[name.format(part)].chunk(2)[1] for part in "qkv"])
        assert torch.equal(
            load_file(tmp_path / "out/model-rank-1-part-0.safetensors")[name.format("qkv")],
            expected,
        )
    assert (
        "--dequantize"
        in cli("convert", source, tmp_path / "m", "--to", "megatron", status=1).stderr
    )


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_packed_weights_merge_unchanged_and_no_more(cli, tmp_path, method):
    weights = stored(truth(LLAMA))
    for name in [name for name in weights if "_proj" in name]:
        rows, columns = weights.pop(name).shape
        weights[name.replace("weight", "qweight")] = torch.ones(
            columns // 8, rows, dtype=torch.int32
        )
        weights[name.replace("weight", "scales")] = torch.rand(1, rows).half()
    source = model(tmp_path / "in", weights=weights, quantization_config={"quant_method": method})
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", weights)
    for options in (
        ("--dtype", "fp32"),
        ("--to", "paddle"),
        ("--to", "vllm"),
        ("--to", "dcp", "--tp", 2),
    ):
        assert method.upper() in cli("convert", source, tmp_path / "no", *options, status=1).stderr


def test_mxfp4_merges_unchanged_and_no_more(cli, tmp_path):
    weights = {
        "experts.up_blocks": torch.randint(256, (2, 4, 3, 16), dtype=torch.uint8),
        "experts.up_scales": torch.randint(256, (2, 4, 3), dtype=torch.uint8),
    }
    save_file(weights, source := tmp_path / "in.safetensors")
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", weights)
    (tmp_path / "turn").write_text("experts.up_blocks^T -> x")
    (tmp_path / "fuse").write_text("experts.up_blocks, experts.up_blocks -> x, fused_ffn")
    for options in (
        ("--dtype", "fp32"),
        ("--rules", tmp_path / "turn"),
        ("--rules", tmp_path / "fuse"),
    ):
        assert "MXFP4" in cli("merge", source, tmp_path / "no", *options, status=1).stderr


LAYOUT = """
[mesh]
pp = 2
tp = 2

[[tensors]]
match = "blocks.0.in_proj.weight"
split = { tp = 0 }
parts = [8, 4, 2]
at = { pp = 0 }

[[tensors]]
match = "blocks.*.out.weight"  # Cut 3 + 2.
split = { tp = 1 }
at = { pp = 1 }
"""


@pytest.fixture
def custom(tmp_path):
    shapes = {"blocks.0.in_proj.weight": (14, 3), "blocks.1.out.weight": (2, 5), "norm": (3,)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    save_file(weights, tmp_path / "in.safetensors")
    (tmp_path / "layout.toml").write_bytes(b"\xef\xbb\xbf" + LAYOUT.replace("\n", "\r\n").encode())
    return weights


def test_a_layout_file_there_and_back(cli, tmp_path, custom):
    layout = tmp_path / "layout.toml"
    cli(
        "convert",
        tmp_path / "in.safetensors",
        tmp_path / "ranks",
        "--to",
        "torch",
        "--layout",
        layout,
    )
    fused, out, norm = custom.values()
    for rank, file in enumerate(sorted((tmp_path / "ranks").iterdir())):
        share = torch.cat([part.chunk(2)[rank % 2] for part in fused.split([8, 4, 2])])
        own = (
            {"blocks.1.out.weight": out.chunk(2, 1)[rank % 2]}
            if rank > 1
            else {"blocks.0.in_proj.weight": share}
        )
        assert_same(torch.load(file), {**own, "norm": norm})
    cli("merge", tmp_path / "ranks", tmp_path / "back", "--from-layout", layout)
    assert_same(tmp_path / "back", custom)
    cli("convert", tmp_path / "in.safetensors", tmp_path / "dcp", "--to", "dcp", "--layout", layout)
    assert len(dcp.chunks_of(tmp_path / "dcp")["model.blocks.0.in_proj.weight"]) == 6


def test_rank_files_count_as_numbers_and_a_forgotten_split_is_noticed(cli, tmp_path):
    whole = torch.randn(24, 2)
    (tmp_path / "in").mkdir()
    for rank, part in enumerate(whole.chunk(12)):
        save_file({"w": part.clone()}, tmp_path / "in" / f"part{rank}.safetensors")
    layout = tmp_path / "layout.toml"
    layout.write_text("[mesh]\ntp = 12\n")
    assert (
        "they differ"
        in cli("merge", tmp_path / "in", tmp_path / "out", "--from-layout", layout, status=1).stderr
    )
    layout.write_text('[mesh]\ntp = 12\n[[tensors]]\nmatch = "*"\nsplit = { tp = 0 }')
    cli("merge", tmp_path / "in", tmp_path / "out", "--from-layout", layout)
    assert_same(tmp_path / "out", {"w": whole})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[8, 4, 2]", "[8, 4]", "add up to 12"),
        ("{ tp = 1 }", "{ tp = 2 }", "splits axis 2"),
        ("{ tp = 1 }", "{ dp = 1 }", "not in [mesh]"),
        ("{ pp = 1 }", "{ pp = 2 }", "from 0 to 1"),
        ("parts", "part", "Did you mean parts?"),
        ("[mesh]", "version = 2\n[mesh]", "version is 2"),
        ("[mesh]", "[mesh", "not valid TOML"),
    ],
)
def test_mistakes_in_a_layout_file(cli, tmp_path, custom, old, new, message):
    (tmp_path / "layout.toml").write_text(LAYOUT.replace(old, new))
    options = "--to", "torch", "--layout", tmp_path / "layout.toml"
    assert (
        message
        in cli("convert", tmp_path / "in.safetensors", tmp_path / "out", *options, status=1).stderr
    )
