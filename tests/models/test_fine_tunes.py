"""--lora, judged by peft, and --dequantize."""

import json

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import dcp
from tests.support.corpus import checkpoint, copy_of
from tests.support.models import build, loaded, logits_of
from tests.support.tensors import assert_same, stored

ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "down_proj"]},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "rank_pattern": {"layers.1.self_attn.q_proj": 2, "up_proj": 7},
        "alpha_pattern": {r"layers\.[02]\.self_attn\.v_proj": 40},
        "use_rslora": True,
    },
    "ends": {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head", "norm"]},
    "biases": {"target_modules": ["k_proj", "q_proj"], "lora_bias": True, "bias": "all"},
}


def judged(test):
    return pytest.mark.framework(pytest.mark.xdist_group("transformers")(test))


def fine_tuned(folder, base, settings):
    import peft

    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, **settings))
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(torch.randn_like(parameter) / 20)
    dcp.save({"model": model.state_dict()}, folder)
    base.config.save_pretrained(folder)
    model.peft_config["default"].save_pretrained(folder)
    return model.eval()


@judged
@pytest.mark.parametrize("kind", ADAPTERS)
def test_folding_and_adapters(tmp_path, kind):
    import peft

    def base():
        return build("llama", attention_bias=True, architectures=["LlamaForCausalLM"])

    model = fine_tuned(tmp_path / "in", base(), ADAPTERS[kind])
    logits = logits_of(model)
    reshard.merge(tmp_path / "in", tmp_path / "adapter", lora="adapter")
    model.save_pretrained(tmp_path / "pefts")
    assert_same(*(tmp_path / side / "adapter_model.safetensors" for side in ("adapter", "pefts")))
    assert torch.equal(
        logits_of(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")), logits
    )
    reshard.merge(tmp_path / "in", tmp_path / "folded", lora="fold", max_memory="4KiB")
    expected = dict(model.merge_and_unload().state_dict())
    torch.testing.assert_close(stored(tmp_path / "folded"), expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(logits_of(loaded(tmp_path / "folded")), logits, atol=1e-4, rtol=0)


@judged
def test_an_adapter_on_a_tied_weight_unties_it(tmp_path):
    model = fine_tuned(tmp_path / "in", build("qwen2"), {"target_modules": ["embed_tokens"]})
    reshard.merge(tmp_path / "in", tmp_path / "out", lora="fold")
    torch.testing.assert_close(
        logits_of(loaded(tmp_path / "out")), logits_of(model), atol=1e-4, rtol=0
    )


@judged
def test_layers_that_store_their_weights_transposed(tmp_path):
    import transformers

    base = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50)
    )
    model = fine_tuned(
        tmp_path / "in", base, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
    )
    reshard.merge(tmp_path / "in", tmp_path / "out", lora="fold")
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    ours, theirs = stored(tmp_path / "out"), stored(tmp_path / "theirs")
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_folding_rounds_once(tmp_path, dtype):
    source = dict(reshard.open(checkpoint("dcp-lora")).full())
    reshard.merge(checkpoint("dcp-lora"), tmp_path, lora="fold", dtype=dtype)
    name = "model.layers.1.self_attn.v_proj"
    base, a, b = (
        source[f"base_model.model.{name}.{part}.weight"]
        for part in ("base_layer", "lora_A.default", "lora_B.default")
    )
    expected = (base.float() + b @ a * 4).to(dtype)
    torch.testing.assert_close(stored(tmp_path)[f"{name}.weight"], expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 8}, "another adapter"),
        ({"lora_alpha": None}, "never guessed"),
        (None, "needs peft's adapter_config.json"),
    ],
)
def test_what_cannot_be_folded(cli, tmp_path, settings, message):
    source = copy_of("dcp-lora", tmp_path)
    path = source.parent / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (settings or {})))
    if settings is None:
        path.unlink()
    assert message in cli("merge", source, tmp_path / "out", "--lora", "fold", status=1).stderr


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("shape", "scales", "block"),
    [
        ((300, 200), (), (300, 200)),
        ((300, 200), (1,), (300, 200)),
        ((300, 200), (300,), (1, 200)),
        ((300, 200), (300, 1), (1, 200)),
        ((1700, 200), (14, 2), (128, 128)),
        ((3, 20000), (1, 157), (128, 128)),
        ((4, 130, 260), (4, 2, 3), (128, 128)),
    ],
)
def test_dequantizing(tmp_path, fp8, shape, scales, block):
    weight, scale = torch.randn(shape).to(fp8), torch.rand(scales) + 0.5
    files = {
        "a.safetensors": {"w.weight": weight, "norm": torch.ones(3)},
        "b.safetensors": {"w.weight_scale_inv": scale, "w.input_scale": torch.ones(())},
    }
    for name, tensors in files.items():
        save_file(tensors, tmp_path / name)
    weight_map = {key: name for name, tensors in files.items() for key in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "quantization_config": {"weight_block_size": [128, 128]}})
    )
    report = reshard.merge(tmp_path, tmp_path / "out", dequantize=True, max_memory="64KiB")
    grid = scale if scale.dim() > 1 else scale.view(-1, 1)
    spread = grid.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    expected = (weight.float() * spread[..., : shape[-2], : shape[-1]]).bfloat16()
    assert_same(tmp_path / "out", {"w.weight": expected, "norm": torch.ones(3)})
    assert sorted(report.dropped) == ["w.input_scale", "w.weight_scale_inv"]
    assert json.loads((tmp_path / "out/config.json").read_text()) == {
        "model_type": "own",
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
    }


@pytest.mark.parametrize(
    ("scales", "message"), [(None, "exactly one of"), ((2, 2), "weight_block_size")]
)
def test_scales_are_never_guessed(cli, tmp_path, scales, message):
    tensors = {"w.weight": torch.ones(48, 48).to(torch.float8_e4m3fn)}
    save_file(
        tensors | ({"w.weight_scale": torch.ones(scales)} if scales else {}),
        tmp_path / "in.safetensors",
    )
    assert (
        message
        in cli(
            "merge", tmp_path / "in.safetensors", tmp_path / "out", "--dequantize", status=1
        ).stderr
    )
