"""The model_states files, which both formats have: all that the optimizer does not hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_torch
from reshard._core import ops
from reshard._core.box import Box, Shape, is_shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting, Place, Tree
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.optimizer import STEP, Group, OptimizerInfo
from reshard._core.shards import Shard, sole_shard
from reshard._core.spans import Window
from reshard._formats.common.keys import unwrapped
from reshard._formats.common.scalars import is_step, plain
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._storage.reader import Reader

WHOLE_STATES = "mp_rank_00_model_states.pt"
MODEL_STATES = r"(zero_pp_rank_\d+_|layer_\d+_expert_\d+_|expert_\d+_)?mp_rank_\d+_model_states\.pt"
STRUCTURE = (
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params"),
    *("frozen_param_shapes", "frozen_param_fragments", "num_experts"),
)
"""The keys that describe tensors. The others are the run's own values."""
SCALER_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")

_EXPERT_FILES = r"(layer_\d+_)?expert_\d+_mp_rank_00_model_states\.pt"
_UNSUPPORTED_FILES = {
    r".*mp_rank_(?!00_)\d+_\w+\.pt": "tensor parallelism, whose axes it does not record",
    r"layer_\d+-model_.*states\.pt": "pipeline parallelism",
}
_MOST_RANKS = 100_000


class Origin(NamedTuple):
    training: OptimizerInfo
    scaler: Mapping[str, Any]


class Gathered(NamedTuple):
    """What a reader found in the optimizer's files. Names are as stored."""

    masters: Mapping[str, tuple[Node, Sequence[Shard]]]
    slots: Mapping[tuple[str, str], tuple[Node, Sequence[Shard]]]
    step: Any = None
    groups: Sequence[tuple[Any, Sequence[str]]] = ()
    scaler: Mapping[str, Any] = {}
    unnamed: str | None = None
    """Why there is optimizer state that cannot be read, if there is."""


def saved_dict(window: Window) -> dict[Any, Any]:
    root = load_torch(window)
    if not isinstance(root, dict):
        raise CheckpointError(f"{window.span.file} is not a DeepSpeed file: it holds no dict.")
    return root


