"""The order of transformers' `model.parameters()`, by which an optimizer numbers its state."""

from reshard._models.matching import MatchedWeights


def in_registered_order(weights: MatchedWeights) -> list[str]:
    """Sort the names of the weights. Those that the family does not have come last."""
    model = weights.name_map.model
    modules = model.family.registered

    def place(name: str) -> tuple[int, int, int, bool]:
        match = weights.matches.get(name)
        if match is None or match.module not in modules:
            return model.layers + 1, 0, 0, False
        outside = -1 if match.module == "embedding" else model.layers
        layer = outside if match.layer is None else match.layer
        return layer, modules.index(match.module), match.expert or 0, match.parameter != "weight"

    return sorted(weights.shapes, key=place)
