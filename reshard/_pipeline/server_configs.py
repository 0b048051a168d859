"""Putting into a config what transformers takes for granted, and a server must be told."""

from typing import Any

from reshard._core.checkpoint import Checkpoint
from reshard._models.model import Model, model_of
from reshard._models.older_settings import older_settings
from reshard._models.server_classes import class_to_state

_TIE = "tie_word_embeddings"


def state_settings(checkpoint: Checkpoint) -> Checkpoint:
    if (model := model_of(checkpoint.config)) is None:
        return checkpoint
    config, inner_key = model.config, model.family.file.settings_in
    unsaid, older = _unsaid(model), older_settings(model)
    changes = unsaid | older
    if isinstance(inner := config.values.get(inner_key), dict):
        # With a tower, some of vLLM's models go by the inner tie and some by the outer.
        tie = {_TIE: model.flag(_TIE)}
        if not inner.get(_TIE) == config.values.get(_TIE) == tie[_TIE]:
            unsaid |= tie
        changes = {inner_key: inner | unsaid, **tie, **older} if unsaid else older
    if changes:
        checkpoint = checkpoint.note(
            f"Added {', '.join(unsaid | older)} to the config, since servers assume otherwise"
        )
    if own_class := class_to_state(checkpoint, model):
        changes["architectures"] = [own_class]
        checkpoint = checkpoint.note(f"Named {own_class} in the config, which servers go by")
    if not changes:
        return checkpoint
    return checkpoint.with_model(
        config=config._replace(values={**config.values, **changes}, edited=True)
    )


def _unsaid(model: Model) -> dict[str, Any]:
    file = model.family.file
    stated = {**file.stated, **{key: model.evaluate(own) for key, own in file.stated_sizes.items()}}
    return {key: own for key, own in stated.items() if key not in model.settings}
