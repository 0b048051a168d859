"""What a `config.json` beside the adapter adds to the base's."""

from collections.abc import Mapping
from typing import Any

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import some_of
from reshard._core.facts import ModelConfig

_LABELS = ("id2label", "label2id", "num_labels", "problem_type")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_POSITIONS = ("max_position_embeddings", "sliding_window", "rope_theta")
_ROPE = ("rope_scaling", "rope_parameters")
_TEXT = "text_config"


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
    values |= _stated(own.values, (*_LABELS, *_TOKENS))
    if text := _of_text(values):
        values[_TEXT] = {**text, **_stated(_of_text(own.values), _TOKENS)}
    changed = [key for key in (*_LABELS, *_TOKENS) if values.get(key) != config.values.get(key)]
    changed += (f"{_TEXT}.{key}" for key in _TOKENS if _of_text(values).get(key) != text.get(key))
    if not changed:
        return result
    result = result.with_model(config=config._replace(values=values, edited=True))
    return result.note(f"Changed the config: {some_of(changed, 7)} as in {own.path}")


def _stated(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: values[key] for key in keys if values.get(key) is not None}


def _of_text(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return own if isinstance(own := values.get(_TEXT), dict) else {}


def _positions(config: ModelConfig) -> dict[str, Any]:
    """Give the settings that a run for longer contexts changes, in any release's spelling."""
    values = _of_text(config.values) or config.values
    rope = next((own for key in _ROPE if isinstance(own := values.get(key), dict)), {})
    return _stated({**values, **rope}, _POSITIONS) | {"rope_scaling": rope.get("factor")}
