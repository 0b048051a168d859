"""The order of `model.parameters()`, by which an optimizer numbers its state."""

from reshard._architectures.live_models import as_live_model, in_live_order
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._models.matching import in_registered_order, match_weights, model_for

_IN_PEFT = Regex(r"^base_model\.model\.|\.base_layer(?=\.)")
_MATRIX = Regex(r"\.lora_[AB]\.\w+\.weight$")
_PARAMETER = Regex(r"\.(weight|bias)$")


def parameter_order(checkpoint: Checkpoint) -> tuple[list[str], bool]:
    """List the weights in the likeliest order, and say whether that is certain."""
    weights = checkpoint.of_kind(Kind.WEIGHT)
    stored = [weight.name for weight in weights]
    is_sure = checkpoint.source.is_in_model_order
    if is_sure and not checkpoint.log.origins:
        return stored, True
    if any(map(_MATRIX.search, stored)):
        bare = (w._replace(name=_IN_PEFT.sub("", w.name)) for w in weights)
        base = checkpoint.with_entries(w for w in bare if not _MATRIX.search(w.name))
        if order := _registered(base, takes_unknown=False):
            return _with_adapters(stored, order), True
    elif order := _registered(checkpoint, takes_unknown=True):
        return order, True
    return stored, is_sure


def _registered(checkpoint: Checkpoint, takes_unknown: bool) -> list[str] | None:
    """Order the weights by their family, or else by transformers' table."""
    if model := model_for(checkpoint):
        matched = match_weights(checkpoint, model)
        is_sound = matched and (takes_unknown or not matched.unknown)
        return in_registered_order(matched) if matched and is_sound else None
    live = as_live_model(checkpoint)
    return in_live_order(live) if live and not live.foreign else None


def _with_adapters(names: list[str], base_order: list[str]) -> list[str]:
    """Put each adapter's two matrices after the base layer's parameters, as peft has them."""
    positions = {_PARAMETER.sub("", name): at for at, name in enumerate(base_order)}

    def place(name: str) -> tuple[int, str, bool]:
        bare = _IN_PEFT.sub("", name)
        matrix = _MATRIX.search(bare)
        module = (_MATRIX if matrix else _PARAMETER).sub("", bare)
        at = positions.get(module, len(base_order))
        return at, matrix[0] if matrix else "", bare.endswith(".bias")

    return sorted(names, key=place)
