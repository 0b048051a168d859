"""Tokens that an adapter adds or trains: a resized vocabulary, and `trainable_token_indices`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reshard._core import ops
from reshard._core.box import Shape, replaced
from reshard._core.checkpoint import Entry
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import ConversionError
from reshard._core.facts import ModelConfig
from reshard._core.graph import Node
from reshard._core.ties import HEAD
from reshard._edits.adapters.base_models import BaseModel
from reshard._edits.adapters.names import TOKENS
from reshard._edits.adapters.settings import Settings, ends_with_any, known
from reshard._edits.adapters.weights import Weights

_INDICES = "trainable_token_indices"


def own_indices(module: str, settings: Settings) -> object:
    """Give the tokens that the settings list for this very module, if they go by module."""
    listed = settings.values.get(_INDICES)
    keys = (key for key in listed if ends_with_any(module, [key])) if type(listed) is dict else ()
    return next((settings.values[_INDICES][key] for key in keys), None)


def set_trained_tokens(
    tokens: Mapping[str, Entry], weights: Weights, settings: Settings, ties: Sequence[Sequence[str]]
) -> None:
    """Put the trained rows in. The embedding's reach what is tied to it and has none of its own."""
    if settings.values.get(_INDICES) and not tokens:
        raise ConversionError(
            f"{settings.path} sets {_INDICES}, but the adapter has no {TOKENS}, which holds "
            "those tokens' trained rows. Pass the checkpoint that the run itself saved."
        )
    for module, rows in tokens.items():
        name = f"{module}.weight"
        tie = next((tie for tie in ties if name in tie), [name])
        indices = _indices(module, tie, settings)
        followers = [n for n in tie if n.removesuffix(".weight") not in tokens and n in weights]
        before = weights.to_fold(name)
        weights.change(name, _with_rows(name, before, rows.tensor, indices), [rows])
        for other in () if HEAD.search(name) else followers:
            if weights[other] is before:
                weights.share(other, name)
            else:
                weights.change(
                    other, _with_rows(other, weights[other], rows.tensor, indices), [rows]
                )


def _indices(module: str, tie: Sequence[str], settings: Settings) -> list[int]:
    modules = (module, *(name.removesuffix(".weight") for name in tie))
    listed = (own_indices(own, settings) for own in modules)
    indices = next(filter(None, listed), settings.values.get(_INDICES))
    if not isinstance(indices, list) or not all(type(at) is int and at >= 0 for at in indices):
        raise ConversionError(
            f"The adapter has trained rows of {module}, but the {_INDICES} of {settings.path} do "
            "not list their tokens. They are never guessed."
        )
    return indices


def _with_rows(name: str, weight: Node, rows: Node, indices: Sequence[int]) -> Node:
    if rows.shape != (len(indices), *weight.shape[1:]) or len(weight.shape) != 2 or not indices:
        raise ConversionError(
            f"{name} is {list(weight.shape)} and {_INDICES} lists {len(indices)} tokens, but the "
            f"adapter's trained rows are {list(rows.shape)}."
        )
    if weight.dtype != rows.dtype:
        weight, rows = ops.cast(weight, FLOAT32), ops.cast(rows, FLOAT32)
    parts, end = [], 0
    for token, row, count in _runs(indices):
        if token > max(end, weight.shape[0]):
            raise ConversionError(
                f"The adapter trains token {token}, but {name} has {weight.shape[0]} rows, and the "
                "adapter lacks the others that were added. Pass the resized model as --base."
            )
        parts += [ops.narrow(weight, 0, end, token - end)] if token > end else []
        parts.append(ops.narrow(rows, 0, row, count))
        end = token + count
    parts += [ops.narrow(weight, 0, end, weight.shape[0] - end)] if end < weight.shape[0] else []
    return ops.concat(parts, 0)


def _runs(indices: Sequence[int]) -> list[tuple[int, int, int]]:
    """List the first token, the first row and the length of each run of neighbours, by token."""
    runs: list[tuple[int, int, int]] = []
    for token, row in sorted({token: row for row, token in enumerate(indices)}.items()):
        if runs and (token, row) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1] = (*runs[-1][:2], runs[-1][2] + 1)
        else:
            runs.append((token, row, 1))
    return runs


def resize_vocabulary(weights: Weights, base: BaseModel) -> tuple[int, int] | None:
    """Give all weights the vocabulary that the adapter gave some. Return the old and new size."""
    if all(weights[name].shape == weights.stored[name].tensor.shape for name in weights.changed):
        return None
    axes = {name: axis for name, axis in base.vocabulary_axes().items() if name in weights}
    sizes = dict(_lengths(weights, axes))
    if (first := next((name for name, (old, new) in sizes.items() if old != new), None)) is None:
        return None
    growth = sizes[first][1] - sizes[first][0]
    for name, (old, new) in sizes.items():
        if new - old == growth:
            continue
        axis, weight = axes[name], weights[name]
        if new == old and growth < 0:  # As transformers' resize_token_embeddings does.
            weights.change(name, ops.narrow(weights.to_fold(name), axis, 0, old + growth), [])
        elif new == old and ends_with_any(name, known("modules")["zero_for_new_tokens"]):
            zeros = ops.zeros(weight.dtype, replaced(weight.shape, axis, growth))
            weights.change(name, ops.concat([weight, zeros], axis), [])
        else:
            raise ConversionError(
                f"The adapter gives {first} {sizes[first][1]} tokens, but {name} has {new}, and "
                "the adapter lacks the rest. Pass the resized model as --base, or have peft save "
                "the adapter with save_embedding_layers=True."
            )
    return sizes[first]


def _lengths(weights: Weights, axes: Mapping[str, int]) -> Iterator[tuple[str, tuple[int, int]]]:
    for name, axis in axes.items():
        old, new = weights.stored[name].tensor.shape, weights[name].shape
        if differ_only_in(old, new, axis):
            yield name, (old[axis], new[axis])


def differ_only_in(old: Shape, new: Shape, axis: int | None) -> bool:
    if axis is None or not axis < len(old) == len(new):
        return False
    return replaced(old, axis, 0) == replaced(new, axis, 0)


def with_vocabulary(config: ModelConfig, old: int, new: int) -> ModelConfig:
    """Set `vocab_size` where the config has it, or else where the text model would read it."""

    def resized(values: Mapping[str, Any]) -> dict[str, Any]:
        stated = values.get("vocab_size")
        return {**values, "vocab_size": stated + new - old if type(stated) is int else new}

    values, text = dict(config.values), config.values.get("text_config")
    if isinstance(text, dict):
        values["text_config"] = resized(text)
    if not isinstance(text, dict) or values.get("vocab_size") == text.get("vocab_size", old):
        values = resized(values)
    return config._replace(values=values, edited=True)
