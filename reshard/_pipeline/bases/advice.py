"""What to tell a user who has an adapter and has not named its base."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from reshard._core.checkpoint import Checkpoint
from reshard._core.deferring import Regex
from reshard._formats.common.libraries import is_adapter_name
from reshard._storage import files

_HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?(@[\w.-]+)?"
_ADAPTED = Regex(r"(.+?)(\.base_layer)*\.lora_(embedding_)?A\b")
_IN_HUB_CACHE = Regex(r"models--([\w.-]+?)--([\w.-]+)/snapshots/(\w+)")


def is_adapter_file(checkpoint: Checkpoint) -> bool:
    return is_adapter_name(checkpoint.source.model_file)


def adapted_modules(checkpoint: Checkpoint) -> set[str]:
    names = (name for name in checkpoint.entries if ".lora_" in name)
    return {found[1] for found in map(_ADAPTED.match, names) if found}


def is_adapter_alone(checkpoint: Checkpoint) -> bool:
    """Whether it has peft's LoRA, and lacks the weights that most of that adds to."""
    adapted = adapted_modules(checkpoint)
    if not adapted or checkpoint.model.is_of_other_library:
        return bool(adapted) and is_adapter_file(checkpoint)
    weights = (name for name in checkpoint.weight_shapes() if ".lora_" not in name)
    held = {name.partition(".base_layer.")[0] for name in weights if not name.endswith("bias")}
    held |= {name.rpartition(".")[0] for name in held}
    return is_adapter_file(checkpoint) or 2 * len(adapted & held) < len(adapted)


def base_option(settings: Mapping[str, Any]) -> str:
    name = recorded_base(settings)
    source = _as_source(name, settings.get("revision")) if name else None
    return f"--base {shlex.quote(source or 'MODEL')}"


def recorded_base(settings: Mapping[str, Any]) -> str | None:
    name = settings.get("base_model_name_or_path")
    return name if isinstance(name, str) and name.isprintable() and name else None


def how_to_fold(settings: Mapping[str, Any], adapter: str, destination: str) -> str:
    """Name the base that peft's settings give, and the command that folds the adapter into it."""
    name = recorded_base(settings)
    command = f"`reshard merge {shlex.join([adapter, destination])} {base_option(settings)}`"
    if name is None:
        return f"Pass the model that it was trained on, as in {command}."
    where = "" if _as_source(name, None) else ", which is not on this machine"
    return f"It was trained on {name}{where}. Pass that, as in {command}."


def _as_source(name: str, revision: object) -> str | None:
    """Spell a name that transformers took as reshard takes it. None if it is a lost path."""
    if "://" in name or files.exists(name):
        return name
    if cached := _IN_HUB_CACHE.search(name):
        return "hf://{}/{}@{}".format(*cached.groups())
    if (url := hub_url(name)) and isinstance(revision, str) and revision:
        return f"{url}@{revision}"
    return url


def hub_url(name: str) -> str | None:
    """Spell what may be a model's name on the Hub, which takes none without its owner any more."""
    if not re.fullmatch(_HUB_ID, name):
        return None
    return f"hf://{name}" if "/" in name else f"hf://OWNER/{name}"
