"""--dequantize: plain weights in the place of quantized ones. Each method has a module here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.dtypes import BFLOAT16, DType
from reshard._core.errors import CheckpointError
from reshard._core.graph import Cast, Node, Reshape
from reshard._core.grouping import group_by, groups_within
from reshard._core.sizes import MIB
from reshard._edits.casting import Casting, with_config_dtype
from reshard._edits.dequantizing import fp8
from reshard._edits.dequantizing.leftovers import require_plain, without_leftovers
from reshard._edits.dequantizing.other_methods import refuse_other_methods
from reshard._edits.dequantizing.schemes import require_only_quantized
from reshard._edits.dequantizing.stored import Decoder, Stored
from reshard._edits.quantization import (
    QuantizedWeight,
    quantized_weights,
    without_quantization,
)

Read = Callable[[Sequence[tuple[str, Node]]], list[bytes]]
"""Gives the bytes of small named tensors: `Job.contents`."""

_READ_AT_ONCE = 4 * MIB


def dequantize(
    checkpoint: Checkpoint, source: Checkpoint, casting: Casting, read: Read
) -> Checkpoint:
    """Make the weights plain. `source` has their companions even if a glob took only the codes."""
    spared, dtype = casting.spared_in(checkpoint), casting.dtype or BFLOAT16
    found = fp8.with_odd_names(quantized_weights(source).values(), source)
    taken = [own for own in found if own.codes in checkpoint.entries and not own.is_plain]
    weights = [own for own in taken if own.codes not in spared]
    if weights:
        require_only_quantized(source)
    refuse_other_methods(weights, source)
    result = _with_plain(checkpoint, _decoded(weights, source, read), dtype)
    is_whole = require_plain(result, source, found, spared) and weights == taken
    if not weights:
        said = f"{checkpoint.folder} has no quantized weights to dequantize."
        return checkpoint.warn(said) if is_whole else checkpoint
    result = without_leftovers(result, weights, is_whole).note(*fp8.assumptions(weights, source))
    return with_config_dtype(_without_settings(result), dtype) if is_whole else result


def _without_settings(checkpoint: Checkpoint) -> Checkpoint:
    if (config := checkpoint.config) is not None:
        config = config._replace(values=without_quantization(config.values), edited=True)
    return checkpoint.with_model(config=config)


def _decoded(
    weights: Sequence[QuantizedWeight], source: Checkpoint, read: Read
) -> Iterator[tuple[QuantizedWeight, Node]]:
    for name, own in group_by(weights, lambda weight: weight.decoder).items():
        decoder: Decoder = import_module(f"{__name__}.{name}").decoder(source)
        all_stored = (Stored.of(weight, source) for weight in own)
        wanted = ((stored, stored.small_parts(decoder.small_roles)) for stored in all_stored)
        for group in groups_within(_READ_AT_ONCE, wanted, _bytes_wanted):
            contents = iter(
                read([(e.name, e.tensor) for _, small in group for e in small.values()])
            )
            for stored, small in group:
                known = stored._replace(contents={role: next(contents) for role in small})
                yield stored.weight, decoder.decode(known)


def _bytes_wanted(wanted: tuple[Stored, dict[str, Entry]]) -> int:
    return sum(entry.tensor.nbytes for entry in wanted[1].values())


def _with_plain(
    checkpoint: Checkpoint, decoded: Iterable[tuple[QuantizedWeight, Node]], dtype: DType
) -> Checkpoint:
    """Put each plain weight in the place of its codes."""
    entries, made_of = dict(checkpoint.entries), {}
    for weight, tensor in decoded:
        entry = entries[weight.codes]
        if tensor.shape != entry.tensor.shape:
            entry = entry._replace(shards=())
        if weight.name != weight.codes:
            if weight.name in entries:
                raise CheckpointError(
                    f"{weight}, but {weight.name} is there too. Leave one out with --exclude."
                )
            entry, made_of[weight.name] = entry._replace(name=weight.name, place=None), [entry.name]
        # The library's rounding is a part of the values, and no cast for a later step to undo.
        rounded = Reshape(tensor, tensor.shape) if isinstance(tensor, Cast) else tensor
        entries[weight.codes] = entry._replace(content=ops.cast(rounded, dtype))
    return checkpoint.derived(entries.values(), made_of)
