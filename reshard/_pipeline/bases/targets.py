"""What an adapter's weights ask of the base, and which of them are only the run's copy of it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from reshard._architectures.extras import is_computed
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._edits.adapters.extracting import extract_adapter
from reshard._edits.adapters.names import PeftModel, is_vocabulary, module_of, sort_weights
from reshard._edits.adapters.settings import Settings, known
from reshard._edits.quantization import quantized_parts
from reshard._pipeline.bases.advice import is_adapter_file


class Targets(NamedTuple):
    """Names are those of the model that peft wrapped."""

    modules: dict[str, Entry]
    """The adapted modules, each with one of its parts."""
    weights: dict[str, Entry]
    """Whole weights, which take the place of the base's."""
    frozen: Collection[str]
    """Those of `weights` that were not trained. They count only where the base lacks their like."""
    unused: list[str]
    """The stored names of frozen weights that never count, such as quantized ones."""
    heads: Collection[str]
    """Those of `weights` that are the head of its `task_type`."""


def targets_of(adapter: Checkpoint, settings: Settings, trained: Collection[str]) -> Targets:
    """`trained`: the stored names of the weights that have optimizer state."""
    model, quantized = sort_weights(adapter, settings), quantized_parts(adapter)
    modules = {own.module: next(iter(own.parts.values())) for own in model.layers.values()}
    own = {
        name: entry
        for name, entry in model.own.items()
        if entry.name not in quantized and name not in model.copies and not is_computed(name)
    }
    unused = [entry.name for name, entry in model.own.items() if name not in own]
    left = extract_adapter(adapter, settings, trained).log.dropped
    frozen = {name for name, entry in own.items() if entry.name in left}
    modules |= model.tokens
    if trained and not is_adapter_file(adapter):
        frozen |= _idle_vocabulary(own, modules, trained)
    return Targets(modules, own | model.copies, frozen, unused, _heads(model, settings))


def _idle_vocabulary(
    weights: Mapping[str, Entry], adapted: Collection[str], trained: Collection[str]
) -> set[str]:
    """Find what a run saved only since it is tied, as where it left out its frozen parameters."""
    idle = (name for name, entry in weights.items() if entry.name not in trained)
    return {name for name in idle if is_vocabulary(name) and module_of(name) not in adapted}


def _heads(model: PeftModel, settings: Settings) -> set[str]:
    heads = known("heads").get(str(settings.values.get("task_type")), [])
    return {name for name in model.copies if name.partition(".")[0] in heads}
