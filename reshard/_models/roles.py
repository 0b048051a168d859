"""The parts that decoder models are made of, whatever a framework calls them.

A role's tensor is in one form: [out, in], unfused, unpadded, and one for each expert.
"""

from typing import NamedTuple


class Module(NamedTuple):
    """Sizes are the keys of `Model.sizes`. None stands for any size."""

    rows: str | None
    columns: str | None = None
    """None for a vector."""
    cut: int | None = None
    """The axis that tensor parallelism cuts."""


def _mlp(prefix: str, width: str) -> dict[str, Module]:
    return {
        f"{prefix}gate": Module(width, "hidden", 0),
        f"{prefix}up": Module(width, "hidden", 0),
        f"{prefix}down": Module("hidden", width, 1),
    }


MODULES = {
    **dict.fromkeys(
        ("embedding", "head", "mtp_embedding", "mtp_head"), Module("vocab", "hidden", 0)
    ),
    **dict.fromkeys(("score", "value_head", "value_summary"), Module(None, "hidden")),
    **dict.fromkeys(("final_norm", "attention_norm", "mlp_norm"), Module("hidden")),
    **dict.fromkeys(("mtp_embedding_norm", "mtp_hidden_norm", "mtp_norm"), Module("hidden")),
    "mtp_projection": Module("hidden", "two_hidden"),
    "q": Module("queries", "hidden", 0),
    "k": Module("keys", "hidden", 0),
    "v": Module("keys", "hidden", 0),
    "o": Module("hidden", "values", 1),
    "q_norm": Module("head"),
    "k_norm": Module("head"),
    "q_down": Module("q_latent", "hidden"),
    "q_down_norm": Module("q_latent"),
    "q_up": Module("queries", "q_latent", 0),
    "kv_down": Module("kv_latent_and_rotary", "hidden"),
    "kv_down_norm": Module("kv_latent"),
    "kv_up": Module("latent_keys_and_values", "kv_latent", 0),
    "router": Module("experts", "hidden"),
    "router_bias": Module("experts"),
    **_mlp("", "width"),
    **_mlp("expert_", "expert_width"),
    **_mlp("shared_", "shared_width"),
}

DECODER = frozenset(
    (
        *("embedding", "head", "score", "value_head", "value_summary", "final_norm"),
        *("attention_norm", "mlp_norm", "o", "gate", "up", "down"),
    )
)
ATTENTION = frozenset(("q", "k", "v"))
HEAD_NORMS = frozenset(("q_norm", "k_norm"))
LATENT_ATTENTION = frozenset(
    ("q", "q_down", "q_down_norm", "q_up", "kv_down", "kv_down_norm", "kv_up")
)
EXPERTS = frozenset(("router", "expert_gate", "expert_up", "expert_down"))
SHARED_EXPERTS = frozenset(("router_bias", "shared_gate", "shared_up", "shared_down"))
MULTI_TOKEN = frozenset(name for name in MODULES if name.startswith("mtp_"))

ROTATED = frozenset(("q", "k", "q_norm", "k_norm"))
"""The modules whose rows are in the order of the rotary embedding."""

SCALES = ("weight_scale_inv", "weight_scale", "input_scale")
PARAMETERS = ("weight", "bias", *SCALES, "qweight", "qzeros", "scales", "g_idx")


class Role(NamedTuple):
    module: str
    parameter: str = "weight"
    layer: int | None = None
    """Multi-token layers continue the numbers of the others."""
    expert: int | None = None
