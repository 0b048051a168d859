"""Proposals of what each rank holds: the parallel sizes, each stage's layers, and their order."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import some_of
from reshard._formats.megatron.cuts import Cuts
from reshard._formats.megatron.keys import Key, parse
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.unnamed.chunks import (
    Chunks,
    count_layers,
    divide_by_layers,
    divide_by_lengths,
)
from reshard._formats.megatron.unnamed.flats import RankState, Stored, UnnamableError
from reshard._formats.megatron.unnamed.frozen import trainable_sets
from reshard._formats.megatron.unnamed.order import Order, is_in_table, is_trained, orders_for
from reshard._formats.megatron.unnamed.pieces import Piece, Sharing, TrainedWeights
from reshard._layout.mesh import Mesh

_Held = list[list[Piece]]
"""The pieces of each of a rank's model chunks, in order."""


class Proposal(NamedTuple):
    mesh: Mesh
    expert_tp: int
    stages: Sequence[int]
    """The layers in each model chunk."""
    ranks: Sequence[tuple[RankState, _Held]]
    has_stated_sizes: bool
    has_stated_order: bool
    """Whether the checkpoint's own settings or keys say so."""


def propose(checkpoint: Checkpoint, origin: Origin, stored: Stored) -> Iterator[Proposal]:
    """Propose layouts for the whole model, and then for those of its parts that were not frozen."""
    weights = ((parse(weight.name), weight.tensor) for weight in checkpoint.of_kind(Kind.WEIGHT))
    tensors = {key: tensor for key, tensor in weights if is_trained(key)}
    if not tensors:
        raise UnnamableError("there are no weights to match it with")
    for keys in trainable_sets(tensors):
        trained = TrainedWeights({key: tensors[key] for key in keys}, origin.args)
        yield from _Proposer(checkpoint, origin, stored, trained).proposals()


