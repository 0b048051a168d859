"""The model_states files, which both formats have: all that the optimizer does not hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape, is_shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting, Place, Tree
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.optimizer import STEP, Group, OptimizerInfo
from reshard._core.shards import Shard, sole_shard
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.common.scalars import is_step, plain
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import value_entry
from reshard._formats.contract import Source
from reshard._formats.deepspeed.values import SavedGroup, as_dict, as_list, load_dict, tensors_in
from reshard._layout.flat import cut_each
from reshard._storage.reader import Reader

WHOLE_STATES = "mp_rank_00_model_states.pt"
MODEL_STATES = r"(zero_pp_rank_\d+_|layer_\d+_expert_\d+_|expert_\d+_)?mp_rank_\d+_model_states\.pt"
Sharded = tuple[Node, Sequence[Shard]]

_SHAPE_KEYS = ("param_shapes", "frozen_param_shapes", "shared_params", "num_experts")
_STRUCTURE = ("module", "buffer_names", "optimizer", "frozen_param_fragments", *_SHAPE_KEYS)
"""The keys that describe tensors. The others are the run's own values."""
_SCALER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")
_EXPERT_FILES = r"(layer_\d+_)?expert_\d+_mp_rank_00_model_states\.pt"
_UNSUPPORTED_FILES = {
    r".*mp_rank_(?!00_)\d+_\w+\.pt": "tensor parallelism, whose axes it does not record",
    r"layer_\d+-model_.*states\.pt": "pipeline parallelism",
}
_MOST_RANKS = 100_000


class Origin(NamedTuple):
    optimizer: OptimizerInfo
    scaler: Mapping[str, Any]
    stage: int | None
    """The ZeRO stage that loads these files, with 2 for 1 as well. None: stage 0, or any."""


class Gathered(NamedTuple):
    """What a reader found in the optimizer's files. Names are as stored."""

    masters: Mapping[str, Sharded]
    slots: Mapping[tuple[str, str], Sharded]
    step: Any = None
    groups: Iterable[SavedGroup] = ()
    saved: Mapping[str, Any] = {}
    """The dict that has the loss scaler's state among its keys."""
    unnamed: str | None = None
    """Why there is optimizer state that cannot be read, if there is."""


