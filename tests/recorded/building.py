"""Builds the models that `models` lists, with transformers and torch and without reshard."""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.recorded import models
from tests.support.models import build

_BLOCK = 8
_META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
_SLOTS = {
    "sgd": ("momentum_buffer",),
    "amsgrad": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    "rmsprop": ("square_avg",),
}


def random(*shape):
    return torch.randint(1, 1000, shape) / 1024


def tiny(name, **changes):
    family = name.split("-")[0]
    return build(family, **{**models.FAMILIES[family], **models.VARIANTS.get(name, {}), **changes})


def rewrite(folder, change, **settings):
    path, config = folder / "model.safetensors", folder / "config.json"
    save_file(change(load_file(path)), path, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | settings, indent=2))


def with_multi_token_layer(tensors):
    """transformers builds none, so the last layer becomes one, under the released models' names."""
    last = "model.layers.4."
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{last}{name}.weight"] = random(32)
    tensors[f"{last}eh_proj.weight"] = random(32, 64)
    tensors[f"{last}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{last}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    return tensors


def with_ernies_multi_token_layer(tensors):
    for name in [name for name in tensors if name.startswith("model.layers.0.")]:
        tensors[name.replace("layers.0", "mtp_block.0")] = random(*tensors[name].shape)
    tensors["model.mtp_emb_norm.0.weight"] = random(32)
    tensors["model.mtp_hidden_norm.0.weight"] = random(32)
    tensors["model.mtp_linear_proj.0.weight"] = random(32, 64)
    return tensors


def save_model(name, folder):
    if not name.endswith("-mtp"):
        tiny(name).save_pretrained(folder)
    elif name.startswith("ernie"):
        tiny(name).save_pretrained(folder)
        rewrite(folder, with_ernies_multi_token_layer, num_nextn_predict_layers=1)
    else:
        tiny(name, num_hidden_layers=5).save_pretrained(folder)
        rewrite(folder, with_multi_token_layer, num_hidden_layers=4, num_nextn_predict_layers=1)


def save_quantized(name, folder):
    by_rows = name.endswith("-rows")

    def quantize(tensors):
        for key in [key for key in tensors if "_proj" in key and key.endswith(".weight")]:
            rows, columns = tensors[key].shape
            tensors[key] = tensors[key].to(torch.float8_e4m3fn)
            if by_rows:
                tensors[f"{key}_scale"] = random(rows, 1)
                tensors[key.removesuffix("weight") + "input_scale"] = random(1)
            else:
                tensors[f"{key}_scale_inv"] = random(-(-rows // _BLOCK), -(-columns // _BLOCK))
        return tensors

    blocks = {} if by_rows else {"weight_block_size": [_BLOCK, _BLOCK]}
    tiny(name, num_hidden_layers=2).save_pretrained(folder)
    rewrite(folder, quantize, quantization_config={"quant_method": "fp8", **blocks})


def flatten_optimizer(state, groups):
    """Give it the keys of torch's `flatten_optimizer_state_dict`."""
    flat = {f"state.{name}.{slot}": state[name][slot] for name in state for slot in state[name]}
    for group in groups:
        for name in group["params"]:
            flat |= {f"param_groups.{name}.{k}": v for k, v in group.items() if k != "params"}
    return flat


def save_trained(family, kind, folder):
    model = tiny(family, num_hidden_layers=2)
    state = {}
    for number, (name, weight) in enumerate(model.named_parameters()):
        slots = {slot: random(*weight.shape) for slot in _SLOTS.get(kind, _SLOTS["amsgrad"][:2])}
        if kind == "adafactor":
            slots["exp_avg_sq"] = random(len(weight))
        if kind not in ("sgd", "stepless"):
            slots["step"] = torch.tensor(2.0 if kind == "lagging" and "mlp" in name else 3.0)
        if kind == "frozen" and "k_proj" in name:
            continue
        state[number if kind == "numbered" else name] = slots
    settings = {"momentum": 0.9} if kind == "sgd" else {"betas": (0.9, 0.95), "eps": 1e-8}
    if kind == "uncorrected":
        settings["bias_correction"] = False
    norms = [key for key in state if "norm" in str(key)]
    groups = [
        {"lr": 0.001, **settings, "weight_decay": decay, "params": keys}
        for decay, keys in ((0.1, [key for key in state if key not in norms]), (0.0, norms))
        if keys
    ]
    saved = {"model": model.state_dict(), "optimizer": {"state": state, "param_groups": groups}}
    if kind == "flattened":
        saved["optimizer"] = flatten_optimizer(state, groups)
    if kind == "ema":
        saved["ema"] = {name: random(*weight.shape) for name, weight in model.named_parameters()}
        saved["epoch"] = 7
    model.config.save_pretrained(folder)
    torch.save(saved, folder / "step.pt")


def save_meta(name, folder):
    ranks = [{} for _ in range(1 if name == "meta-one-rank" else 2)]
    for key, tensor in tiny("llama").state_dict().items():
        for old, new in _META_NAMES.items():
            key = key.replace(old, new)
        by_columns = ".wo." in key or ".w2." in key or ("tok_" in key and name == "meta-columns")
        if key.startswith(("tok_", "output")):
            tensor = tensor[:100]
        parts = tensor.chunk(len(ranks), int(by_columns))
        for number, rank in enumerate(ranks):
            rank[key] = (tensor if tensor.ndim == 1 else parts[number]).clone()
    folder.mkdir(parents=True)
    for number, rank in enumerate(ranks):
        torch.save(rank, folder / f"consolidated.{number:02d}.pth")
    params = {"dim": 32, "n_layers": 4, "n_heads": 8, "n_kv_heads": 2, "norm_eps": 1e-5}
    (folder / "params.json").write_text(json.dumps(params))


def build_all(root):
    def start(name):
        torch.manual_seed(0)  # So that a new model does not change those after it.
        return root / name / "ckpt"

    transformers.logging.disable_progress_bar()
    for name in (*models.FAMILIES, *models.VARIANTS):
        save_model(name, start(name))
    for name in models.QUANTIZED:
        save_quantized(name, start(name))
    for family in models.TRAINED:
        save_trained(family, "adam", start(f"{family}-trained"))
    for kind in models.OPTIMIZERS:
        save_trained("llama", kind, start(f"trained-{kind}"))
    for name in models.META:
        save_meta(name, start(name))
    tiny("llama", num_hidden_layers=2).save_pretrained(start("small"))
    build("olmo2", num_hidden_layers=2).save_pretrained(start("undescribed"))


if __name__ == "__main__":
    build_all(Path(sys.argv[1]))
