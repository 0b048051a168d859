"""A layout's tensor, expert and pipeline parallelism, as the placements of DTensors."""

from math import gcd
from typing import NamedTuple

from reshard._architectures.live_models import as_live_model
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError
from reshard._core.ties import EMBEDDING, HEAD
from reshard._formats.common.buffers import buffer_names
from reshard._formats.verl.submeshes import HEAD_COPIES, Sizes
from reshard._layout.blocks import GridPlan
from reshard._layout.grids import Grid, Placement, Split
from reshard._models.model import model_of


class Sharding(NamedTuple):
    """torch's `Shard`, or with a `split_factor` its `_StridedShard`."""

    axis: int
    split_factor: int = 1


class Cuts(NamedTuple):
    """How a DTensor lies on the mesh with these `axes`. None: each position has a copy."""

    axes: tuple[str, ...] = ()
    placements: tuple[Sharding | None, ...] = ()
    head_groups: int = 1

    @property
    def cuts_twice(self) -> bool:
        """Whether FSDP cuts the axis that was cut in plain chunks before."""
        outer, inner = (*self.placements, None, None)[:2]
        return outer is not None and inner == Sharding(outer.axis)


class Parallel:
    """Says which stages hold each weight, and how their ranks share it."""

    def __init__(self, checkpoint: Checkpoint, plan: GridPlan) -> None:
        self.sizes, self._asked = _sizes_of(plan.grid), dict(plan.grid.axes)
        self._buffers = buffer_names(checkpoint)
        self._placements = {e.name: self._in_effect(plan, e) for e in checkpoint.tensors()}
        self._cuts = {entry.name: self._cuts_of(entry) for entry in checkpoint.tensors()}
        self._stages: dict[str, set[int]] = {}
        for entry in checkpoint.tensors():
            if (stage := dict(self._placements[entry.name].at).get("pp")) is not None:
                self._stages.setdefault(entry.parameter or entry.name, set()).add(stage)
        for embedding, head in _tied_ends(checkpoint):
            if embedding in self._stages and head in self._stages:
                self._stages[embedding] |= self._stages[head]

    def holds(self, rank: int, weight: str) -> bool:
        return weight not in self._stages or self.sizes.stage_of(rank) in self._stages[weight]

    def cuts(self, entry: Entry) -> Cuts | None:
        """Return None for a tensor that is no DTensor."""
        cuts = self._cuts.get(entry.name)
        return cuts if cuts and cuts.axes else None

    @property
    def has_dtensors(self) -> bool:
        return any(cuts.axes for cuts in self._cuts.values())

    @property
    def cuts_twice(self) -> bool:
        return any(cuts.cuts_twice for cuts in self._cuts.values())

    def traits(self) -> dict[str, str]:
        """Give the DistributedConfig that builds such a model, or say why there is none."""
        sizes = self.sizes
        named = [f"{axis}_size={size}" for axis, size in sizes._asdict().items() if size > 1]
        if sizes.tp > self._asked["tp"]:
            named.append("tp_plan={}")
        repeats_heads = any(HEAD_COPIES in cuts.axes for cuts in self._cuts.values())
        obstacles = {
            "--pp together with --fsdp": sizes.pp > 1 and sizes.fsdp > 1,
            "--pp together with --ep": sizes.pp > 1 and sizes.ep > 1,
            "--pp together with --tp": sizes.pp > 1 and sizes.tp > 1,
            "an --ep that is no multiple of --tp": sizes.ep > 1 and sizes.ep % sizes.tp,
            "--fsdp over weights that are cut by whole heads": repeats_heads and sizes.fsdp > 1,
        }
        for obstacle in filter(obstacles.get, obstacles):
            return {"own_mesh": ", ".join(named), "not_in_transformers": obstacle}
        return {"distributed_config": ", ".join(named)}

    def _in_effect(self, plan: GridPlan, entry: Entry) -> Placement:
        splits, at = plan.placement(entry)
        if self.sizes.ep > 1 and "ep" in dict(at):
            raise ConversionError(
                f"{entry.name} belongs to one expert, but a DTensor is cut by expert only if the "
                "experts are stacked. Pass --names hf, or leave out --ep."
            )
        splits = tuple(split for split in splits if self._asked[split.along] > 1)
        return Placement(splits if entry.tensor.shape else (), at)

    def _cuts_of(self, entry: Entry) -> Cuts:
        splits = {split.along: split for split in self._placements[entry.name].splits}
        if "ep" in splits:  # These are the ranks of `tp`, which cannot cut the experts once more.
            inner, outer = Cuts(("ep",), (_sharding(entry, splits["ep"]),)), "efsdp"
        else:
            inner, outer = self._over_tp(entry, splits.get("tp")), "fsdp"
        is_buffer = (entry.parameter or entry.name) in self._buffers and not inner.axes
        if "fsdp" not in splits or is_buffer or not entry.tensor.shape:
            return inner
        axis, before = splits["fsdp"].axis, inner.placements[0] if inner.axes else None
        factor = 1
        if before is not None and before.axis == axis:
            is_by_heads = HEAD_COPIES in inner.axes
            factor = inner.head_groups if is_by_heads else self._asked[inner.axes[0]]
        placements = Sharding(axis, factor), *inner.placements
        return Cuts((outer, *inner.axes), placements, inner.head_groups)

    def _over_tp(self, entry: Entry, split: Split | None) -> Cuts:
        sharding = None if split is None else _sharding(entry, split)
        split = split or self._split_beside(entry)
        if split is None:
            return Cuts()
        ranks, most = self.sizes.tp, split.most[0] if split.most else None
        if len(split.parts) > 1 and any(limit and limit < ranks for limit in split.most):
            raise ConversionError(
                f"{entry.name} is fused from parts with fewer heads than --tp {ranks}, and a "
                "DTensor cannot repeat one part alone. Pass a smaller --tp, or --to dcp."
            )
        if most and (len(split.parts) == 1 or most < ranks):
            return Cuts(("tp", HEAD_COPIES), (sharding, None), gcd(most, ranks))
        return Cuts(("tp",), (sharding,))

    def _split_beside(self, entry: Entry) -> Split | None:
        """Find the cut of a whole bias's weight: the bias is then a DTensor of copies."""
        module, _, last = (entry.parameter or entry.name).rpartition(".")
        weight = self._placements.get(f"{module}.weight")
        if last != "bias" or weight is None or not entry.tensor.shape:
            return None
        return next((split for split in weight.splits if split.along == "tp"), None)


