"""Which weights each model chunk has. Chunk c is on pipeline stage c % PP."""

from collections.abc import Sequence

from reshard._formats.megatron.keys import Key
from reshard._formats.megatron.unnamed.flats import Stored
from reshard._formats.megatron.unnamed.offsets import aligned
from reshard._formats.megatron.unnamed.order import Section, indivisible_parts, section_of
from reshard._formats.megatron.unnamed.pieces import Sharing, TrainedWeights

Chunks = list[list[Key]]


def divide_by_layers(weights: TrainedWeights, stages: Sequence[int]) -> Chunks:
    """Deal the weights out to chunks whose numbers of layers are known."""
    chunks: Chunks = [[] for _ in stages]
    holders = dict(enumerate(chunk for chunk, layers in enumerate(stages) for _ in range(layers)))
    for part in filter(None, indivisible_parts(weights.tensors)):
        section, last = section_of(part[0]), len(stages) - 1
        if section is Section.DECODER:
            chunks[holders.get(part[0].layer or 0, last)] += part
        else:
            chunks[0 if section is Section.EMBEDDING else last] += part
    return chunks


def divide_by_lengths(weights: TrainedWeights, stored: Stored, sharing: Sharing, pp: int) -> Chunks:
    """Give each chunk, from the last on, the layers that come closest to its buffer's length.

    So stages may be uneven in any way, whichever setting made them so. The list is empty if the
    lengths cannot come from these sizes.
    """
    lengths = _buffer_lengths(stored, sharing.tp, pp, str(weights.usual_dtype))
    parts, chunks = indivisible_parts(weights.tensors), Chunks()

    def sizes_in(keys: Sequence[Key]) -> list[int]:
        dense = [key for key in keys if not (key.experts and stored.experts)]
        is_first = len(chunks) == len(lengths) - 1
        pieces = weights.chunk_pieces(dense, sharing, 0, is_first, is_last=not chunks)
        return [piece.size for piece in pieces if piece.weight.dtype == weights.usual_dtype]

    def distance(keys: Sequence[Key], length: int) -> int:
        return abs(sum(map(aligned, sizes_in(keys))) - length)

    for length in reversed(lengths):
        taken = parts.pop() if parts else []
        while parts and distance([*parts[-1], *taken], length) < distance(taken, length):
            taken = [*parts.pop(), *taken]
        if not sum(sizes := sizes_in(taken)) <= length <= sum(map(aligned, sizes)):
            return []
        chunks.insert(0, taken)
    return [] if any(parts) else chunks


def _buffer_lengths(stored: Stored, tp: int, pp: int, dtype: str) -> list[int]:
    """List the length of each chunk's main buffer, on the first tensor-parallel rank."""
    states = (stored.dense.get(stage * tp) for stage in range(pp))
    stages = [[b.length for b in s.buffers if b.dtype == dtype] if s else [] for s in states]
    if len(set(map(len, stages))) > 1:
        return []
    return [length for in_turn in zip(*stages, strict=True) for length in in_turn]


def count_layers(chunks: Chunks) -> list[int]:
    return [len({k.layer for k in keys if section_of(k) is Section.DECODER}) for keys in chunks]
