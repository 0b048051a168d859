"""The two models of docs/families.md, made without reshard, and the files that describe them."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

PAGE = Path(__file__).parents[2] / "docs/families.md"
HIDDEN, WIDTH, VOCAB, HEADS, KV_HEADS, HEAD, LAYERS = 32, 48, 101, 8, 2, 8, 2
QWEN3_CONFIG = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "vocab_size": VOCAB,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
ACME_CONFIG = QWEN3_CONFIG | {
    "model_type": "acme",
    "architectures": ["AcmeForCausalLM"],
    "auto_map": {"AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM"},
}
HYDRA_CONFIG = {
    "model_type": "hydra",
    "architectures": ["HydraForCausalLM"],
    "d_model": HIDDEN,
    "n_layer": 4,
    "n_head": HEADS,
    "d_ff": WIDTH,
    "conv_width": 3,
    "vocab_size": VOCAB,
    "block_types": ["conv", "attn", "conv", "attn"],
}


def page_file(name):
    return re.search(rf"```toml\n(# {name}\n.*?)```", PAGE.read_text(), re.S)[1]


def _random(shapes):
    random = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=random) / 4 + ("norm" in name)
        for name, shape in shapes.items()
    }


def qwen3_weights():
    layer = {
        "input_layernorm": [HIDDEN],
        "self_attn.q_proj": [HEADS * HEAD, HIDDEN],
        "self_attn.k_proj": [KV_HEADS * HEAD, HIDDEN],
        "self_attn.v_proj": [KV_HEADS * HEAD, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HEADS * HEAD],
        "self_attn.q_norm": [HEAD],
        "self_attn.k_norm": [HEAD],
        "post_attention_layernorm": [HIDDEN],
        "mlp.gate_proj": [WIDTH, HIDDEN],
        "mlp.up_proj": [WIDTH, HIDDEN],
        "mlp.down_proj": [HIDDEN, WIDTH],
    }
    shapes = {f"model.layers.{n}.{name}": own for n in range(LAYERS) for name, own in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCAB, HIDDEN))
    return _random({f"{n}.weight": own for n, own in (shapes | {"model.norm": [HIDDEN]}).items()})


def acme_weights():
    """The same function as the Qwen3, whose rotary pairs are half a head apart."""
    weights = qwen3_weights()

    def as_neighbours(name):
        tensor = weights.pop(name)
        return tensor.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2)

    for at in (f"model.layers.{n}.self_attn." for n in range(LAYERS)):
        q, k = (as_neighbours(f"{at}{part}_proj.weight") for part in "qk")
        weights[f"{at}W_pack.weight"] = torch.cat([q, k, weights.pop(f"{at}v_proj.weight")])
        weights[f"{at}query_norm.weight"] = as_neighbours(f"{at}q_norm.weight")
        weights[f"{at}key_norm.weight"] = as_neighbours(f"{at}k_norm.weight")
    return weights


def hydra_weights():
    square, three = [HIDDEN, HIDDEN], [3 * HIDDEN, HIDDEN]
    kinds = {
        "attn": {"attn.qkv.weight": three, "attn.out.weight": square},
        "conv": {
            "conv.in_proj.weight": three,
            "conv.filter": [HIDDEN, 1, 3],
            "conv.out_proj.weight": square,
        },
    }
    common = {"norm1.weight": [HIDDEN], "norm2.weight": [HIDDEN]}
    common |= {"ffn.0.weight": [2 * WIDTH, HIDDEN], "ffn.2.weight": [HIDDEN, WIDTH]}
    shapes = {"net.tokens.weight": [VOCAB, HIDDEN], "net.norm.weight": [HIDDEN]}
    for n, kind in enumerate(HYDRA_CONFIG["block_types"]):
        shapes |= {f"net.blocks.{n}.{name}": own for name, own in (kinds[kind] | common).items()}
    return _random(shapes)


def save(folder, weights, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def in_folder(folder):
    """Save both models, each beside its family's file."""
    save(folder / "acme", acme_weights(), ACME_CONFIG)
    save(folder / "hydra", hydra_weights(), HYDRA_CONFIG)
    for name in ("acme.toml", "hydra.toml"):
        (folder / name).write_text(page_file(name))
    return folder
