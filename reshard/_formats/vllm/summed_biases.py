"""The bias of the experts' last layer, which the first rank has and the others hold as zeros.

Each rank adds its own before the ranks' results are summed.
"""

from collections.abc import Iterator, Sequence

from reshard._core import ops
from reshard._core.checkpoint import Entry
from reshard._models.matching import MatchedWeights
from reshard._models.model import Model
from reshard._models.name_maps import Match


def is_summed(match: Match, model: Model) -> bool:
    module = model.modules[match.module]
    return match.parameter == "bias" and module.per_expert and module.tp == 1


def with_zeros(
    by_rank: Sequence[Sequence[Entry]], weights: MatchedWeights, tp: int
) -> Iterator[Sequence[Entry]]:
    """Yield each rank's tensors, with zeros for these biases on all but a stage's first."""
    model = weights.name_map.model
    summed = {name for name, match in weights.matches.items() if is_summed(match, model)}

    def zeroed(entry: Entry) -> Entry:
        return entry._replace(content=ops.zeros(entry.tensor.dtype, entry.tensor.shape))

    for rank, local in enumerate(by_rank):
        yield [zeroed(entry) if rank % tp and entry.name in summed else entry for entry in local]
