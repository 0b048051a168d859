"""A tower that was published one module deeper than the live model has it, as SigLIP was.

transformers 5 loads either form, and saves the live one. transformers 4 and vLLM load only the
published one.
"""

from reshard._architectures.conversions import dropped_modules
from reshard._architectures.reading import Reading
from reshard._core.checkpoint import Checkpoint
from reshard._edits.renaming import rename_weights
from reshard._models.model import model_of
from reshard._pipeline.architectures import try_reading
from reshard._pipeline.goal import Job
from reshard._pipeline.turned_experts import is_for_server, is_older, may_take_published_form


def with_loadable_towers(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Give the published names to a server, a config of transformers 4, or a folder with them."""
    config = checkpoint.config
    if config is None or "vision_config" not in config.values:
        return checkpoint
    if not may_take_published_form(checkpoint, job) or model_of(config) is None:
        return checkpoint
    reading = try_reading(checkpoint)
    if reading is None or not (names := _nested_names(reading)):
        return checkpoint
    witnessed = job.goal.witness.shapes if job.goal.witness else {}
    if is_for_server(job) or is_older(config) or any(map(witnessed.__contains__, names.values())):
        return rename_weights(checkpoint, names).note("The tower has its published names")
    return checkpoint.note(
        "The tower has the names that transformers 5 saves. For vLLM and transformers 4, convert "
        "--to hf --for vllm"
    )


def _nested_names(reading: Reading) -> dict[str, str]:
    owners = {name: name for name in reading.shapes} | reading.companions
    live = {name: packing.live[0] for packing in reading.packings for name in packing.names}
    nested = {}
    for prefix, module in dropped_modules(reading.architecture):
        for name, owner in owners.items():
            rest = live.get(owner, "").removeprefix(prefix)
            start = owner.removesuffix(rest)
            if live.get(owner, "").startswith(prefix) and not start.endswith(module):
                nested[name] = start + module + name.removeprefix(start)
    return nested