def rank_states(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{WHOLE_STATES}"


def table(value: Any) -> dict[str, Any]:
    """The part of an untrusted value that is a dict by name."""
    return {k: v for k, v in value.items() if type(k) is str} if isinstance(value, dict) else {}


def shapes_in(value: Any, where: str) -> dict[str, Shape]:
    if not all(map(is_shape, table(value).values())):
        raise CheckpointError(f"{where} is damaged: a parameter's shape is no list of sizes.")
    return {name: tuple(shape) for name, shape in table(value).items()}


def flat_shard(shape: Shape, file: str, rank: int, flat: Node, at: int, run: range) -> Shard:
    """The elements `run` of a tensor, which start at `at` in a rank's flat one."""
    start = min(at, flat.shape[0])
    data = ops.narrow(flat, 0, start, min(len(run), flat.shape[0] - start))
    return Shard(Box.whole(shape), file, rank, data, run)


def piece_of(count: int, ranks: int, rank: int) -> range:
    """Stage 3 cuts each parameter into equal pieces, the last ones padded."""
    step = -(-count // ranks)
    return range(count)[rank * step : (rank + 1) * step]


class ModelStates:
    def __init__(self, source_files: SourceFiles, is_partitioned: bool) -> None:
        """`is_partitioned`: whether each rank has its own file, as in stage 3."""
        self.source_files, self.is_partitioned = source_files, is_partitioned
        _refuse_unsupported_files(source_files.source)
        self.file = rank_states(0) if is_partitioned else WHOLE_STATES
        self.path = source_files.source.path(self.file)
        self.root = saved_dict(source_files.index(self.file))
        if self.root.get("ds_autoep_layers") or self.root.get("autoep_layers"):
            raise _unsupported(source_files.source, "AutoEP")
        if self.root.get("mp_world_size", 1) != 1:
            raise _unsupported(source_files.source, "tensor or pipeline parallelism")
        ranks = self.root.get("dp_world_size")
        if type(ranks) is not int or not 0 < ranks <= _MOST_RANKS:
            raise CheckpointError(f"{self.path} does not say how many ranks saved it.")
        self.ranks = ranks
        listed = self.root.get("param_shapes")
        self.flat_groups = (
            [shapes_in(g, self.path) for g in listed] if isinstance(listed, list) else []
        )
        buffers = self.root.get("buffer_names")
        self.buffers = (
            {n for n in buffers if type(n) is str} if isinstance(buffers, list) else set()
        )
        self.module = self._module()
        self.aliases = self._aliases()

    def checkpoint(self, gathered: Gathered, is_universal: bool) -> Checkpoint:
        reader = self.source_files.source.reader
        weights = self._weights(gathered.masters)
        entries = [
            Entry(unwrapped(name), Kind.WEIGHT, tensor, shards, Place(name, (name,)))
            for name, (tensor, shards) in weights.items()
        ]
        for (name, slot), (tensor, shards) in gathered.slots.items():
            own = unwrapped(name)
            entries.append(Entry(f"{own}.{slot}", Kind.OPTIMIZER, tensor, shards, None, own, slot))
        if gathered.unnamed:
            entries.append(Entry("optimizer", Kind.OPTIMIZER, Tree(None)))
        step = plain(gathered.step, reader)
        step = int(step) if is_step(step) else None
        values = {key: value for key, value in table(self.root).items() if key not in STRUCTURE}
        values |= {} if step is None else {STEP: step}
        taken = {entry.name for entry in entries}
        entries += [
            Entry(k, Kind.OTHER, Tree(v), place=Place(k, (k,)))
            for k, v in values.items()
            if k not in taken
        ]
        groups = tuple(
            Group(_settings(saved, reader), tuple(map(unwrapped, names)))
            for saved, names in gathered.groups
        )
        version = self.root.get("ds_version")
        stage = table(table(self.root.get("ds_config")).get("zero_optimization")).get("stage")
        is_zero = not is_universal and type(stage) is int
        return self.source_files.checkpoint(
            entries,
            Nesting(flat_optimizer=""),
            ranks=1 if is_universal else self.ranks,
            writer=f"DeepSpeed {version:.30}" if type(version) is str else None,
            layout=f"ZeRO stage {stage}, dp={self.ranks}" if is_zero else None,
            why_unnamed=gathered.unnamed,
            native=Origin(OptimizerInfo(step, groups), gathered.scaler),
        ).with_model(buffers=set(map(unwrapped, self.buffers)))

    def _module(self) -> dict[str, tuple[Node, str]]:
        """Each tensor with its file. Experts have files of their own, under global numbers."""
        files = {self.file: self.root.get("module")}
        for name in self.source_files.source.matching(_EXPERT_FILES):
            files[name] = self.source_files.parsed(name, saved_dict)
        return {
            name: (value.node, file)
            for file, state in files.items()
            for name, value in table(state).items()
            if isinstance(value, Tensor)
        }

    def _aliases(self) -> dict[str, str]:
        if isinstance(self.root.get("shared_params"), dict):
            return {k: v for k, v in table(self.root["shared_params"]).items() if type(v) is str}
        trained = {name for group in self.flat_groups for name in group}
        places = {
            name: _place(tensor) for name, (tensor, _) in self.module.items() if tensor.nbytes
        }
        firsts: dict[object, str] = {}
        for name in sorted(places, key=lambda name: name not in trained):
            firsts.setdefault(places[name], name)
        return {n: firsts[at] for n, at in places.items() if n not in trained and n != firsts[at]}

    def _weights(
        self, masters: Mapping[str, tuple[Node, Sequence[Shard]]]
    ) -> dict[str, tuple[Node, Sequence[Shard]]]:
        found = {**dict(self._frozen()), **masters}
        for name, (tensor, file) in self.module.items():
            if name not in found and name not in self.aliases:
                if self.is_partitioned and tensor.shape == (0,) and name not in self.buffers:
                    reason = f"{self.path} names parameters whose values are in no file."
                    self.source_files.damage("parameters", reason, name)
                found[name] = tensor, sole_shard(file, tensor)
        found |= {name: found[first] for name, first in self.aliases.items() if first in found}
        return {name: found[name] for name in (*self.module, *found) if name in found}

    def _frozen(self) -> Iterator[tuple[str, tuple[Node, Sequence[Shard]]]]:
        if not self.is_partitioned:
            return
        shapes = shapes_in(self.root.get("frozen_param_shapes"), self.path)
        fragments = list(self._fragments())
        for name, shape in shapes.items():
            count = Box.whole(shape).volume
            shards = [
                flat_shard(
                    shape,
                    rank_states(rank),
                    rank,
                    ops.reshape(piece.node, (piece.node.box.volume,)),
                    0,
                    run,
                )
                for rank, own in enumerate(fragments)
                if isinstance(piece := own.get(name), Tensor)
                and (run := piece_of(count, self.ranks, rank))
            ]
            if shards:
                yield (
                    name,
                    (self.source_files.tensor(name, shards[0].data.dtype, shape, shards), shards),
                )

    def _fragments(self) -> Iterable[dict[str, Any]]:
        for rank in range(self.ranks):
            root = self.source_files.parsed(rank_states(rank), saved_dict) if rank else self.root
            steps = [own.get("global_steps") for own in (root or self.root, self.root)]
            if steps[0] != steps[1] and all(type(step) is int for step in steps):
                self.source_files.mixed_saves(rank_states(rank), steps[0], self.file, steps[1])
            yield table((root or {}).get("frozen_param_fragments"))


def _settings(group: Any, reader: Reader) -> dict[str, Any]:
    settings = {k: plain(value, reader) for k, value in table(group).items() if k != "params"}
    if isinstance(settings.get("betas"), list):
        settings["betas"] = tuple(settings["betas"])
    return settings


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
