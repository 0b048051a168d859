"""Tied weights under an adapter. The result computes what the model with the adapter computed."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from reshard._core.checkpoint import Entry
from reshard._core.facts import ModelConfig
from reshard._core.graph import Node
from reshard._edits.adapters.names import PeftModel, module_of
from reshard._edits.adapters.settings import Settings, ends_with_any, known
from reshard._edits.adapters.weights import Weights

AreEqual = Callable[[Node, Node], bool]
Ties = Sequence[Sequence[str]]


def with_all_names(stored: Mapping[str, Entry], ties: Ties) -> dict[str, Entry]:
    """Add the names of a tied weight that was stored once."""
    result = dict(stored)
    for tie in ties:
        held = [stored[name] for name in tie if name in stored]
        result |= {name: held[0] for name in tie if held and name not in stored}
    return result


def shared_ties(
    ties: Ties, stored: Mapping[str, Entry], touched: set[str], are_equal: AreEqual
) -> Ties:
    """Narrow the ties that the adapter touches to the names that had one value in the base."""
    found = []
    for tie in ties:
        held = [name for name in tie if name in stored]
        while touched.intersection(held):
            first, *others = held
            same = [n for n in others if are_equal(stored[n].tensor, stored[first].tensor)]
            found += [[first, *same]] if same else []
            held = [name for name in others if name not in same]
    return found


def follow_embedding(model: PeftModel, weights: Weights, settings: Settings, ties: Ties) -> None:
    """Under `ensure_weight_tying`, give the embedding's value to names that have none of theirs."""
    if not settings.values.get("ensure_weight_tying"):
        return
    adapted = {f"{layer.module}.weight" for layer in model.layers.values()}
    for tie in ties:
        if not ends_with_any(module_of(tie[0]), known("modules")["vocabulary"]):
            continue
        if tie[0] in model.copies:
            followers = [n for n in tie if n not in model.copies and n not in model.own]
        else:
            followers = [n for n in tie if tie[0] in adapted and n not in model.copies]
        for name in followers:
            if name not in adapted:
                weights.share(name, tie[0])


def is_any_broken(ties: Ties, entries: Iterable[Entry], are_equal: AreEqual) -> bool:
    values = {entry.name: entry.tensor for entry in entries}
    return not all(are_equal(values[tie[0]], values[name]) for tie in ties for name in tie[1:])


def untied(config: ModelConfig) -> ModelConfig:
    values = {**config.values, "tie_word_embeddings": False}
    if isinstance(text := values.get("text_config"), dict):
        values["text_config"] = {**text, "tie_word_embeddings": False}
    return config._replace(values=values, edited=True)
