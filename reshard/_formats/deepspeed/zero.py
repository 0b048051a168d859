"""What DeepSpeed's `save_checkpoint` writes, at ZeRO stages 0 to 3."""

from reshard._core.checkpoint import Checkpoint
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Format, Source, Target, Written
from reshard._formats.deepspeed.framework import DEEPSPEED
from reshard._formats.deepspeed.model_states import MODEL_STATES, WHOLE_STATES, ModelStates
from reshard._formats.deepspeed.partitions import OPTIM_STATES, gather_partitions
from reshard._formats.deepspeed.unpartitioned import gather_unpartitioned
from reshard._layout.blocks import ONE_RANK

_FILES = [MODEL_STATES, OPTIM_STATES, r"expp_rank_\d+_mp_rank_\d+_optim_states\.pt"]


def detect(source: Source) -> bool:
    return source.file is None and source.names(f"{MODEL_STATES}|{OPTIM_STATES}")


def read(source: Source) -> Checkpoint:
    is_partitioned = WHOLE_STATES not in source.listing and source.names(f"zero_pp.*{WHOLE_STATES}")
    states = ModelStates(SourceFiles(source), is_partitioned)
    is_zero = states.flat_groups and (is_partitioned or not states.root.get("optimizer"))
    gathered = gather_partitions(states) if is_zero else gather_unpartitioned(states)
    checkpoint = states.checkpoint(gathered, is_universal=False)
    lacks_masters = gathered.unnamed and not gathered.masters
    if lacks_masters and "optimizer_state_dict" in states.root["optimizer"]:
        warning = "The float32 masters have no names, so these are the 16-bit weights."
        return checkpoint.warn(warning)
    return checkpoint


def _fit(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    # Every job detects this format, and few need its writer.
    from reshard._formats.deepspeed.native_fit import fit_to_script

    return fit_to_script(checkpoint, source, target)


def _write(checkpoint: Checkpoint, target: Target) -> Written:
    from reshard._formats.deepspeed.native_write import write

    return write(checkpoint, target)


FORMAT = Format(
    "deepspeed",
    DEEPSPEED,
    detect,
    read,
    _write,
    data_files=_FILES,
    marker="latest",
    default_target="deepspeed-universal",
    consumers=["deepspeed"],
    holds_live_model=True,
    fit_to_trainer=_fit,
    fits_itself_to_like=True,
    holds_optimizer=True,
    axes=("fsdp", "ep"),
    has_zero_stages=True,
    place=lambda checkpoint, target: ONE_RANK,  # Flat partitions are no boxes.
)
