"""Reading a save: each model-parallel rank is a ZeRO checkpoint of its own, and they are joined."""

from collections.abc import Collection

from reshard._core.checkpoint import Checkpoint
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.deepspeed.assembly import join_slices_of, make_checkpoint
from reshard._formats.deepspeed.model_ranks import ModelRanks, read_model_ranks
from reshard._formats.deepspeed.stages import TensorRank, join_stages


def read_zero(source: Source) -> Checkpoint:
    ranks, held = _read_ranks(SourceFiles(source))
    checkpoint = make_checkpoint(join_slices_of(held, ranks), ranks, is_universal=False)
    unnamed = [own for rank in held for own in rank.gathered if own.unnamed and not own.masters]
    if any("optimizer_state_dict" in own.saved for own in unnamed):
        warning = "The float32 masters have no names, so these are the 16-bit weights."
        return checkpoint.warn(warning)
    return checkpoint


def files_of_save(source: Source) -> list[Collection[str]]:
    """List the files if they are a sound whole, which needs no knowledge of tensor ranks' cuts."""
    source_files = SourceFiles(source)
    _read_ranks(source_files)
    return [] if source_files.is_damaged else [source_files.sizes]


def _read_ranks(source_files: SourceFiles) -> tuple[ModelRanks, list[TensorRank]]:
    source, ending = source_files.source, r"mp_rank_\d+_model_states\.pt"
    is_partitioned = not source.names(ending) and source.names(f"zero_pp.*{ending}")
    ranks = read_model_ranks(source_files, is_partitioned)
    return ranks, [join_stages(ranks, rank) for rank in range(ranks.tp)]
