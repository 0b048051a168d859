"""The order of transformers' `model.parameters()`, by which an optimizer numbers its state."""

from reshard._models.matching import MatchedWeights

_USUAL = (
    *("embedding", "q", "q_down", "q_down_norm", "q_up", "k", "v", "kv_down", "kv_down_norm"),
    *("kv_up", "o", "q_norm", "k_norm", "gate", "up", "down", "expert_gate", "expert_up"),
    *("expert_down", "router", "router_bias", "shared_gate", "shared_up", "shared_down"),
    *("attention_norm", "mlp_norm", "final_norm", "head"),
)


def in_registered_order(reading: MatchedWeights) -> list[str]:
    """The names of the weights. Those that the family does not have come last."""
    model, modules = reading.name_map.model, list(_USUAL)
    for module, follower in model.family.registered_before.items():
        modules.remove(module)
        modules.insert(modules.index(follower), module)

    def place(name: str) -> tuple[int, int, int, bool]:
        match = reading.matches.get(name)
        if match is None or match.module not in modules:
            return model.layers + 1, 0, 0, False
        outside = -1 if match.module == "embedding" else model.layers
        layer = outside if match.layer is None else match.layer
        return layer, modules.index(match.module), match.expert or 0, match.parameter != "weight"

    return sorted(reading.shapes, key=place)
