"""Each framework's names and packing. The first spelling of a role is written; all are read."""

from collections.abc import Sequence
from typing import NamedTuple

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

LAYER = "model.layers.{layer}."


class Naming(NamedTuple):
    name: str
    framework: str
    """Namings of one framework read each other's spellings."""
    spellings: Sequence[NameRule]
    tied_names: tuple[str, ...] = ("embedding", "head")
    """Which of a tied weight's modules are stored. The first has the optimizer state."""
    vocab_multiple: int = 1
    pads_for_each_rank: bool = False
    rotates_neighbours: bool | None = None
    """Whether rotary pairs are neighbouring rows, not half a head apart. None: as the family."""
    takes_scales: bool = False
    """Whether the framework loads FP8 weights with scales beside them."""
    title: str = ""
    """The value of --names that gives it, if that is not its name."""
    in_memory: str | None = None
    """The naming that takes its place in a format that a trainer loads."""
    sign: str | None = None
    """A pattern for names that no other framework has, by which any model's naming is told."""
    rank_order_sign: str | None = None
    """A part of the names that it fuses rank by rank, if it fuses any so."""
    transposes: bool = False
    """Whether matrices are [in, out]."""
    keeps_root: bool = False
    """Whether each class of model has its own first word in the names, which a result keeps."""
    refuses_unknown: bool = False
    """Whether the framework fails on a tensor that its model does not have."""
    keeps_trained_rows: bool = False
    """Whether what its rows mean depends on the trainer's settings, as `ModelInfo` records."""

    def __str__(self) -> str:
        return self.title or self.name


MLPS = {"": "mlp.", "expert_": "mlp.experts.{expert}.", "shared_": "mlp.shared_experts."}
_EXTRA_HEADS = each(score="score.", value_head="value_head.", value_summary="v_head.summary.")
_ENDS = each(embedding="model.embed_tokens.", final_norm="model.norm.", head="lm_head.")
NORMS = [
    *each(attention_norm="input_layernorm.", mlp_norm="post_attention_layernorm."),
    *under("self_attn.", each(q_norm="q_norm.", k_norm="k_norm.")),
    *under("self_attn.", each(q_down_norm="q_a_layernorm.", kv_down_norm="kv_a_layernorm.")),
]
LINEARS = [
    *under("self_attn.", each(q="q_proj.", k="k_proj.", v="v_proj.", o="o_proj.")),
    *under("self_attn.", each(q_down="q_a_proj.", q_up="q_b_proj.")),
    *under("self_attn.", each(kv_down="kv_a_proj_with_mqa.", kv_up="kv_b_proj.")),
    *(spelling for role, prefix in MLPS.items() for spelling in mlp(prefix, role)),
]
_ROUTER = each(router="mlp.gate.", router_bias="mlp.gate.e_score_correction_bias")
_MTP = each(
    mtp_embedding_norm="enorm.",
    mtp_hidden_norm="hnorm.",
    mtp_norm="shared_head.norm.",
    mtp_embedding="embed_tokens.",
    mtp_head="shared_head.head.",
)
_MTP_PROJECTION = each(mtp_projection="eh_proj.")

_HF = [
    *_ENDS,
    *_EXTRA_HEADS,
    *under(LAYER, [*NORMS, *LINEARS, *_ROUTER, *_MTP, *_MTP_PROJECTION]),
]
_STACKED = fused_mlp(LAYER + "mlp.experts.", "expert_", "gate_up_proj", "down_proj", stacked=True)

_VLLM_LAYER = [
    spelled("self_attn.qkv_proj.", "q k v"),
    spelled("self_attn.fused_qkv_a_proj.", "q_down kv_down", beside="q_down"),
    spelled("self_attn.fused_qkv_a_proj_with_mqa.", "q_down kv_down", beside="q_down"),
    *fused_mlp("mlp.", "", "gate_up_proj."),
    *fused_mlp("mlp.shared_experts.", "shared_", "gate_up_proj."),
    *fused_mlp("mlp.experts.", "expert_", "w13_", "w2_", stacked=True),
    *NORMS,
    *under("self_attn.", each(o="o_proj.", q="q_proj.", q_up="q_b_proj.")),
    *under("self_attn.", each(kv_down="kv_a_proj_with_mqa.", kv_up="kv_b_proj.")),
    *_ROUTER,
    # Of names that share memory, vLLM saves the alphabetically first.
    *each(router_bias="mlp.experts.e_score_correction_bias"),
    *fused_mlp("mlp.experts._shared_experts.", "shared_", "gate_up_proj."),
]


def paddle_fused(fused: str = "up_gate_proj.") -> list[NameRule]:
    """Within a layer."""
    mlps = (fused_mlp(prefix, role, fused, order=Order.BY_RANK) for role, prefix in MLPS.items())
    qkv = spelled("self_attn.qkv_proj.", "q k v", Order.BY_KV_HEAD)
    return transposed([qkv, *(spelling for pair in mlps for spelling in pair)])


