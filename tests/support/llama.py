"""Llama's forward pass, written out over the weights as Meta and as vLLM hold them."""

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from tests.support.models import TOKENS


def norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight


def attention(q, k, v, size, pairs_are_neighbours):
    q, k, v = (x.view(len(x), -1, size).transpose(0, 1) for x in (q, k, v))
    angles = torch.arange(q.shape[1])[:, None] / 10000 ** (torch.arange(0, size, 2) / size)

    def rotated(x):
        one, other = (x[..., ::2], x[..., 1::2]) if pairs_are_neighbours else x.chunk(2, -1)
        turned = torch.complex(one, other) * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2)

    mixed = scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def meta_logits(weights, layers, size):
    x = weights["tok_embeddings.weight"][TOKENS[0]]
    for layer in range(layers):
        own = {
            k.split(".", 2)[2][:-7]: w
            for k, w in weights.items()
            if k.startswith(f"layers.{layer}.")
        }
        h = norm(x, own["attention_norm"])
        q, k, v = (h @ own[f"attention.w{part}"].T for part in "qkv")
        x = x + attention(q, k, v, size, pairs_are_neighbours=True) @ own["attention.wo"].T
        h = norm(x, own["ffn_norm"])
        x = (
            x
            + (silu(h @ own["feed_forward.w1"].T) * (h @ own["feed_forward.w3"].T))
            @ own["feed_forward.w2"].T
        )
    return norm(x, weights["norm.weight"]) @ weights["output.weight"].T


def vllm_logits(ranks, config):
    """Each rank computes with its own file alone. Sums stand for the all-reduces."""
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    queries = config["num_attention_heads"] // len(ranks) * size
    keys = max(config["num_key_value_heads"] // len(ranks), 1) * size
    table = "lm_head.weight" if config["tie_word_embeddings"] else "model.embed_tokens.weight"
    x = torch.cat([rank[table] for rank in ranks])[TOKENS[0]]

    def attend(own):
        qkv = norm(x, own["input_layernorm.weight"]) @ own["self_attn.qkv_proj.weight"].T
        q, k, v = (qkv + own.get("self_attn.qkv_proj.bias", 0)).split([queries, keys, keys], -1)
        return (
            attention(q, k, v, size, pairs_are_neighbours=False) @ own["self_attn.o_proj.weight"].T
        )

    def mlp(h, fused, down):
        gate, up = (h @ fused.T).chunk(2, -1)
        return (silu(gate) * up) @ down.T

    def feed(own):
        h = norm(x, own["post_attention_layernorm.weight"])
        if "mlp.gate_up_proj.weight" in own:
            return mlp(h, own["mlp.gate_up_proj.weight"], own["mlp.down_proj.weight"])
        scores, chosen = (h @ own["block_sparse_moe.gate.weight"].T).topk(2)
        shares = torch.zeros(len(h), config["num_local_experts"]).scatter(
            1, chosen, scores.softmax(-1)
        )
        experts = zip(
            *(own[f"block_sparse_moe.experts.{w}_weight"] for w in ("w13", "w2")), strict=True
        )
        return sum(shares[:, [n]] * mlp(h, *pair) for n, pair in enumerate(experts))

    for layer in range(config["num_hidden_layers"]):
        start = f"model.layers.{layer}."
        local = [{k.removeprefix(start): w for k, w in rank.items()} for rank in ranks]
        x = x + sum(map(attend, local))
        x = x + sum(map(feed, local))
    logits = [norm(x, rank["model.norm.weight"]) @ rank["lm_head.weight"].T for rank in ranks]
    return torch.cat(logits, -1)[:, : config["vocab_size"]]
