"""What a `config.json` beside the adapter adds to the base's."""

from dataclasses import replace
from typing import Any

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import some_of
from reshard._core.facts import ModelConfig

_LABELS = ("id2label", "label2id", "num_labels", "problem_type")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_POSITIONS = ("max_position_embeddings", "sliding_window", "rope_theta")
_ROPE = ("rope_scaling", "rope_parameters")


def with_runs_settings(result: Checkpoint, own: ModelConfig | None) -> Checkpoint:
    """Take the labels and the special tokens of the run. The rest describes its own way to load."""
    config = result.config
    if config is None or own is None or own.path == config.path:
        return result
    if own.values.get("model_type") != config.values.get("model_type"):
        return result
    result = _with_labels_and_tokens(result, config, own)
    ours, theirs = _positions(config), _positions(own)
    if other := [key for key in theirs if key in ours and ours[key] != theirs[key]]:
        return result.warn(
            f"{own.path} has another {some_of(other)} than the base, whose config the result has. "
            f"If the run trained with that, pass --config {own.path}."
        )
    return result


def _with_labels_and_tokens(
    result: Checkpoint, config: ModelConfig, own: ModelConfig
) -> Checkpoint:
    values = dict(config.values)
    if own.values.keys() & {"id2label", "num_labels"}:
        values = {key: value for key, value in values.items() if key not in _LABELS}
    stated = {key: own.values.get(key) for key in (*_LABELS, *_TOKENS)}
    values |= {key: value for key, value in stated.items() if value is not None}
    if not (changed := [key for key in stated if values.get(key) != config.values.get(key)]):
        return result
    result = result.with_model(config=replace(config, values=values, edited=True))
    return result.note(f"Changed the config: {some_of(changed, 7)} as in {own.path}")


def _positions(config: ModelConfig) -> dict[str, Any]:
    """Give the settings that a run for longer contexts changes, in any release's spelling."""
    rope = next((own for key in _ROPE if isinstance(own := config.values.get(key), dict)), {})
    found = {key: {**config.values, **rope}.get(key) for key in _POSITIONS}
    stated = {key: value for key, value in found.items() if value is not None}
    return stated | {"rope_scaling": rope.get("factor")}
