"""The model-parallel ranks of a save. `mp_rank_NN` counts through tensor ranks, then stages."""

import re
from typing import NamedTuple

from reshard._core.errors import CheckpointError
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.deepspeed.files import LAYER_FILES
from reshard._formats.deepspeed.model_states import (
    MOST_RANKS,
    SIZES_KEY,
    ModelStates,
    rank_states,
    unsupported,
    whole_states,
)
from reshard._formats.deepspeed.values import as_dict, load_dict

_ANY_LAYER_FILES = r"layer_\d+-.*model_states\.pt"
_RANK_FILES = r".*mp_rank_(\d{1,9})_(model|optim)_states\.pt"


class ModelRanks(NamedTuple):
    first: ModelStates
    states: list[ModelStates | None]
    """None where the file is damaged."""
    tp: int

    @property
    def pp(self) -> int:
        return len(self.states) // self.tp

    @property
    def has_layer_files(self) -> bool:
        """Whether it is a pipeline that saved no state dict. One with experts saves the usual."""
        return self.first.root.get("module", {}) is None

    def stages(self, tensor_rank: int) -> list[ModelStates]:
        return list(filter(None, self.states[tensor_rank :: self.tp]))


def read_model_ranks(source_files: SourceFiles, is_partitioned: bool) -> ModelRanks:
    source = source_files.source
    if "offloaded_tensors" in source.listing:
        raise unsupported(source, "NVMe offload")
    file = rank_states(0) if is_partitioned else whole_states(0)
    first = ModelStates(source_files, is_partitioned, 0, load_dict(source_files.index(file)))
    count = first.root.get("mp_world_size", 1)
    if type(count) is not int or not 0 < count * first.ranks <= MOST_RANKS:
        raise CheckpointError(f"{first.path} does not say how many ranks saved it.")
    states = [first, *(_read_states(first, rank) for rank in range(1, count))]
    ranks = ModelRanks(first, states, 1)
    if count > 1:
        ranks = ranks._replace(tp=_count_tensor_ranks(ranks))
    if ranks.tp > 1 and any(own.root.get("num_experts") for own in filter(None, states)):
        raise unsupported(source, "deepspeed.moe under tensor parallelism")
    _report_strays(ranks)
    return ranks


def _read_states(first: ModelStates, model_rank: int) -> ModelStates | None:
    file = rank_states(0, model_rank) if first.is_partitioned else whole_states(model_rank)
    if (root := first.source_files.parsed(file, load_dict)) is None:
        return None
    first.require_same_step(file, root)
    if any(root.get(key) != first.root.get(key) for key in ("dp_world_size", "mp_world_size")):
        reason = f"{first.source.path(file)} and {first.file} were saved by jobs of other sizes."
        first.source_files.damage(
            file, f"{reason} Copy one checkpoint again, into an empty folder."
        )
        return None
    return ModelStates(first.source_files, first.is_partitioned, model_rank, root)


def _count_tensor_ranks(ranks: ModelRanks) -> int:
    first, count = ranks.first, len(ranks.states)
    recorded = as_dict(first.root.get(SIZES_KEY))
    tp, pp = recorded.get("tp_degree"), recorded.get("pp_degree")
    if (tp, pp) == (1, 1) or (not recorded and first.config.get("sequence_parallel_size") == count):
        raise unsupported(first.source, "Ulysses sequence parallelism")
    if type(tp) is not int:
        tp = _count_unrecorded(ranks)
    if tp < 1 or count % tp:
        raise CheckpointError(
            f"{first.path} was saved by {count} model-parallel ranks, which cannot form stages of "
            f"{tp} tensor ranks. The folder may have files of another save."
        )
    return tp


def _count_unrecorded(ranks: ModelRanks) -> int:
    """Go by the layer files, or else by the ranks that have the first one's weights."""
    first = ranks.first
    if ranks.has_layer_files and (files := first.source.matching(LAYER_FILES)):
        found = filter(None, (re.fullmatch(LAYER_FILES, file) for file in files))
        return 1 + max(int(one[2] or 0) for one in found)
    names = {*first.module, *first.trained}
    others = (own for own in ranks.states if own and {*own.module, *own.trained} != names)
    return next((own.model_rank for own in others), len(ranks.states))


def _report_strays(ranks: ModelRanks) -> None:
    source, count = ranks.first.source, len(ranks.states)
    strays = []
    for name in source.matching(f"{_RANK_FILES}|{_ANY_LAYER_FILES}"):
        if found := re.fullmatch(_RANK_FILES, name):
            is_own = int(found[1]) < count
        elif found := re.fullmatch(LAYER_FILES, name):
            is_own = ranks.has_layer_files and int(found[2] or 0) < ranks.tp
        else:
            raise unsupported(
                source, f"a pipeline that has other axes than pipe, data and model ({name})"
            )
        if not is_own:
            strays.append(name)
    if strays:
        ranks.first.source_files.damage(
            strays[0],
            f"{source.path(strays[0])} is no part of the save that {ranks.first.file} describes. "
            "It may be left from another save: move it away.",
        )
