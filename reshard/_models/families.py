"""The model families: which modules each has, and where a framework names them otherwise."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reshard._models import roles
from reshard._models.name_rules import (
    NameRule,
    Order,
    each,
    fused_mlp,
    mlp,
    spelled,
    transposed,
    under,
)
from reshard._models.namings import IN_MEMORY, LAYER, LINEARS, NORMS, paddle_fused


class Family(NamedTuple):
    title: str
    model_types: tuple[str, ...]
    """As in `config.json`."""
    modules: frozenset[str]
    spellings: Mapping[str, Sequence[NameRule]] = {}
    """By naming. They come before the naming's own."""
    defaults: Mapping[str, Any] = {}
    """What transformers takes for a setting that the config lacks, if that is unusual."""
    rotates_neighbours: bool = False
    """Whether transformers pairs neighbouring rows of a head, not rows half a head apart."""
    has_meta_naming: bool = False
    registered_before: Mapping[str, str] = {}
    """Modules that transformers creates before another, out of the order in `registration`."""


_DENSE = roles.DECODER | roles.ATTENTION
_PADDLE_FUSED = under(LAYER, paddle_fused())

_PHI3 = [spelled("self_attn.qkv_proj.", "q k v"), spelled("mlp.gate_up_proj.", "gate up")]
_PHI3_IN_PADDLE = transposed(spelling._replace(order=Order.BY_RANK) for spelling in _PHI3)

_SPARSE = LAYER + "block_sparse_moe."
_MIXTRAL_ROUTER = under(_SPARSE, each(router="gate."))
_MIXTRAL = [*_MIXTRAL_ROUTER, *mlp(_SPARSE + "experts.{expert}.", "expert_", "w1.", "w3.", "w2.")]
_MIXTRAL_IN_VLLM = fused_mlp(_SPARSE + "experts.", "expert_", "w13_", "w2_", stacked=True)

_GLM_ROUTER = [spelled("mlp.gate.", "router", widened=True)]
_GLM_MTP_IN_PADDLE = [
    *under("model.layers.{mtp_as_layer}.", each(mtp_norm="norm.")),
    *under(
        "model.layers.{mtp_as_layer}.transformer_layer.",
        [
            *NORMS,
            *_GLM_ROUTER,
            *each(router_bias="mlp.gate.e_score_correction_bias"),
            *paddle_fused(),
            *transposed(each(o="self_attn.o_proj.")),
        ],
    ),
]

_ERNIE = {"head_dim": 128, "num_key_value_heads": 2, "tie_word_embeddings": True}
_ERNIE_BIAS = spelled("mlp.moe_statics.e_score_correction_bias", "router_bias", as_row=True)
_ERNIE_BIAS_IN_MEMORY = _ERNIE_BIAS._replace(pattern="mlp.gate.moe_statics.e_score_correction_bias")
_ERNIE_MTP_NORMS = each(
    mtp_embedding_norm="model.mtp_emb_norm.{mtp}.", mtp_hidden_norm="model.mtp_hidden_norm.{mtp}."
)
_ERNIE_MTP_PROJECTION = each(mtp_projection="model.mtp_linear_proj.{mtp}.")
_ERNIE_BLOCK = "model.mtp_block.{mtp}."
_ERNIE_MOE = [
    *_ERNIE_MTP_NORMS,
    *_ERNIE_MTP_PROJECTION,
    *under(_ERNIE_BLOCK, [*NORMS, *LINEARS]),
]
_ERNIE_MOE_IN_PADDLE = [
    *_ERNIE_MTP_NORMS,
    *transposed(_ERNIE_MTP_PROJECTION),
    *under(_ERNIE_BLOCK, [*NORMS, *paddle_fused(), *transposed(LINEARS)]),
    *_PADDLE_FUSED,
    *under(LAYER, [_ERNIE_BIAS._replace(widened=True)]),
]

FAMILIES = (
    Family("Llama", ("llama",), _DENSE, has_meta_naming=True),
    Family(
        "Mistral", ("mistral",), _DENSE, defaults={"num_key_value_heads": 8}, has_meta_naming=True
    ),
    Family("Qwen2", ("qwen2",), _DENSE, {"paddle": _PADDLE_FUSED}, {"attention_bias": True}),
    Family(
        "Qwen3",
        ("qwen3",),
        _DENSE | roles.HEAD_NORMS,
        {"paddle": _PADDLE_FUSED},
        {"head_dim": 128, "use_qk_norm": True},
    ),
    Family(
        "Phi-3",
        ("phi3",),
        _DENSE,
        {
            **dict.fromkeys(("hf", IN_MEMORY), under(LAYER, _PHI3)),
            "paddle": under(LAYER, _PHI3_IN_PADDLE),
        },
        registered_before={"o": "q"},
    ),
    Family(
        "Mixtral",
        ("mixtral",),
        _DENSE | roles.EXPERTS,
        {
            "hf": _MIXTRAL,
            "paddle": transposed(_MIXTRAL),
            "vllm": [*_MIXTRAL_ROUTER, *_MIXTRAL_IN_VLLM],
        },
        {"num_key_value_heads": 8, "num_local_experts": 8},
        registered_before={"router": "expert_gate"},
    ),
    Family(
        "Qwen3-MoE",
        ("qwen3_moe",),
        _DENSE | roles.HEAD_NORMS | roles.EXPERTS,
        {"paddle": _PADDLE_FUSED},
        {"use_qk_norm": True},
    ),
    Family(
        "DeepSeek-V3",
        ("deepseek_v3", "kimi_k2"),
        roles.DECODER
        | roles.LATENT_ATTENTION
        | roles.EXPERTS
        | roles.SHARED_EXPERTS
        | roles.MULTI_TOKEN,
    ),
    Family(
        "GLM-4-MoE",
        ("glm4_moe",),
        _DENSE | roles.HEAD_NORMS | roles.EXPERTS | roles.SHARED_EXPERTS | roles.MULTI_TOKEN,
        {"paddle": [*_GLM_MTP_IN_PADDLE, *_PADDLE_FUSED, *under(LAYER, _GLM_ROUTER)]},
    ),
    Family(
        "ERNIE 4.5",
        ("ernie4_5",),
        _DENSE,
        {"paddle": _PADDLE_FUSED},
        _ERNIE,
        rotates_neighbours=True,
    ),
    Family(
        "ERNIE 4.5 MoE",
        ("ernie4_5_moe",),
        _DENSE
        | roles.EXPERTS
        | roles.SHARED_EXPERTS
        | roles.MULTI_TOKEN - {"mtp_embedding", "mtp_head"},
        {
            "hf": [*_ERNIE_MOE, *under(LAYER, [_ERNIE_BIAS])],
            IN_MEMORY: [*_ERNIE_MOE, *under(LAYER, [_ERNIE_BIAS_IN_MEMORY])],
            "paddle": _ERNIE_MOE_IN_PADDLE,
        },
        {"num_key_value_heads": 4, "tie_word_embeddings": True},
        rotates_neighbours=True,
        registered_before={"router": "expert_gate", "router_bias": "expert_gate"},
    ),
)
