"""A tensor eight times --max-memory, through every writer and every edit."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support.processes import peak_mib
from tests.support.tensors import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("memory")]

CAP, VOCAB, HIDDEN = 16, 65536, 512
LARGE = "model.embed_tokens.weight"
SLACK = 14
"""MiB, for the plan, the threads and a computed tile of each."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    layer = {f"self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"}
    layer |= {
        "mlp.gate_proj": (8, HIDDEN),
        "mlp.up_proj": (8, HIDDEN),
        "mlp.down_proj": (HIDDEN, 8),
    }
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,))
    weights = {f"model.layers.0.{name}.weight": torch.rand(shape) for name, shape in layer.items()}
    weights |= {LARGE: torch.rand(VOCAB, HIDDEN), "model.norm.weight": torch.rand(HIDDEN)}
    assert weights[LARGE].nbytes == 8 * CAP << 20
    save_file(weights, folder / "model.safetensors")
    sizes = {
        "hidden_size": HIDDEN,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    config = {"model_type": "llama", "vocab_size": VOCAB, "tie_word_embeddings": True, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    yield folder, weights
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def within_cap(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idle")
    save_file({"w": torch.ones(1).double()}, folder / "in.safetensors")
    idle = peak_mib("merge", folder / "in.safetensors", folder / "out", "--dtype", "bf16")

    def run(*command, workers=2):
        peak = peak_mib(*command, "--max-memory", f"{CAP}MiB", "--workers", workers)
        assert peak < idle + CAP + SLACK

    return run


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        *("hf", "torch", "deepspeed-universal", "dcp --fsdp 3 --verify", "verl --fsdp 2"),
        *("paddle --tp 2", "megatron --tp 2", "megatron-legacy --tp 2", "vllm --tp 2"),
        *("deepspeed --fsdp 3 --zero 2", "deepspeed --fsdp 3 --zero 3"),
    ],
)
def test_writers(model, within_cap, out, options):
    within_cap("convert", model[0], out, "--to", *options.split())
    assert_same(dict(reshard.open(out, names="hf").full()), model[1])


def test_verify(model, within_cap):
    within_cap("verify", model[0], model[0])


def test_rules(model, within_cap, out):
    (out.parent / "rules").write_text(f"{LARGE}^T -> turned\nturned -> turned, dtype='bfloat16'")
    within_cap("merge", model[0], out, "--rules", out.parent / "rules")
    assert torch.equal(reshard.open(out)["turned"][...], model[1][LARGE].T.bfloat16())


def test_lora(model, within_cap, out):
    base, a, b = model[1][LARGE], torch.rand(4, HIDDEN), torch.rand(VOCAB, 4)
    parts = {"base_layer": base, "lora_A.default": a, "lora_B.default": b}
    save_file(
        {f"base_model.model.fc.{k}.weight": v for k, v in parts.items()},
        out.parent / "in.safetensors",
    )
    (out.parent / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    within_cap("merge", out.parent / "in.safetensors", out, "--lora", "fold")
    torch.testing.assert_close(reshard.open(out)["fc.weight"][...], base + b @ a * 2)


def test_dequantize(model, within_cap, out):
    weight, scale = model[1][LARGE].to(torch.float8_e4m3fn).repeat(1, 4), torch.rand(VOCAB, 1)
    save_file({"w.weight": weight, "w.weight_scale": scale}, out.parent / "in.safetensors")
    within_cap("merge", out.parent / "in.safetensors", out, "--dequantize")
    assert torch.equal(
        reshard.open(out)["w.weight"][:, -HIDDEN:], (weight[:, -HIDDEN:].float() * scale).bfloat16()
    )


def test_quantize_with_many_workers(model, within_cap, out):
    name = "layers.0.up_proj.weight"
    save_file({name: model[1][LARGE].reshape(-1, 16384)}, out.parent / "in.safetensors")
    within_cap("merge", out.parent / "in.safetensors", out, "--quantize", "fp8", workers=16)
    assert reshard.open(out)[f"{name}_scale_inv"].shape == (16, 128)


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_deltas(model, within_cap, out, encoding):
    new = {**model[1], LARGE: model[1][LARGE].clone()}
    new[LARGE][:, ::17] += 1
    save_file(new, out.parent / "new.safetensors")
    within_cap(
        "delta",
        "create",
        model[0],
        out.parent / "new.safetensors",
        out.parent / "stream",
        "--encoding",
        encoding,
    )
    within_cap("delta", "apply", model[0], out.parent / "stream", out)
    assert_same(out, new)


@pytest.mark.parametrize("count", [2, 24])
def test_an_average_of_any_number_of_sources(model, within_cap, out, count):
    few_rows = {"w": model[1][LARGE][: VOCAB // count].bfloat16()}
    sources = [out.parent / f"{n}.safetensors" for n in range(count)]
    for source in sources:
        save_file(few_rows, source)
    within_cap("average", *sources, out)
    assert_same(out, few_rows)
