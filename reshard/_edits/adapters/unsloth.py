"""The order of B's columns in the fused experts that Unsloth trained. No shape shows it."""

from reshard._core.errors import ConversionError
from reshard._edits.adapters.base_models import BaseModel
from reshard._edits.adapters.settings import Settings, known

_LAYOUT, _DETAILS = "lora_B_layout", "unsloth_fused_expert_lora"
_GROUPED, _AS_PEFT = "grouped_by_expert", "rank_major"


def is_grouped_by_expert(name: str, settings: Settings, base: BaseModel) -> bool:
    """Whether each expert has its columns of B side by side, which is never so under peft alone."""
    parameter, mapping = name.rpartition(".")[2], _within(settings.values, "auto_mapping")
    paths = ((_DETAILS, "parameters", parameter, _LAYOUT), (_LAYOUT,))
    recorded = (_within(record, *path) for record in (settings.values, mapping) for path in paths)
    layout = next(filter(None, recorded), None)
    if layout in (_GROUPED, _AS_PEFT):
        return layout == _GROUPED
    if layout is None and not (_within(mapping, "unsloth_fixed") and _was_grouped(parameter, base)):
        return False
    raise ConversionError(
        f"Unsloth has trained {name} in two orders, and {settings.path} does not say in which. Set "
        f'"{_LAYOUT}" there: "{_GROUPED}" is what Unsloth used from February 2026 to 2026.9.5, '
        f'unless UNSLOTH_MOE_LORA_MERGED was set, and "{_AS_PEFT}" is peft\'s order.'
    )


def _was_grouped(parameter: str, base: BaseModel) -> bool:
    listed, types = known("unsloth"), {own.removesuffix("_text") for own in base.model_types}
    may_be_listed = not types or not types.isdisjoint(listed["model_types"])
    return may_be_listed and parameter in listed["parameters"]


def _within(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
