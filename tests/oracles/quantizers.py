"""Real quantizers write tiny models, and judge what reshard makes of them.

python quantizers.py save OUT MODEL-METHOD ...   writes OUT/MODEL-METHOD, with an optional -DTYPE
python quantizers.py compare SOURCE RESULT ...   prints, for each result, "same" or what is wrong
python quantizers.py near SOURCE RESULT ...      does so for a result in another dtype
python quantizers.py plain SOURCE RESULT ...     does so for the library's own dequantized weights
"""

import importlib.machinery
import json
import sys
import tempfile
import traceback
import types
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
ONE_HEAD = {"num_key_value_heads": 1, "head_dim": 3}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MODELS = {
    "qwen2": lambda: hf.Qwen2Config(**SIZES),
    "tied": lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "phi3": lambda: hf.Phi3Config(**SIZES, **TOKENS),
    "moe": lambda: hf.Qwen3MoeConfig(**SIZES, **EXPERTS, num_experts=4),
    "gemma2": lambda: hf.Gemma2Config(**SIZES),
    "neox": lambda: hf.GPTNeoXConfig(**SIZES),
    "gpt2": lambda: hf.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=4, **TOKENS),
    "odd": lambda: hf.LlamaConfig(
        **SIZES | {"hidden_size": 37, "intermediate_size": 51, "num_attention_heads": 1} | ONE_HEAD
    ),
    "wide": lambda: hf.LlamaConfig(**SIZES | {"hidden_size": 384, "intermediate_size": 1536}),
    "oss": lambda: hf.GptOssConfig(
        **SIZES | {"intermediate_size": 64}, num_local_experts=3, num_experts_per_tok=2
    ),
    "llama4": lambda: hf.Llama4TextConfig(
        **SIZES | {"intermediate_size": 32}, intermediate_size_mlp=128, num_local_experts=3
    ),
    "qwen3vl": lambda: hf.Qwen3VLMoeConfig(
        text_config=SIZES | EXPERTS | {"num_experts": 3},
        vision_config={"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
        | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    ),
    "gemma4": lambda: hf.Gemma4TextConfig(
        **SIZES | {"moe_intermediate_size": 32, "vocab_size_per_layer_input": 64},
        enable_moe_block=True,
        num_experts=3,
        top_k_experts=2,
    ),
    "granite": lambda: hf.GraniteMoeConfig(**SIZES, num_local_experts=3),
    "llava": lambda: hf.LlavaConfig(
        text_config=hf.LlamaConfig(**SIZES),
        vision_config=hf.CLIPVisionConfig(**VISION, image_size=8, patch_size=4),
        image_token_index=63,
    ),
}


def model_class(config):
    is_vlm = hasattr(config, "vision_config")
    return hf.AutoModelForImageTextToText if is_vlm else hf.AutoModelForCausalLM


def on_loading(make_settings):
    def save(plain, folder):
        kind = model_class(hf.AutoConfig.from_pretrained(plain))
        model = kind.from_pretrained(plain, quantization_config=make_settings(), device_map="cpu")
        model.save_pretrained(folder)

    return save


def bitsandbytes(**settings):
    return on_loading(lambda: hf.BitsAndBytesConfig(**settings))


def torchao(name, **settings):
    from torchao import quantization

    return hf.TorchAoConfig(getattr(quantization, name)(**settings))


def compressed(weights, activations=None, more=(), stored_as=None, linear=False, **settings):
    """`more` has the targets and the weights of further groups. `linear` takes the experts too."""

    def save(plain, folder):
        from compressed_tensors import ModelCompressor, quantization

        model = load(plain)
        if linear:
            linearizing().linearize_moe(with_random_biases(model))
        groups = [{"targets": ["Linear"], "weights": weights, "input_activations": activations}]
        groups += [{"targets": [target], "weights": own} for target, own in dict(more).items()]
        config = quantization.QuantizationConfig(
            config_groups={
                f"group_{n}": own | {"format": stored_as} for n, own in enumerate(groups)
            },
            **{"ignore": ["lm_head"]} | settings,
        )
        quantization.apply_quantization_config(model, config)
        for module in model.modules():
            calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(model, quantization_format=stored_as)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        compressor.decompress_model(model)
        write_truth(restacked(model, plain) if linear else model.state_dict(), folder)

    return save


def linearizing():
    """Import this part of llm-compressor without the rest, which needs many more packages."""
    root = Path(importlib.machinery.PathFinder.find_spec("llmcompressor").origin).parent
    for name in ("llmcompressor", "llmcompressor.modeling", "llmcompressor.utils"):
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [
            str(root.parent.joinpath(*name.split(".")))
        ]
    datasets = sys.modules.setdefault("datasets", types.ModuleType("datasets"))
    datasets.__spec__ = importlib.machinery.ModuleSpec("datasets", None)
    datasets.Dataset = datasets.DatasetDict = datasets.IterableDataset = dict
    return importlib.import_module("llmcompressor.modeling.moe.linearize")