def rank_states(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{WHOLE_STATES}"


def flat_shard(shape: Shape, file: str, rank: int, flat: Node, at: int, run: range) -> Shard:
    """Return the shard with the elements `run` of a tensor, which start at `at` in `flat`."""
    start = min(at, flat.shape[0])
    data = ops.narrow(flat, 0, start, min(len(run), flat.shape[0] - start))
    return Shard(Box.whole(shape), file, rank, data, run)


class ModelStates:
    """The first model_states file. Each rank has its own if `is_partitioned`, as in stage 3."""

    def __init__(self, source_files: SourceFiles, is_partitioned: bool) -> None:
        self.source_files, self.source = source_files, source_files.source
        self.is_partitioned = is_partitioned
        _refuse_unsupported_files(self.source)
        self.file = rank_states(0) if is_partitioned else WHOLE_STATES
        self.path = self.source.path(self.file)
        self.root = load_dict(source_files.index(self.file))
        if self.root.get("ds_autoep_layers") or self.root.get("autoep_layers"):
            raise _unsupported(self.source, "AutoEP")
        if self.root.get("mp_world_size", 1) != 1:
            raise _unsupported(self.source, "tensor or pipeline parallelism")
        self.ranks: int = self.root.get("dp_world_size", 0)
        if type(self.ranks) is not int or not 0 < self.ranks <= _MOST_RANKS:
            raise CheckpointError(f"{self.path} does not say how many ranks saved it.")
        self.config = as_dict(self.root.get("ds_config"))
        self.flat_groups = [self._shapes(group) for group in as_list(self.root.get("param_shapes"))]
        self.trained = {name: shape for group in self.flat_groups for name, shape in group.items()}
        self.buffers = {n for n in as_list(self.root.get("buffer_names")) if type(n) is str}
        self.module = self._module()
        self.aliases = self._aliases()

    def checkpoint(self, gathered: Gathered, is_universal: bool) -> Checkpoint:
        entries = list(self._entries(gathered))
        step = plain(gathered.step, self.source.reader)
        step = int(step) if is_step(step) else None
        values = {key: value for key, value in as_dict(self.root).items() if key not in _STRUCTURE}
        if step is not None:
            values[STEP] = step
        taken = {entry.name for entry in entries}
        entries += (value_entry((key,), value) for key, value in values.items() if key not in taken)
        groups = tuple(_group(*group, self.source.reader) for group in gathered.groups)
        scaler = {key: gathered.saved[key] for key in _SCALER_KEYS if key in gathered.saved}
        version = self.root.get("ds_version")
        return self.source_files.checkpoint(
            entries,
            Nesting(flat_optimizer=""),
            ranks=1 if is_universal else self.ranks,
            writer=f"DeepSpeed {version:.30}" if type(version) is str else None,
            layout=None if is_universal else self._layout(),
            is_in_model_order=self._lists_all(entries),
            why_unnamed=gathered.unnamed,
            native=Origin(OptimizerInfo(step, groups), scaler, self._stage(is_universal)),
        ).with_model(buffers=set(map(strip_wrappers, self.buffers)))

    def _entries(self, gathered: Gathered) -> Iterator[Entry]:
        for name, (tensor, shards) in self._weights(gathered.masters).items():
            yield Entry(strip_wrappers(name), Kind.WEIGHT, tensor, shards, Place(name, (name,)))
        if gathered.unnamed:
            yield Entry("optimizer", Kind.OPTIMIZER, Tree(None))
            return
        for (name, slot), (tensor, shards) in gathered.slots.items():
            own = strip_wrappers(name)
            yield Entry(f"{own}.{slot}", Kind.OPTIMIZER, tensor, shards, None, own, slot)

    def _lists_all(self, entries: Iterable[Entry]) -> bool:
        """Whether the first file's state dict has every weight, and so gives their order."""
        listed = {name for name, (_, file) in self.module.items() if file == self.file}
        keys = {entry.place.key for entry in entries if entry.kind is Kind.WEIGHT and entry.place}
        return keys - self.aliases.keys() <= listed

    def _stage(self, is_universal: bool) -> int | None:
        if self.is_partitioned:
            return 3
        if is_universal:
            return None if rank_states(0) in self.source.listing else 2
        return 2 if self.flat_groups else None

    def _layout(self) -> str | None:
        stage = as_dict(self.config.get("zero_optimization")).get("stage")
        return f"ZeRO stage {stage}, dp={self.ranks}" if type(stage) is int else None

    def _shapes(self, value: Any) -> dict[str, Shape]:
        if not all(map(is_shape, as_dict(value).values())):
            raise CheckpointError(
                f"{self.path} is damaged: a parameter's shape is no list of sizes."
            )
        return {name: tuple(shape) for name, shape in as_dict(value).items()}

    def _module(self) -> dict[str, tuple[Node, str]]:
        """Find each tensor and its file. Experts have files of their own, under global numbers."""
        files = {self.file: self.root.get("module")}
        for name in self.source.matching(_EXPERT_FILES):
            files[name] = self.source_files.parsed(name, load_dict)
        return {n: (t, file) for file, state in files.items() for n, t in tensors_in(state).items()}

    def _aliases(self) -> dict[str, str]:
        """Map each further name of a tied weight to its first."""
        if isinstance(recorded := self.root.get("shared_params"), dict):
            return {name: first for name, first in as_dict(recorded).items() if type(first) is str}
        places = {n: _place(tensor) for n, (tensor, _) in self.module.items() if tensor.nbytes}
        firsts: dict[object, str] = {}
        aliases = {}
        for name in sorted(places, key=lambda name: name not in self.trained):
            first = firsts.setdefault(places[name], name)
            if name != first and name not in self.trained:
                aliases[name] = first
        return aliases

    def _weights(self, masters: Mapping[str, Sharded]) -> dict[str, Sharded]:
        found = dict(self._frozen()) if self.is_partitioned else {}
        found |= masters
        for name, (tensor, file) in self.module.items():
            if name not in found and name not in self.aliases:
                if self.is_partitioned and tensor.shape == (0,) and name not in self.buffers:
                    reason = f"{self.path} names parameters whose values are in no file."
                    self.source_files.damage("parameters", reason, name)
                found[name] = tensor, sole_shard(file, tensor)
        found |= {name: found[first] for name, first in self.aliases.items() if first in found}
        return {name: found[name] for name in (*self.module, *found) if name in found}

    def _frozen(self) -> Iterator[tuple[str, Sharded]]:
        shapes = self._shapes(self.root.get("frozen_param_shapes"))
        fragments = list(self._fragments())
        partitions = cut_each([prod(shape) for shape in shapes.values()], self.ranks)
        for (name, shape), pieces in zip(shapes.items(), partitions.pieces, strict=True):
            shards = []
            for rank, _, run in pieces:
                if fragment := fragments[rank].get(name):
                    flat = ops.reshape(fragment, (fragment.box.volume,))
                    shards.append(flat_shard(shape, rank_states(rank), rank, flat, 0, run))
            if shards:
                tensor = self.source_files.tensor(name, shards[0].data.dtype, shape, shards)
                yield name, (tensor, shards)

    def _fragments(self) -> Iterator[dict[str, Node]]:
        for rank in range(self.ranks):
            root = self.source_files.parsed(rank_states(rank), load_dict) if rank else self.root
            steps = [own.get("global_steps") for own in (root or self.root, self.root)]
            if steps[0] != steps[1] and all(type(step) is int for step in steps):
                self.source_files.mixed_saves(rank_states(rank), steps[0], self.file, steps[1])
            yield tensors_in((root or {}).get("frozen_param_fragments"))


def _group(saved: Any, names: Sequence[str], reader: Reader) -> Group:
    settings = {k: plain(value, reader) for k, value in as_dict(saved).items() if k != "params"}
    if isinstance(settings.get("betas"), list):
        settings["betas"] = tuple(settings["betas"])
    return Group(settings, tuple(map(strip_wrappers, names)))


def _place(tensor: Node) -> object:
    return getattr(tensor, "span", None), getattr(tensor, "offset", None), tensor.shape


def _refuse_unsupported_files(source: Source) -> None:
    for pattern, variant in _UNSUPPORTED_FILES.items():
        if source.matching(pattern):
            raise _unsupported(source, variant)
    if "offloaded_tensors" in source.listing:
        raise _unsupported(source, "NVMe offload")


def _unsupported(source: Source, variant: str) -> CheckpointError:
    return CheckpointError(
        f"{source.folder} was saved by DeepSpeed with {variant}, which reshard does not read. "
        "Load it in DeepSpeed and save it without that."
    )
