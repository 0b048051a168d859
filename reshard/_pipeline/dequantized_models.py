"""--dequantize as a step, with what only the model's architecture tells of the result."""

from contextlib import suppress

from reshard._architectures.linear_experts import linear_experts, with_stacked_experts
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, some_of
from reshard._edits.adapters.ties import untied
from reshard._edits.dequantizing import bitsandbytes, dequantize
from reshard._edits.quantization import quantized_weights
from reshard._pipeline.architectures import has_own_code, is_in_no_table, read_weights, try_reading
from reshard._pipeline.goal import Job


def dequantize_model(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    result = dequantize(checkpoint, job.source, job.goal.dequantizing, job.contents)
    plain = quantized_weights(checkpoint).keys() - quantized_weights(result).keys()
    return _warn_of_conv1d(_with_true_ties(result, plain, job), plain, job)


def _with_true_ties(checkpoint: Checkpoint, plain: set[str], job: Job) -> Checkpoint:
    """Untie a head that was quantized apart from the embedding, as transformers does on loading."""
    reading, config = try_reading(checkpoint), checkpoint.config
    if reading is None or config is None or reading.architecture.ties_regardless:
        return checkpoint
    for tie in dict.fromkeys(reading.architecture.ties.values()):
        names = [reading.live[own].names[0] for own in tie.names if own in reading.live]
        if len(names) < len(tie.names) or plain.isdisjoint(names):
            continue
        first, *others = (checkpoint.entries[name].tensor for name in names)
        if not all(job.are_equal(first, other) for other in others):
            return checkpoint.with_model(config=untied(config)).note(
                f"Changed the config: tie_word_embeddings is false, since quantizing has parted "
                f"{names[0]} and {names[1]}"
            )
    return checkpoint


def _warn_of_conv1d(checkpoint: Checkpoint, plain: set[str], job: Job) -> Checkpoint:
    if job.goal.has_rules or not is_in_no_table(checkpoint):
        return checkpoint
    if not (names := [name for name in bitsandbytes.maybe_conv1d(job.source) if name in plain]):
        return checkpoint
    return checkpoint.warn(
        f"reshard does not know this model, and leaves {some_of(names)} as [out, in]. If its code "
        "has them in transformers' Conv1D, which bitsandbytes stores transposed, pass --rules with "
        f"a line such as `{names[0]}^T -> {names[0]}` for each."
    )


def stack_experts(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Undo a quantizer's modules of experts, unless the stored names are wanted."""
    names, reference = job.goal.names, job.goal.reference
    if names.naming is None and (names.is_asked or job.goal.has_rules):
        return checkpoint
    if not linear_experts(checkpoint.entries) or (reference and linear_experts(reference.entries)):
        return checkpoint
    if quantized_weights(checkpoint) or checkpoint.of_kind(Kind.OPTIMIZER):
        return checkpoint
    with suppress(ConversionError):  # Renaming reports a config that cannot be read.
        if not has_own_code(checkpoint) and (reading := read_weights(checkpoint)):
            return with_stacked_experts(checkpoint, reading)
    return checkpoint
