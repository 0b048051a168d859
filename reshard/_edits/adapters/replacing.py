"""The whole weights that an adapter brings, in the place of those of a separate base."""

from collections import Counter
from collections.abc import Collection

from reshard._core import ops
from reshard._core.checkpoint import Entry
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import ConversionError, some_of
from reshard._edits.adapters.base_models import BaseModel
from reshard._edits.adapters.names import ROOT, PeftModel, modules_around, unwrapped
from reshard._edits.adapters.settings import Settings, ends_with_any, known
from reshard._edits.adapters.ties import Ties
from reshard._edits.adapters.tokens import differ_only_in
from reshard._edits.adapters.weights import Weights


def replace_weights(
    model: PeftModel, weights: Weights, base: BaseModel, ties: Ties
) -> dict[str, str]:
    """Put the adapter's weights in. Return the entries that have no use, with the reasons."""
    unused = {}
    for name, entry in (*model.own.items(), *model.copies.items()):
        weights.require_plain(name)
        if name in weights:
            _require_fit(name, entry, weights, base)
        elif name in model.copies:
            weights.stored[name] = _in_models_dtype(entry, weights)
        elif base.ignores(name):
            unused[entry.name] = "the model does not load it"
            continue
        else:
            raise ConversionError(weights.why_absent(name))
        weights.change(name, entry.tensor, [entry])
        if entry is model.own.get(name):  # peft loads it into the tensor that a tie shares.
            tied = (other for tie in ties if name in tie for other in tie)
            for other in (other for other in tied if other not in model.own):
                weights.share(other, name)
    return unused


def _in_models_dtype(entry: Entry, weights: Weights) -> Entry:
    """Give a new head the dtype of most weights, as transformers does when it makes one."""
    dtypes = Counter(own.tensor.dtype for own in weights.stored.values())
    usual = next((dtype for dtype, _ in dtypes.most_common() if dtype in CASTABLE), None)
    if usual is None or entry.tensor.dtype not in CASTABLE:
        return entry
    return entry._replace(content=ops.cast(entry.tensor, usual))


def _require_fit(name: str, entry: Entry, weights: Weights, base: BaseModel) -> None:
    """Only the number of tokens may differ, and the number of labels."""
    old, new = weights.stored[name].tensor.shape, entry.tensor.shape
    if old == new or differ_only_in(old, new, base.vocabulary_axes().get(name)):
        return
    heads = [head for listed in known("heads").values() for head in listed]
    if differ_only_in(old, new, 0) and any(ends_with_any(m, heads) for m in modules_around(name)):
        return
    raise ConversionError(
        f"The adapter's {name} is {list(new)}, but the base's is {list(old)}. Check that --base is "
        "the model that the adapter was trained on."
    )


def require_copies(weights: Weights, settings: Settings, left_out: Collection[str]) -> None:
    """Refuse an adapter that has nothing of a module that it trained whole, as peft does."""
    if not (keys := settings.names("modules_to_save")):
        return
    held = (*weights.changed, *map(unwrapped, left_out))
    seen = {module for name in held for module in modules_around(name)}
    seen |= {module.partition(ROOT)[2] for module in seen}
    for name in weights:
        for module in modules_around(name):
            if module not in seen and ends_with_any(module, keys):
                raise ConversionError(
                    f"{settings.path} has {module} among its modules_to_save, but the adapter "
                    "lacks those trained weights. Pass the checkpoint that the run itself saved, "
                    "or remove the module from that list to keep the base's."
                )


def lost_biases(model: PeftModel, weights: Weights, settings: Settings) -> list[str]:
    """Warn of trained biases that the adapter lacks. peft up to 0.20 saves none for `lora_only`."""
    if (trained := settings.values.get("bias")) not in ("all", "lora_only"):
        return []
    names = (f"{layer.module}.bias" for layer in model.layers.values())
    held = model.own.keys() | model.copies.keys()
    if not (lost := [name for name in names if name in weights and name not in held]):
        return []
    return [
        f"{settings.path} sets bias to {trained}, but the adapter lacks the trained "
        f"{some_of(lost)}. The result has the base's, as it would with peft. The run's own "
        "checkpoint has the trained ones."
    ]
