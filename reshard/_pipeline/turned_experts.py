"""Stacked experts that were published as [experts, in, out], and that the live model has turned.

transformers 5 loads either form by its shape, and saves the live one. transformers 4 and vLLM load
only the published one.
"""

from collections.abc import Iterable
from functools import partial

from reshard._architectures.checks import square_stacks
from reshard._architectures.reading import Reading
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError, some_of
from reshard._core.facts import ModelConfig
from reshard._edits.attached import attach, made_from, weights_with_state, with_results
from reshard._edits.quantization import quantized_weights
from reshard._formats.common.scalars import scalar_of
from reshard._models.namings import USUAL_NAMING
from reshard._pipeline.architectures import Recognized, recognize, try_reading
from reshard._pipeline.goal import Job


def is_for_server(job: Job) -> bool:
    target = job.goal.target
    releases = target.consumers.releases if target and target.format.is_merged else ()
    return any(release.consumer.loads_merged for release in releases)


def is_older(config: ModelConfig) -> bool:
    return str(config.values.get("transformers_version")).startswith("4.")


def may_take_published_form(checkpoint: Checkpoint, job: Job) -> bool:
    """Whether the names are reshard's to choose, and those of a Hugging Face folder."""
    goal = job.goal
    is_served = is_for_server(job) and not goal.names.is_asked and not goal.has_rules
    return (checkpoint.model.given_naming == USUAL_NAMING or is_served) and not goal.reference


def with_live_experts(found: Recognized, job: Job) -> Recognized:
    """Turn published experts. A square one goes by the others, since not all can be square."""
    checkpoint, reading = found.checkpoint, found.reading
    if reading is None or found.faults or not reading.is_turned or quantized_weights(checkpoint):
        return found
    result = _turned(checkpoint, reading.turnable, job)
    if square := square_stacks(reading):
        result = result.warn(
            f"{some_of(square)} are square. They are taken to be transposed, as the other experts "
            "are, though transformers 5 would load them as they are."
        )
    return recognize(result, job, None)


def with_loadable_experts(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Give the published form to a server, and to a config that transformers 4 wrote."""
    config = checkpoint.config
    if config is None or job.goal.quantize or not may_take_published_form(checkpoint, job):
        return checkpoint
    if (reading := _with_live_stacks(checkpoint)) is None:
        return checkpoint
    square = square_stacks(reading)
    if not is_for_server(job) and (square or not is_older(config)):
        return checkpoint.note(
            "The experts are [out, in], as transformers 5 saves them. For vLLM and transformers 4, "
            "convert --to hf --for vllm"
        )
    result = _turned(checkpoint, reading.turnable, job)
    if square:
        result = result.warn(f"transformers 5 would misread {some_of(square)}, which are square.")
    return result.note("The experts are [in, out], as they were published")


def _with_live_stacks(checkpoint: Checkpoint) -> Reading | None:
    """Read a model whose experts could be turned, and are not."""
    has_stacks = any(len(shape) == 3 for shape in checkpoint.weight_shapes().values())
    reading = try_reading(checkpoint) if has_stacks and not quantized_weights(checkpoint) else None
    return reading if reading and reading.turnable and not reading.is_turned else None


def _turned(checkpoint: Checkpoint, names: Iterable[str], job: Job) -> Checkpoint:
    entries, results = weights_with_state(checkpoint)[0], {}
    for name in filter(entries.__contains__, names):
        part = attach(name, entries[name], partial(scalar_of, job.reader))
        if part.obstacle is not None:
            raise ConversionError(part.obstacle)
        tensors = {slot: ops.permute(m.tensor, (0, 2, 1)) for slot, m in part.elementwise.items()}
        results[name] = made_from([part], tensors).members
    taken = {entry.name for name in results for entry in entries[name].values()}
    return with_results(checkpoint, results, taken, {})