def with_random_biases(model):
    for name, value in model.named_parameters():
        if name.endswith("bias"):
            value.data.normal_(std=0.02)
    return model


@torch.no_grad()
def restacked(model, plain):
    """Have llm-compressor put its linear layers back into the stacks."""
    fused = load(plain)
    for name, experts in linearizing().get_non_linearized_moes(fused):
        layers = model.get_submodule(name)
        experts.is_transposed, experts.has_bias = layers.is_transposed, layers.has_bias
        for at in range(layers.num_experts):
            layers[at].copy_to_experts_module(experts, at)
    return fused.state_dict() | model.state_dict()


def unsloth(plain, folder):
    """unsloth's gpt-oss has a list of linear layers for each stack, and one in its router."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = with_random_biases(load(plain))
    undone, weights = model.state_dict(), {}
    for name, tensor in undone.items():
        stack = name.removesuffix("_bias")
        if ".experts." not in name:
            weights[name.replace(".router.", ".router.linear.")] = tensor
        for at, own in enumerate(tensor) if ".experts." in name else ():
            if stack != name:
                weights[f"{stack}s.{at}.bias"] = own.clone()
                continue
            codes, state = quantize_4bit(own.T.contiguous(), quant_type="nf4")
            parts = {f".{role}": part.clone() for role, part in state.as_dict(packed=True).items()}
            weights |= {f"{stack}s.{at}.weight{r}": t for r, t in (parts | {"": codes}).items()}
            own.copy_(dequantize_4bit(codes, state).T)
    model.config.quantization_config = hf.BitsAndBytesConfig(**FOUR_BITS)
    model.config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    write_truth(undone, folder)


def calibrate(module):
    """Choose scales under which the codes fill their range, and zero points that are not 0."""
    for name, value in module.named_parameters(recurse=False):
        if name.endswith("_scale"):
            value.data.copy_(torch.rand(value.shape) * 0.01 + 0.01)
        elif name.endswith("_zero_point"):
            value.data.zero_()
    if hasattr(module, "weight_scale"):
        weights = module.quantization_scheme.weights
        module.weight_scale.data *= 0.5 if weights.type == "float" else 8 / 2**weights.num_bits
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = torch.rand(1) * 9000 + 3000
            module.weight_scale.data *= module.weight_global_scale.item()
        if not weights.symmetric:
            most = 2 ** (weights.num_bits - 1)
            module.weight_zero_point.data.random_(-most, most)


def each_expert(plain, folder):
    """transformers stacks the experts, and llm-compressor quantizes each as a linear layer."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    METHODS["w4a16"](plain, folder)
    Path(f"{folder}.safetensors").unlink()
    weights, scheme = stored(folder), QuantizationScheme(targets=["Linear"], weights=IN_GROUPS)
    for name in [own for own in weights if ".experts." in own]:
        own = {"weight": weights.pop(name)}
        own["weight_scale"] = own["weight"].unflatten(1, (-1, 16)).abs().amax(-1) / 7
        parts = PackedQuantizationCompressor.compress(own, scheme)
        weights |= {name.removesuffix("weight") + role: part for role, part in parts.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def by_old_release(weights):
    """What only compressed-tensors 0.12 writes and reads."""

    def save(plain, folder):
        from compressed_tensors.compressors import PackedQuantizationCompressor
        from compressed_tensors.quantization import QuantizationConfig

        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        settings = QuantizationConfig(
            config_groups=groups, format="pack-quantized", ignore=["lm_head"]
        )
        arguments, packer = (
            settings.config_groups["group_0"].weights,
            PackedQuantizationCompressor(),
        )
        packed, undone = stored(plain), stored(plain)
        for name in [own for own in packed if own.endswith("_proj.weight")]:
            rows, columns = packed[name].shape
            scale = (torch.rand(rows, columns // 16) * 0.01 + 0.005).bfloat16()
            order = torch.randperm(columns, dtype=torch.int32) // 16 if arguments.actorder else None
            parts = packer.compress_weight(packed.pop(name), scale, arguments, g_idx=order)
            parts |= {"weight_scale": scale} | ({} if order is None else {"weight_g_idx": order})
            undone[name] = packer.decompress_weight(parts, arguments)
            packed |= {name.removesuffix("weight") + role: own for role, own in parts.items()}
        config = hf.AutoConfig.from_pretrained(plain)
        config.quantization_config = settings.model_dump(mode="json")
        config.save_pretrained(folder)
        save_file(packed, folder / "model.safetensors", {"format": "pt"})
        write_truth(undone, folder)

    return save


def in_blocks_of(size, nested_dtype=torch.float32):
    """transformers has no setting for either."""

    def save(plain, folder):
        from bitsandbytes.functional import quantize_4bit

        METHODS["nested"](plain, folder)
        weights, before = stored(folder), stored(plain)
        for name in [own.removesuffix(".absmax") for own in weights if own.endswith(".absmax")]:
            settings = {"blocksize": size, "compress_statistics": True, "quant_type": "nf4"}
            weights[name], state = quantize_4bit(before[name], **settings)
            state.state2.dtype = nested_dtype
            weights |= {f"{name}.{role}": own for role, own in state.as_dict(packed=True).items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return save


def mxfp4(plain, folder):
    """Write random codes in gpt-oss's layout, since transformers quantizes to it only on a GPU."""
    config, weights = hf.AutoConfig.from_pretrained(plain), stored(plain)
    for name in [own for own in weights if own.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = weights.pop(name).shape
        shape = experts, rows, columns // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(112, 123, shape, dtype=torch.uint8)
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def quanto(bits):
    def save(plain, folder):
        from optimum.quanto import QuantizedModelForCausalLM

        model = QuantizedModelForCausalLM.quantize(load(plain), weights=bits, exclude="lm_head")
        model.save_pretrained(folder)

    return save


def hqq(plain, folder):
    from hqq.core.quantize import BaseQuantizeConfig
    from hqq.models.hf.base import AutoHQQHFModel

    model, settings = load(plain), BaseQuantizeConfig(nbits=4, group_size=16)
    AutoHQQHFModel.quantize_model(model, settings, compute_dtype=torch.bfloat16, device="cpu")
    AutoHQQHFModel.save_to_safetensors(model, str(folder), verbose=False)


FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
IN_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
NVFP4 = IN_GROUPS | {"type": "float", "strategy": "tensor_group"}
NVFP4["scale_dtype"] = torch.float8_e4m3fn
IN_BLOCKS, ASYMMETRIC = {"strategy": "block", "block_structure": [8, 24]}, {"symmetric": False}
METHODS = {
    "nf4": bitsandbytes(**FOUR_BITS),
    "nested": bitsandbytes(**FOUR_BITS, bnb_4bit_use_double_quant=True),
    "stored_bf16": bitsandbytes(**FOUR_BITS, bnb_4bit_quant_storage=torch.bfloat16),
    "int8": bitsandbytes(load_in_8bit=True),
    "w4a16": compressed(IN_GROUPS),
    "asymmetric": compressed(IN_GROUPS | {"symmetric": False}),
    "w8a8": compressed(
        {"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "tensor"}
    ),
    "fp8": compressed(FP8, FP8, kv_cache_scheme=FP8),
    "nvfp4": compressed(NVFP4),
    "fp4": bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "nested_fp4": bitsandbytes(load_in_4bit=True, bnb_4bit_use_double_quant=True),
    "stored_fp32": bitsandbytes(**FOUR_BITS, bnb_4bit_quant_storage=torch.float32),
    "stored_int8": bitsandbytes(**FOUR_BITS, bnb_4bit_quant_storage=torch.int8),
    "blocks32": in_blocks_of(32),
    "nested_fp16": in_blocks_of(128, torch.float16),
    "blocks4096": in_blocks_of(4096),
    "mxfp4": mxfp4,
    "w8a16": compressed(IN_GROUPS | {"num_bits": 8} | ASYMMETRIC),
    "w3": compressed(IN_GROUPS | {"num_bits": 3} | ASYMMETRIC),
    "w2": compressed({"num_bits": 2, "strategy": "channel"}),
    "rows": compressed({"num_bits": 4, "strategy": "channel"} | ASYMMETRIC),
    "tensor": compressed({"num_bits": 4, "strategy": "tensor"} | ASYMMETRIC),
    "blocks": compressed(IN_BLOCKS | {"num_bits": 4}),
    "naive": compressed(IN_GROUPS | ASYMMETRIC, stored_as="naive-quantized"),
    "w8a8_blocks": compressed(IN_BLOCKS | ASYMMETRIC, ASYMMETRIC, kv_cache_scheme=FP8),
    "experts": each_expert,
    "linear": compressed(IN_GROUPS, linear=True, ignore=["lm_head", "re:.*(router|visual).*"]),
    "unsloth": unsloth,
    "head": compressed(IN_GROUPS, ignore=[]),
    "mixed": compressed(
        IN_GROUPS,
        more={
            "re:.*down_proj": IN_GROUPS | {"num_bits": 8, "group_size": 32} | ASYMMETRIC,
            "model.layers.0.self_attn.o_proj": NVFP4,
            "Embedding": {"num_bits": 8, "strategy": "channel"},
        },
    ),
    "nvfp4a4": compressed(NVFP4, NVFP4 | {"dynamic": "local"}),
    "ct_mxfp4": compressed(
        IN_GROUPS | {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}
    ),
    "actorder": by_old_release(IN_GROUPS | {"actorder": "group"}),
    "old_w3": by_old_release(IN_GROUPS | {"num_bits": 3}),
    "ao_int8": on_loading(lambda: torchao("Int8WeightOnlyConfig")),
    "ao_fp8": on_loading(lambda: torchao("Float8WeightOnlyConfig")),
    "quanto4": quanto("qint4"),
    "quanto8": quanto("qint8"),
    "hqq": hqq,
}


def write_truth(weights, folder):
    """Keep the library's own result beside the folder. transformers does not load all of them."""
    own = {name: tensor.clone().contiguous() for name, tensor in weights.items()}
    save_file(own, f"{folder}.safetensors")


def stored(folder):
    return load_file(Path(folder) / "model.safetensors")


def load(folder):
    if (Path(folder) / "quanto_qmap.json").exists():
        from optimum.quanto import QuantizedModelForCausalLM

        return QuantizedModelForCausalLM.from_pretrained(str(folder))._wrapped
    kind = model_class(hf.AutoConfig.from_pretrained(folder))
    model, info = kind.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not info["missing_keys"], info["missing_keys"]
    return model


def logits(folder):
    with torch.no_grad():
        return load(folder).eval()(torch.arange(3, 11)[None]).logits.float()


def save(folder):
    model, method, dtype, *_ = *folder.name.split("-"), "bfloat16"
    torch.manual_seed(0)
    config = MODELS[model]()
    with tempfile.TemporaryDirectory() as plain:
        model_class(config).from_config(config).to(getattr(torch, dtype)).save_pretrained(plain)
        METHODS[method](plain, folder)


def compare(source, result, tolerance):
    expected = logits(source)
    try:
        return "same" if (logits(result) - expected).abs().max() <= tolerance else "other logits"
    except Exception:
        return traceback.format_exc(-2)


def dequantized(folder):
    """The live weights, as the quantizing library makes them plain."""
    if (truth := Path(f"{folder}.safetensors")).exists():
        return load_file(truth)
    config = hf.AutoConfig.from_pretrained(folder)
    method, load_as = (
        config.quantization_config["quant_method"],
        model_class(config).from_pretrained,
    )
    if method == "mxfp4":
        return load_as(folder, quantization_config=hf.Mxfp4Config(dequantize=True)).state_dict()
    if method == "bitsandbytes":
        model = load(folder)
        # `dequantize` leaves a Conv1D as the linear layer that took its place.
        kinds = {n: getattr(own, "source_cls", None) for n, own in model.named_modules()}
        turned = [f"{name}.weight" for name, kind in kinds.items() if kind is hf.Conv1D]
        weights = model.dequantize(dtype=torch.float32).state_dict()
        return weights | {name: weights[name].T for name in turned}
    model = load(folder)  # This makes the experts plain.
    model.hf_quantizer.compressor.decompress_model(model)
    return model.state_dict()


def compare_plain(source, result):
    config = hf.AutoConfig.from_pretrained(result)
    model, info = model_class(config).from_pretrained(result, output_loading_info=True)
    if any(info.values()) or hasattr(config, "quantization_config"):
        return f"not plain: {info}"
    expected, actual = dequantized(source), model.state_dict()
    # The sign of FP4's second 0 depends on bitsandbytes' kernel. Adding +0 makes it +0.
    is_fp4 = Path(source).name.split("-")[1] in ("fp4", "nested_fp4")
    zero = 0.0 if is_fp4 and torch.backends.cpu.get_cpu_capability() != "AVX512" else -0.0
    wrong = [
        name
        for name, own in actual.items()
        if not torch.equal(
            *(
                (t.to(own.dtype) + zero).contiguous().view(torch.uint8)
                for t in (own, expected[name])
            )
        )
    ]
    return f"other values in {wrong}" if wrong else "same"


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    action, *arguments = sys.argv[1:]
    if action == "save":
        for name in arguments[1:]:
            save(Path(arguments[0]) / name)
    elif action == "plain":
        pairs = zip(arguments[::2], arguments[1::2], strict=True)
        print(json.dumps({result: compare_plain(source, result) for source, result in pairs}))
    else:
        tolerance = {"compare": 0, "near": 0.02}[action]
        pairs = zip(arguments[::2], arguments[1::2], strict=True)
        print(json.dumps({result: compare(source, result, tolerance) for source, result in pairs}))
