"""Options that are given once, for several sources."""

from collections.abc import Sequence

from reshard._core.checkpoint import Checkpoint
from reshard._core.globs import GlobSet
from reshard._edits.quantization import quantized_weights
from reshard._models.foreign_names import peft_names
from reshard._pipeline.bases.opening import adapter_beside
from reshard._pipeline.options import Options
from reshard._storage.reader import Reader


def share_options(options: Options, sources: Sequence[Checkpoint], reader: Reader) -> list[Options]:
    """Keep from each source what suits only others. What suits none stays, and is reported."""
    shared = _share_selection(options, sources)
    if options.base is None and options.lora != "fold":
        return shared
    adapted = [bool(peft_names(source) or adapter_beside(source, reader)) for source in sources]
    # The options beside --base are for the folded model, whose names are not known yet.
    folding = [options] * len(sources) if options.base else shared
    return [
        own if is_adapted or not any(adapted) else plain._replace(base=None, lora=None)
        for own, plain, is_adapted in zip(folding, shared, adapted, strict=True)
    ]


def _share_selection(options: Options, sources: Sequence[Checkpoint]) -> list[Options]:
    includes, excludes = (_globs_for(own, sources) for own in (options.include, options.exclude))
    quantized = [options.dequantize and bool(quantized_weights(source)) for source in sources]
    return [
        options._replace(
            include=include or options.include,
            exclude=exclude,
            dequantize=is_quantized if any(quantized) else options.dequantize,
        )
        for include, exclude, is_quantized in zip(includes, excludes, quantized, strict=True)
    ]


def _globs_for(globs: tuple[str, ...], sources: Sequence[Checkpoint]) -> list[tuple[str, ...]]:
    matching = [GlobSet(globs).match(*source.entries) for source in sources]
    used = set[int]().union(*matching)
    return [
        tuple(glob for n, glob in enumerate(globs) if n in own or n not in used) for own in matching
    ]
