"""The settings of a Megatron job that decide what its weights mean, and a family's say on them."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint
from reshard._models.data_files import read_shipped
from reshard._models.model import Model, model_of


class _Usual(NamedTuple):
    flags: Mapping[str, str]
    sizes: Mapping[str, str]
    choices: Mapping[str, tuple[Any, ...]]
    came_with: Mapping[str, str]
    older_names: Mapping[str, str]


USUAL: _Usual = read_shipped("megatron_settings.toml", _Usual)
ROTARY_ORDER = "rotary_interleaved"
FLAGS = (*USUAL.flags, *USUAL.older_names.values(), ROTARY_ORDER)
_DECISIVE = (
    *FLAGS,
    *USUAL.sizes,
    *USUAL.choices,
    *chain(*USUAL.came_with.items()),
    "rotary_percent",
)


def settings_to_write(model: Model | None) -> dict[str, Any]:
    """Return what the family's file states, under every release's names."""
    stated = {name: values[0] for name, values in _stated(model).items() if values != [""]}
    return stated | {old: stated[new] for new, old in USUAL.older_names.items() if new in stated}


def settings_to_record(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what a later job must know to judge the weights. For most, that is nothing."""
    fields = checkpoint.model.trained_with
    model = model_of(checkpoint.config) if fields else None
    # A family that turns a part of each head may be one whose jobs usually interleave.
    may_interleave = interleaves_rotary({}, model) if model else bool(_rotary_part(fields))
    is_unexpected = may_interleave and fields.get(ROTARY_ORDER) is False
    if not (is_unexpected or foreign_setting(fields, None) or foreign_setting(fields, model)):
        return {}
    return {n: fields[n] for n in _DECISIVE if type(fields.get(n)) in (bool, int, float, str)}


def foreign_setting(fields: Mapping[str, Any], model: Model | None) -> str | None:
    """Say why the weights are not this model's, or most models'. It follows `trained with`."""
    if fields.get(ROTARY_ORDER) is True and not _has_rotary_rows(fields, model):
        return f"{ROTARY_ORDER} on a part of each head"
    return older_order(fields) or next(_differences(fields, _stated(model)), None)


def older_order(fields: Mapping[str, Any]) -> str | None:
    for name, later in USUAL.came_with.items():
        if fields.get(name) and later not in fields:
            return f"{name} in a release that lacks {later} and orders those rows otherwise"
    return None


def interleaves_rotary(fields: Mapping[str, Any], model: Model | None) -> bool:
    """Whether rotary pairs are neighbouring rows, as recorded or else as the family's jobs do."""
    recorded = fields.get(ROTARY_ORDER)
    return (
        recorded if type(recorded) is bool else settings_to_write(model).get(ROTARY_ORDER)
    ) is True


def _rotary_part(fields: Mapping[str, Any]) -> float | None:
    part = fields.get("rotary_percent")
    return part if isinstance(part, float) and 0 < part < 1 else None


def _has_rotary_rows(fields: Mapping[str, Any], model: Model | None) -> bool:
    """Whether the model turns the part of each head that the job did, if that was only a part."""
    if (part := _rotary_part(fields)) is None:
        return True
    return model is not None and model.size("rotary_rows") == int(model.size("head") * part)


def naming_refusal(checkpoint: Checkpoint, model: Model) -> str | None:
    """Say why a checkpoint, taken for this model, cannot have another framework's names."""
    if setting := foreign_setting(checkpoint.model.trained_with, model):
        own = f" If it is, say so in the [megatron_settings] of {model.family.path}."
        return (
            f"{checkpoint.folder} was trained with {setting}, so other names would change the "
            f"meaning of its weights. Pass --names keep, or the right --config if it is no "
            f"{model.family.title}.{own if model.family.is_users else ''}"
        )
    return checkpoint.model.naming_refusal


def _stated(model: Model | None) -> dict[str, list[Any]]:
    own = model.family.file.megatron_settings if model else {}
    return {name: value if isinstance(value, list) else [value] for name, value in own.items()}


def _differences(fields: Mapping[str, Any], own: Mapping[str, list[Any]]) -> Iterator[str]:
    allowed = {**dict.fromkeys(USUAL.flags, (False,)), **USUAL.choices, **own}
    for name, values in allowed.items():
        spellings = (USUAL.older_names.get(name, name), name)
        found = {n: fields[n] for n in spellings if type(fields.get(n)) is type(values[0])}
        # Of two spellings of a flag, a job that knows both may have set only one.
        spelling = max(found, key=lambda n: found[n] is True, default=None)
        if spelling and found[spelling] not in values:
            yield _describe(spelling, found[spelling], USUAL.flags.get(name))
    for name, what in USUAL.sizes.items():
        if type(fields.get(name)) is int and fields[name] > 0 and name not in own:
            yield f"{name}, which {what}"


def _describe(name: str, value: Any, effect: str | None) -> str:
    if value is True:
        return f"{name}, which {effect}" if effect else name
    if value is not False:
        return f"{name} {value}"
    if name == "swiglu":
        return "an activation other than swiglu"
    return f"{name} off, where this model {effect or 'needs it'}"