def parallel_of(checkpoint: Checkpoint, plan: GridPlan | None) -> Parallel | None:
    if plan is None or plan.grid.ranks == dict(plan.grid.axes)["fsdp"]:
        return None
    return Parallel(checkpoint, plan)


def _sizes_of(grid: Grid) -> Sizes:
    sizes = Sizes(**dict(grid.axes))
    shared = sizes.fsdp * sizes.tp
    if shared == 1:  # transformers then takes the experts' ranks from a `tp` that has no plan.
        return sizes._replace(tp=sizes.ep)
    if shared % sizes.ep:
        step = sizes.ep // gcd(sizes.ep, sizes.tp)
        raise ConversionError(
            f"--ep {sizes.ep} cuts the experts among the ranks of --fsdp and --tp, so it must "
            f"divide their {shared}. Pass --fsdp {step}, or a multiple of it."
        )
    return sizes


def _sharding(entry: Entry, split: Split) -> Sharding:
    if len(set(split.parts)) > 1:
        raise ConversionError(
            f"{entry.name} is fused from parts of {', '.join(map(str, split.parts))}, and a "
            "DTensor gives each rank a share of every part only if they are equal. Pass --to dcp."
        )
    return Sharding(split.axis, len(split.parts) or 1)


def _tied_ends(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Pair each head with the embedding that it is tied to, which its stage holds too."""
    if live := as_live_model(checkpoint):
        ties, stored = live.architecture.ties, {n: own.names[0] for n, own in live.live.items()}
        tied = [(ties[name].saved, name) for name in stored if name in ties]
        return [(stored[saved], stored[name]) for saved, name in tied if saved in stored]
    model = model_of(checkpoint.config)
    is_tied = model is not None and model.flag("tie_word_embeddings")
    weights = checkpoint.of_kind(Kind.WEIGHT)
    embeddings = [weight for weight in weights if EMBEDDING.search(weight.name)]
    return [
        (embedding.name, head.name)
        for head in weights
        if HEAD.search(head.name)
        for embedding in embeddings
        if embedding.tensor is head.tensor
        or (is_tied and embedding.tensor.shape == head.tensor.shape)
    ]
