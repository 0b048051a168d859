"""Options that are given once, for several sources."""

from collections.abc import Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint
from reshard._core.globs import GlobSet
from reshard._edits.quantization import quantized_weights
from reshard._pipeline.options import Options


def share_options(options: Options, sources: Sequence[Checkpoint]) -> list[Options]:
    """Keep from each source what suits only others. What suits none stays, and is reported."""
    if options.base is not None:  # They apply to the folded models, which are alike.
        return [options] * len(sources)
    includes, excludes = (_globs_for(own, sources) for own in (options.include, options.exclude))
    quantized = [options.dequantize and bool(quantized_weights(source)) for source in sources]
    return [
        replace(
            options,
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