_PADDLE_LAYER = [
    *NORMS,
    *transposed([*LINEARS, *_MTP_PROJECTION]),
    spelled("mlp.gate.", "router", transposed=True, widened=True),
    *_ROUTER,
    *_MTP,
    *paddle_fused(),
    *paddle_fused("gate_up_fused_proj."),
    *under("self_attn.", each(q_norm="q_layernorm.", k_norm="k_layernorm.")),
]
_PADDLE = [
    *_ENDS,
    *transposed(_EXTRA_HEADS),
    *under(LAYER, _PADDLE_LAYER),
    *transposed(each(head="lm_head.")),  # PaddleNLP.
    *each(embedding="model.embedding.embed_tokens.", head="model.lm_head."),  # PaddleFleet.
]

_MEGATRON_LAYER = [
    spelled("self_attention.linear_qkv.", "q k v", Order.BY_KV_HEAD),
    *under(
        "self_attention.",
        each(
            o="linear_proj.",
            q="linear_q_proj.",
            q_down="linear_q_down_proj.",
            q_up="linear_q_up_proj.",
            kv_down="linear_kv_down_proj.",
            kv_up="linear_kv_up_proj.",
            q_norm="q_layernorm.",
            k_norm="k_layernorm.",
        ),
    ),
    *fused_mlp("mlp.", "", "linear_fc1.", "linear_fc2."),
    *fused_mlp("mlp.shared_experts.", "shared_", "linear_fc1.", "linear_fc2."),
    *fused_mlp("mlp.experts.local_experts.{expert}.", "expert_", "linear_fc1.", "linear_fc2."),
    *each(router="mlp.router.", router_bias="mlp.router.expert_bias"),
]
_ENGINE_NORMS = [
    spelled("input_layernorm.", "attention_norm", beside="kv_down"),
    spelled("pre_mlp_layernorm.", "mlp_norm", beside="router"),
    *each(
        attention_norm="self_attention.linear_qkv.layer_norm_",
        mlp_norm="mlp.linear_fc1.layer_norm_",
        q_down_norm="self_attention.linear_q_up_proj.layer_norm_",
        kv_down_norm="self_attention.linear_kv_up_proj.layer_norm_",
    ),
]
_LOCAL_NORMS = each(
    attention_norm="input_layernorm.",
    mlp_norm="pre_mlp_layernorm.",
    q_down_norm="self_attention.q_layernorm.",
    kv_down_norm="self_attention.kv_layernorm.",
)


def _megatron(name: str, norms: Sequence[NameRule]) -> Naming:
    layer = [*norms, *_MEGATRON_LAYER]
    multi_token = each(
        mtp_embedding_norm="enorm.",
        mtp_hidden_norm="hnorm.",
        mtp_projection="eh_proj.",
        mtp_norm="final_layernorm.",
    )
    spellings = [
        *each(embedding="embedding.word_embeddings.", final_norm="decoder.final_layernorm."),
        *each(head="output_layer."),
        *_EXTRA_HEADS,
        *each(score="output_layer."),  # A critic's.
        *under("mtp.layers.{mtp}.", [*multi_token, *under("transformer_layer.", layer)]),
        *under("mtp.layers.{mtp}.mtp_model_layer.", layer),
        *under("decoder.layers.{layer}.", layer),
    ]
    return Naming(
        name,
        "megatron",
        spellings,
        ("embedding",),
        128,
        True,
        False,
        keeps_trained_rows=True,
        sign=r"decoder\.layers\.\d+\.self_attention\.linear_",
    )


_META_LAYER = [
    *each(attention_norm="attention_norm.", mlp_norm="ffn_norm."),
    *under("attention.", each(q="wq.", k="wk.", v="wv.", o="wo.")),
    *mlp("feed_forward.", "", "w1.", "w3.", "w2."),
]
_META = [
    *each(embedding="tok_embeddings.", final_norm="norm.", head="output."),
    *under("layers.{layer}.", _META_LAYER),
]

USUAL_NAMING = "hf"
"""That of a merged model, and of a format that states no other."""
IN_MEMORY = "hf-in-memory"
"""What transformers 5 holds, and so what a trainer saves."""

NAMINGS = {
    naming.name: naming
    for naming in (
        Naming(
            "hf", "hf", _HF, ("embedding",), takes_scales=True, in_memory=IN_MEMORY, keeps_root=True
        ),
        Naming(IN_MEMORY, "hf", [*_STACKED, *_HF], takes_scales=True, title="hf", keeps_root=True),
        _megatron("megatron", _ENGINE_NORMS),
        _megatron("megatron-local", _LOCAL_NORMS),
        Naming(
            "paddle",
            "paddle",
            _PADDLE,
            sign=r"\.up_gate_proj\.",
            rank_order_sign="up_gate_proj",
            transposes=True,
        ),
        Naming(
            "meta", "meta", _META, rotates_neighbours=True, sign=r"^layers\.\d+\.attention\.wq\."
        ),
        Naming(
            "vllm",
            "vllm",
            [*_ENDS, *_EXTRA_HEADS, *under(LAYER, _VLLM_LAYER)],
            ("head",),
            vocab_multiple=64,
            sign=r"\.experts\.w13_weight",
            refuses_unknown=True,
            takes_scales=True,
        ),
    )
}

NAMING_CHOICES = ("auto", "keep", *(name for name, naming in NAMINGS.items() if not naming.title))
"""The values of --names."""
