"""Names that no description explains."""

import re
from collections.abc import Collection

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, some_of
from reshard._edits.renaming import renamed
from reshard._models.namings import Naming
from reshard._models.reading import Reading

_WRAPPER = re.compile(r"(module|_forward_module|pretrained_model|model(?=\.(model|lm_head)\.))\.")
_BESIDE_WRAPPER = ("v_head.", "value_head.")
_SIGNS = {
    "megatron": re.compile(r"decoder\.layers\.\d+\.self_attention\.linear_"),
    "meta": re.compile(r"^layers\.\d+\.attention\.wq\."),
    "vllm": re.compile(r"\.experts\.w13_weight"),
    "paddle": re.compile(r"\.up_gate_proj\."),
}
_ADAPTER = re.compile(
    r"\.(lora_(embedding_)?[AB]|base_layer|modules_to_save)\.|^base_model\.model\."
)


def without_wrappers(checkpoint: Checkpoint) -> Checkpoint:
    """Less the prefix that DistributedDataParallel, Lightning or trl gave every weight."""
    while True:
        names = [w.name for w in checkpoint.of_kind(Kind.WEIGHT)]
        inside = [name for name in names if not name.startswith(_BESIDE_WRAPPER)]
        found = _WRAPPER.match(inside[0]) if inside else None
        if found is None or not all(name.startswith(found[0]) for name in inside):
            return checkpoint
        checkpoint = renamed(checkpoint, {name: name[found.end() :] for name in inside})


def refuse_adapters(checkpoint: Checkpoint) -> None:
    if found := [w.name for w in checkpoint.of_kind(Kind.WEIGHT) if _ADAPTER.search(w.name)]:
        raise ConversionError(
            f"{checkpoint.folder} is a peft model ({found[0]}), whose names the base model would "
            "not load. Merge it with --lora fold or --lora adapter, or pass --names keep."
        )


def apparent_framework(names: Collection[str], likely: str) -> str:
    """For a model with no description: whose names these are."""
    signs = (kind for kind, sign in _SIGNS.items() if any(map(sign.search, names)))
    return next(signs, likely)


def require_known(reading: Reading, target: Naming) -> None:
    """An unknown tensor passes where no framework would store it in another form."""
    source, checkpoint = reading.lexicon.naming, reading.checkpoint
    if source.framework == target.framework:
        return
    turns = "paddle" in (source.framework, target.framework)
    unsafe = [
        name
        for name in reading.unknown
        if target.name == "vllm"
        or re.search(r"\blayers\.\d", name)
        or (turns and len(reading.shapes[name] or ()) > 1)
    ]
    if unsafe:
        raise ConversionError(
            f"{checkpoint.folder} has {some_of(unsafe)}, which the {reading.lexicon.model} does "
            f"not, so its form in the {target.name} naming is unknown. Leave it out with "
            "--exclude, or convert with --rules."
        )