class _Proposer:
    """Lists the ways in which a job may have laid the weights out, the stated one first."""

    def __init__(
        self, checkpoint: Checkpoint, origin: Origin, stored: Stored, weights: TrainedWeights
    ) -> None:
        self._origin, self._stored, self._weights = origin, stored, weights
        keys, shapes = weights.tensors, checkpoint.weight_shapes()
        has_latent = any(key.module == "linear_kv_down_proj" for key in keys)
        self._cuts = [
            Cuts(shapes, splits_latent, origin.args.is_gated, checkpoint.config)
            for splits_latent in ((False, True) if has_latent else (False,))
        ]
        self._require_known_modules()

    def proposals(self) -> Iterator[Proposal]:
        origin, orders = self._origin, self._orders()
        for sharing, pp, chunks in self._divisions():
            for (ep, expert_tp), order in product(self._expert_sizes(chunks, sharing, pp), orders):
                mesh = Mesh(sharing.tp, pp, len(chunks) // pp, ep)
                position = order.position if order else self._position_in_files(ep)
                ordered = [sorted(keys, key=position) for keys in chunks]
                if ranks := self._ranks(ordered, mesh, sharing._replace(expert_tp=expert_tp)):
                    are_stated = (mesh, expert_tp) == (origin.mesh, origin.expert_tp)
                    is_stated = order is None or self._is_stated(order)
                    stages = count_layers(chunks)
                    yield Proposal(mesh, expert_tp, stages, ranks, are_stated, is_stated)

    def _divisions(self) -> Iterator[tuple[Sharing, int, Chunks]]:
        """Yield each TP and PP at which the dense buffers could have their lengths."""
        origin = self._origin
        for (tp, pp), cuts in product(self._dense_sizes(), self._cuts):
            sharing = Sharing(cuts, tp, origin.expert_tp if tp == origin.mesh.tp else tp)
            if origin.dist is None:
                yield sharing, pp, divide_by_layers(self._weights, origin.stages or [0])
            elif chunks := divide_by_lengths(self._weights, self._stored, sharing, pp):
                yield sharing, pp, chunks

    def _require_known_modules(self) -> None:
        origin, keys = self._origin, self._weights.tensors
        if origin.expert_style == "old-grouped" or origin.args.flag("moe_use_legacy_grouped_gemm"):
            raise UnnamableError("reshard does not read the state of the old grouped GEMM")
        if origin.dist:
            unknown = [key for key in keys if not is_in_table(key)]
            what = "reshard does not know where in the model Megatron has"
        else:
            unknown = [key for key in keys if origin.mesh.tp > 1 and not self._cuts[0].of(key)]
            what = "it is not known how the ranks divide"
        if unknown:
            raise UnnamableError(f"{what} {some_of(key.to_name() for key in unknown)}")

    def _is_stated(self, order: Order) -> bool:
        args = self._origin.args
        groups_experts = args.flag("moe_grouped_gemm") and bool(self._weights.experts)
        return (order.spec, order.groups_experts) == (args.text("transformer_impl"), groups_experts)

    def _orders(self) -> list[Order | None]:
        """List the orders to try. None stands for that of the keys in the rank files."""
        keys = self._weights.tensors
        known = orders_for(keys) if all(map(is_in_table, keys)) else []
        known.sort(key=lambda order: not self._is_stated(order))
        return [*known] if self._origin.dist else [None, *known]

    def _position_in_files(self, ep: int) -> Callable[[Key], Any]:
        """Go by the first expert rank's files, from which the weights have their order."""
        positions = {key: position for position, key in enumerate(self._weights.tensors)}
        each = max(self._weights.experts // ep, 1)
        return lambda key: positions.get(
            key if key.expert is None else key._replace(expert=key.expert % each), 0
        )

    def _dense_sizes(self) -> list[tuple[int, int]]:
        """List the pairs of TP and PP that give as many ranks as have saved."""
        stated = self._origin.mesh.tp, self._origin.mesh.pp
        if self._origin.dist is None:
            return [stated]
        return _factor_pairs(1 + max(self._stored.dense), stated)

    def _expert_sizes(self, chunks: Chunks, sharing: Sharing, pp: int) -> list[tuple[int, int]]:
        """List the pairs of EP and the experts' TP that do."""
        stated = self._origin.mesh.ep, self._origin.expert_tp
        if self._origin.dist is None:
            return [stated]
        if not self._stored.experts:
            return [(1, sharing.expert_tp)]
        stages = (n % pp for n, keys in enumerate(chunks) if any(key.experts for key in keys))
        ranks = (1 + max(self._stored.experts)) // (1 + max(stages, default=0))
        pairs = _factor_pairs(ranks, stated)
        return [(ep, expert_tp) for ep, expert_tp in pairs if self._weights.experts % ep == 0]

    def _ranks(self, chunks: Chunks, mesh: Mesh, sharing: Sharing) -> list[tuple[RankState, _Held]]:
        """Give each saved optimizer its pieces. The list is empty if other ranks have saved."""
        stored, ranks = self._stored, []
        wanted = dict(self._dense(chunks, mesh, sharing)), dict(self._routed(chunks, mesh, sharing))
        for held, states in zip(wanted, (stored.dense, stored.experts), strict=True):
            if {number for number, own in held.items() if any(own)} != states.keys():
                return []
            ranks += [(state, held[number]) for number, state in sorted(states.items())]
        return ranks

    def _dense(self, chunks: Chunks, mesh: Mesh, sharing: Sharing) -> Iterator[tuple[int, _Held]]:
        if self._stored.experts:
            chunks = [[key for key in keys if not key.experts] for keys in chunks]
        pieces, last = self._weights.chunk_pieces, len(chunks) - 1
        for stage, rank in product(range(mesh.pp), range(mesh.tp)):
            own = range(stage, len(chunks), mesh.pp)
            held = [pieces(chunks[n], sharing, rank, n == 0, n == last) for n in own]
            yield rank + mesh.tp * stage, held

    def _routed(self, chunks: Chunks, mesh: Mesh, sharing: Sharing) -> Iterator[tuple[int, _Held]]:
        if not self._stored.experts:
            return
        blocks: list[Chunks] = [[[] for _ in chunks] for _ in range(mesh.ep)]
        for chunk, keys in enumerate(chunks):
            for key in keys:
                if key.expert is not None:
                    blocks[key.expert * mesh.ep // self._weights.experts][chunk].append(key)
        ranks = product(range(mesh.pp), blocks, range(sharing.expert_tp))
        for number, (stage, block, rank) in enumerate(ranks):
            own = block[stage :: mesh.pp]
            yield number, [[self._weights.piece(k, sharing, rank) for k in keys] for keys in own]


def _factor_pairs(total: int, first: tuple[int, int]) -> list[tuple[int, int]]:
    pairs = [(size, total // size) for size in range(1, total + 1) if total % size == 0]
    return sorted(pairs, key=lambda pair: pair != first)
