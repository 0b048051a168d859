"""Putting tensor-parallel ranks together, by the best account of their cuts that there is."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError, ConversionError, some_of
from reshard._core.graph import Damaged, Node
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.rank_files import read_layout_file
from reshard._formats.deepspeed.cuts import (
    Cut,
    UnknownCut,
    WrongAccount,
    copies_in,
    in_shares,
    join_slices,
    replicated,
)
from reshard._formats.deepspeed.described_cuts import FUSED, ConfigCuts, LayoutCuts
from reshard._formats.deepspeed.model_ranks import ModelRanks
from reshard._formats.deepspeed.model_states import Sharded, Slicing
from reshard._formats.deepspeed.recorded_cuts import RecordedCuts
from reshard._formats.deepspeed.samples import distance, sample
from reshard._formats.deepspeed.stages import WEIGHT, Tensors

_LARGEST_DRIFT = 0.05
"""Copies drift where their gradients are not summed. Slices differ by about their own size."""


class Joined(NamedTuple):
    tensors: Tensors
    slicings: Mapping[Node, Slicing] = {}
    warnings: Sequence[str] = ()


def join_tensor_ranks(held: Sequence[Tensors], ranks: ModelRanks) -> Joined:
    joiner = _Joiner(held, ranks)
    tensors = {name: joiner.join(name) for name in joiner.local}
    return Joined(tensors, joiner.slicings, list(_warnings(joiner, tensors)))


def _warnings(joiner: "_Joiner", tensors: Tensors) -> Iterator[str]:
    if joiner.drifted:
        yield (
            f"Each tensor rank has all of {some_of(joiner.drifted)}, but their values differ. "
            "The result has the first rank's, and not their average."
        )
    for file, names in joiner.repeated.items():
        yield (
            f"By {file}, each tensor rank has a slice of {some_of(names)}, but their values look "
            "the same. If they are copies, that file is wrong, and the result repeats them."
        )
    if joiner.config and joiner.config.may_sum_biases:
        slicings = {name: joiner.slicings.get(own[WEIGHT][0]) for name, own in tensors.items()}
        by_columns = (name for name, slicing in slicings.items() if slicing and slicing.axis)
        biases = (name.removesuffix("weight") + "bias" for name in by_columns)
        if held := some_of(name for name in biases if name in tensors):
            yield (
                f"The result has one tensor rank's {held}. A trainer with a parallel residual may "
                f"add these on every rank: then multiply them by {len(joiner.held)} for a model "
                "with no tensor parallelism."
            )


class _Joiner:
    def __init__(self, held: Sequence[Tensors], ranks: ModelRanks) -> None:
        self.held, self.first = held, ranks.first
        self.source, self.source_files = ranks.first.source, ranks.first.source_files
        self.buffers = {name for states in filter(None, ranks.states) for name in states.buffers}
        self.local = {n: own[WEIGHT][0].shape for rank in held for n, own in rank.items()}
        self.slicings: dict[Node, Slicing] = {}
        self.drifted: list[str] = []
        self.repeated: dict[str, list[str]] = {}
        """The weights whose slices look like copies, by the file that says they are slices."""
        self.layout: LayoutCuts | None = None
        self.recorded: RecordedCuts | None = None
        self.config: ConfigCuts | None = None
        self.refusal = ""
        if self.source.layout_file is not None:
            layout = read_layout_file(self.source.layout_file, self.source.reader)
            self.layout = LayoutCuts(layout, ranks.tp, self.source.folder)
        elif self.local:
            self._find_accounts()

    def _find_accounts(self) -> None:
        why, config, folder = "", self.source.config, self.source.folder
        try:
            recorded = RecordedCuts(self.first)
            self.recorded = recorded if recorded.are_present else None
        except CheckpointError as error:
            self.refusal = str(error)
        try:
            local = {strip_wrappers(name): shape for name, shape in self.local.items()}
            self.config = ConfigCuts(config, local, folder) if config else None
        except ConversionError as error:
            why = f"{error.problem.text} "
        if not (self.recorded or self.config or self.refusal):
            way = "Describe" if config else "Pass its model's --config, or describe"
            self.refusal = (
                f"{folder} was saved with tensor parallelism over {len(self.held)} ranks, and does "
                f"not record on which axis each weight is cut. {why}{way} the cuts with "
                "--from-layout."
            )
        if self.refusal:
            self.source_files.damage("cuts", self.refusal)

    def join(self, name: str) -> dict[str, Sharded]:
        ranks = [rank[name] for rank in self.held if name in rank]
        if len(ranks) < len(self.held) or len({frozenset(own) for own in ranks}) > 1:
            return {slot: self._lost(name, own) for slot, own in ranks[0].items()}
        if self.refusal:
            return _damaged(ranks[0], self.refusal)
        weights = [own[WEIGHT][0] for own in ranks]
        try:
            cut = self._cut(name, weights)
            self._compare_copies(name, cut, weights)
            self._compare_slices(name, cut, weights)
            joined = {slot: _join_slot(name, slot, cut, ranks) for slot in ranks[0]}
        except UnknownCut as error:
            return _damaged(
                ranks[0],
                f"The tensor ranks in {self.source.folder} cannot be joined for {name}: {error}. "
                f"{self._remedy(error)}, or leave it out with --exclude.",
                # With a slice's shape, later steps would blame the config before this is read.
                self.config.whole_shape(strip_wrappers(name)) if self.config else None,
            )
        except CheckpointError as error:
            self.source_files.damage(f"tensor {name}", error.problem)
            return _damaged(ranks[0], str(error))
        if cut.slicing:
            self.slicings[joined[WEIGHT][0]] = cut.slicing
        return joined

    def _remedy(self, error: UnknownCut) -> str:
        if not isinstance(error, WrongAccount):
            return "Describe the cuts with --from-layout"
        if self.layout:
            return f"Correct {self.layout.layout.path}, whose globs match the names as stored"
        return "Pass the right --config, describe the cuts with --from-layout"

    def _lost(self, name: str, own: Sharded) -> Sharded:
        return self.source_files.cost(name, own[0].dtype, own[0].shape), ()

    def _cut(self, name: str, weights: Sequence[Node]) -> Cut:
        shapes, own = [weight.shape for weight in weights], strip_wrappers(name)
        if self.layout:
            return self.layout.cut(own, shapes)
        if self.recorded and (cut := self.recorded.cut(name, shapes)):
            return cut
        is_unlisted = self.recorded is not None and name not in self.buffers
        if self.config and (cut := self.config.cut(own, shapes)):
            return cut
        if self._are_copies(weights, may_be_constant=name in self.buffers):
            return replicated(shapes)
        if self.recorded and is_unlisted:
            is_autotp = self.recorded.are_of_autotp
            return self._unlisted_by_autotp(name, weights) if is_autotp else in_shares(shapes, 0)
        raise UnknownCut("neither the files nor a config say how it is cut")

    def _unlisted_by_autotp(self, name: str, weights: Sequence[Node]) -> Cut:
        """Cut on axis 0, as the lists mean. Those with no map lack copies and fused parts."""
        shapes, matrix = [weight.shape for weight in weights], f"{name.removesuffix('bias')}weight"
        if len(shapes[0]) < 2:  # AutoTP cuts only linear layers.
            beside = [rank[matrix][WEIGHT][0] for rank in self.held if matrix in rank]
            slicing = self._cut(matrix, beside).slicing if beside else None
            if slicing is None or slicing.axis:
                return replicated(shapes)
        who = (
            "its config does not tell" if self.source.config else "only the model's --config tells"
        )
        if FUSED.search(name):
            raise UnknownCut(f"it may be fused, and {who} its parts")
        if (
            len(shapes[0]) > 1
            and distance(weights[0], weights[-1], self.source.reader) < _LARGEST_DRIFT
        ):
            raise UnknownCut(f"{who} whether they hold slices or copies")
        return in_shares(shapes, 0)

    def _are_copies(self, weights: Sequence[Node], may_be_constant: bool) -> bool:
        """Go by values. Slices of a weight that is still all zeros or ones are equal too."""
        reader, first = self.source.reader, weights[0]
        if any(distance(first, other, reader) for other in weights[1:]):
            return False
        return may_be_constant or not first.shape or len({*sample(first, reader).values()}) > 1

    def _compare_copies(self, name: str, cut: Cut, weights: Sequence[Node]) -> None:
        gaps = (distance(*pair, self.source.reader) for pair in copies_in(cut, weights))
        gap = max(gaps, default=0)
        if gap > _LARGEST_DRIFT and cut.claimed_by:
            raise WrongAccount(f"by {cut.claimed_by} they hold copies of it, but the values differ")
        if gap:
            self.drifted.append(name)

    def _compare_slices(self, name: str, cut: Cut, weights: Sequence[Node]) -> None:
        """Doubt slices that look like copies. They may be slices still, drawn with one seed."""
        if not (cut.claimed_by and cut.slicing and self._are_copies(weights, False)):
            return
        if not cut.is_exact:
            raise WrongAccount(
                f"they seem to hold copies of it, whose {weights[0].shape[0]} rows are fewer than "
                f"the vocabulary of {cut.claimed_by}"
            )
        self.repeated.setdefault(cut.claimed_by, []).append(name)


def _join_slot(name: str, slot: str, cut: Cut, ranks: Sequence[Mapping[str, Sharded]]) -> Sharded:
    if all(own[slot][0].shape == own[WEIGHT][0].shape for own in ranks):
        return join_slices(f"{name}.{slot}".rstrip("."), cut, [own[slot] for own in ranks])
    tensor = ranks[0][slot][0]
    if not tensor.shape or cut.shape == ranks[0][WEIGHT][0].shape:
        return ranks[0][slot]
    reason = f"The {slot} of {name} has no element for each weight, so its slices cannot be joined."
    return Damaged(tensor.dtype, tensor.shape, f"{reason} {WEIGHTS_ALONE}"), ()


def _damaged(
    slots: Mapping[str, Sharded], reason: str, shape: Shape | None = None
) -> dict[str, Sharded]:
    tensors = {slot: own for slot, (own, _) in slots.items()}
    return {s: (Damaged(own.dtype, shape or own.shape, reason), ()) for s, own in tensors.items()}
