"""The trained weights of a model, and the share that one rank has of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reshard._core.box import Box
from reshard._core.graph import Node
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.cuts import WHOLE, Cuts
from reshard._formats.megatron.keys import Key, parse
from reshard._formats.megatron.towers import LanguageModel
from reshard._formats.megatron.training import decays
from reshard._formats.megatron.unnamed.order import Section, section_of


class Piece(NamedTuple):
    """One rank's share of a weight."""

    name: str
    weight: Node
    boxes: tuple[Box, ...]
    """The parts of the weight that it has, end to end."""
    size: int
    is_decayed: bool
    is_shared: bool = False
    """Whether stages share it, which gives it a bucket of its own."""


class Sharing(NamedTuple):
    """How tensor-parallel ranks divide the weights."""

    cuts: Cuts
    tp: int
    expert_tp: int


class TrainedWeights:
    def __init__(self, tensors: Mapping[Key, Node], args: Args) -> None:
        self.tensors, self._args = tensors, args
        self._embedding = parse(LanguageModel.among([key.to_name() for key in tensors]).embedding)
        numbers = (key.expert for key in self.tensors if key.expert is not None)
        self.experts = 1 + max(numbers, default=-1)
        dtypes = Counter(tensor.dtype for tensor in self.tensors.values())
        self.usual_dtype = max(dtypes, key=dtypes.__getitem__, default=None)
        sections = set(map(section_of, self.tensors))
        self._is_tied = self._embedding in self.tensors and Section.HEAD not in sections
        self._is_shared = self._is_tied or Section.MULTI_TOKEN in sections
        self._pieces: dict[tuple[Key, Sharing, int], Piece] = {}

    def piece(self, key: Key, sharing: Sharing, rank: int) -> Piece:
        if (key, sharing, rank) not in self._pieces:
            weight, ranks = self.tensors[key], sharing.expert_tp if key.experts else sharing.tp
            cut = (sharing.cuts.of(key) if ranks > 1 else None) or WHOLE
            boxes = tuple(cut.boxes(weight.shape, ranks, rank % ranks))
            name, size = key.to_name(), sum(box.volume for box in boxes)
            is_decayed = decays(name, weight.shape, self._args)
            self._pieces[key, sharing, rank] = Piece(name, weight, boxes, size, is_decayed)
        return self._pieces[key, sharing, rank]

    def chunk_pieces(
        self, keys: Sequence[Key], sharing: Sharing, rank: int, is_first: bool, is_last: bool
    ) -> list[Piece]:
        """List a rank's pieces of a model chunk, with any copies of the embedding."""
        pieces = [self.piece(key, sharing, rank) for key in keys]
        if (is_first and is_last) or not self._is_shared or self._embedding not in self.tensors:
            return pieces
        shared = self.piece(self._embedding, sharing, rank)._replace(is_shared=True)
        if is_first:
            return [shared if piece.name == shared.name else piece for piece in pieces]
        if any(section_of(key) is Section.MULTI_TOKEN for key in keys):
            return [shared, *pieces]
        return [*pieces, shared] if is_last and self._is_tied else pieces
