"""The model_states files, which both formats have: all that the optimizer does not hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape, is_shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.optimizer import OptimizerInfo
from reshard._core.shards import Shard, sole_shard
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.deepspeed.values import SavedGroup, as_dict, as_list, load_dict, tensors_in
from reshard._layout.flat import cut_each
from reshard._layout.mesh import Mesh
from reshard._storage.reader import Reader

SIZES_KEY = "checkpoint_parallel_dimensions"
MOST_RANKS = 100_000
Sharded = tuple[Node, Sequence[Shard]]
Module = dict[str, tuple[Node, str]]
"""The tensors of a state dict, each with its file."""


class Slicing(NamedTuple):
    """How tensor-parallel ranks share a weight, in the terms of a Universal Checkpoint."""

    axis: int
    parts: tuple[int, ...] = ()
    """The lengths in a fused weight. Each rank has its share of every part."""
    vocabulary: int | None = None
    """The rows that are no padding, if the weight has a row for each token."""


class Origin(NamedTuple):
    optimizer: OptimizerInfo
    scaler: Mapping[str, Any]
    stage: int | None
    """The ZeRO stage that loads these files, with 2 for 1 as well. None: stage 0, or any."""
    mesh: Mesh = Mesh()
    """The sizes of the job that saved it, with the data-parallel ranks as `fsdp`."""
    slicings: Mapping[Node, Slicing] = {}
    """By node, so that each follows its weight through a rename."""
    hidden: Mapping[str, Any] = {}
    """The client state that has no entry, since the optimizer's `step` has taken its name."""
    keyless: Sequence[str] = ()
    """The weights of a pipeline's tied module, if the files lack the key that names it."""
    is_pipeline: bool = False
    """Whether the files show it. An `nn.Sequential` has numbers for names too."""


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
    is_flat: bool = False
    """Whether the files give only the length of each tensor, and not its shape."""
    ep: int = 1
    file: str = ""
    """The file that has the step."""


def whole_states(model_rank: int) -> str:
    return f"mp_rank_{model_rank:02d}_model_states.pt"


def rank_states(rank: int, model_rank: int = 0) -> str:
    return f"zero_pp_rank_{rank}_{whole_states(model_rank)}"


def flat_shard(shape: Shape, file: str, rank: int, flat: Node, at: int, run: range) -> Shard:
    """Return the shard with the elements `run` of a tensor, which start at `at` in `flat`."""
    start = min(at, flat.shape[0])
    data = ops.narrow(flat, 0, start, min(len(run), flat.shape[0] - start))
    return Shard(Box.whole(shape), file, rank, data, run)


class ModelStates:
    """The model_states file of one model-parallel rank: a stage, a tensor rank, or both.

    Each data-parallel rank has its own if `is_partitioned`, as in stage 3. This is the first.
    """

    def __init__(
        self, source_files: SourceFiles, is_partitioned: bool, model_rank: int, root: dict[Any, Any]
    ) -> None:
        self.source_files, self.source = source_files, source_files.source
        self.is_partitioned, self.model_rank, self.root = is_partitioned, model_rank, root
        self.file = rank_states(0, model_rank) if is_partitioned else whole_states(model_rank)
        self.path = self.source.path(self.file)
        if self.root.get("ds_autoep_layers") or self.root.get("autoep_layers"):
            raise unsupported(self.source, "AutoEP")
        self.ranks: int = self.root.get("dp_world_size", 0)
        if type(self.ranks) is not int or not 0 < self.ranks <= MOST_RANKS:
            raise CheckpointError(f"{self.path} does not say how many ranks saved it.")
        self.config = as_dict(self.root.get("ds_config"))
        self.flat_groups = [self._shapes(group) for group in as_list(self.root.get("param_shapes"))]
        self.trained = {name: shape for group in self.flat_groups for name, shape in group.items()}
        self.buffers = {n for n in as_list(self.root.get("buffer_names")) if type(n) is str}
        self.module = self._module()
        self.aliases = self._aliases()

    def weights(self, masters: Mapping[str, Sharded]) -> dict[str, Sharded]:
        """Take the best copy of each weight, under its first name alone."""
        found = dict(self._frozen()) if self.is_partitioned else {}
        found |= masters
        for name, (tensor, file) in self.module.items():
            if name not in found and name not in self.aliases:
                if self.is_partitioned and tensor.shape == (0,) and name not in self.buffers:
                    reason = f"{self.path} names parameters whose values are in no file."
                    self.source_files.damage("parameters", reason, name)
                found[name] = tensor, sole_shard(file, tensor)
        return found

    def require_same_step(self, file: str, root: Mapping[Any, Any]) -> None:
        steps = [own.get("global_steps") for own in (root, self.root)]
        if steps[0] != steps[1] and all(type(step) is int for step in steps):
            self.source_files.mixed_saves(file, steps[0], self.file, steps[1])

    def _shapes(self, value: Any) -> dict[str, Shape]:
        if not all(map(is_shape, as_dict(value).values())):
            raise CheckpointError(
                f"{self.path} is damaged: a parameter's shape is no list of sizes."
            )
        return {name: tuple(shape) for name, shape in as_dict(value).items()}

    def _module(self) -> Module:
        """Find each tensor and its file. Experts have files of their own, under global numbers."""
        files = {self.file: self.root.get("module")}
        for name in self.source.matching(
            rf"(layer_\d+_)?expert_\d+_{whole_states(self.model_rank)}"
        ):
            files[name] = self.source_files.parsed(name, load_dict)
        for state in files.values():
            self.source_files.note_unreadable(state)
        return {n: (t, file) for file, state in files.items() for n, t in tensors_in(state).items()}

    def _aliases(self) -> dict[str, str]:
        """Map each further name of a tied weight to its first.

        `shared_params` lacks a module that has two names in one parent. Its storage shows it.
        """
        saved = as_dict(self.root.get("shared_params"))
        recorded = {name: first for name, first in saved.items() if type(first) is str}
        places = {n: _place(tensor) for n, (tensor, _) in self.module.items() if tensor.nbytes}
        firsts: dict[object, str] = {}
        aliases = {}
        for name in sorted(places, key=lambda name: (name not in self.trained, name in recorded)):
            first = firsts.setdefault(places[name], name)
            if name != first and name not in self.trained:
                aliases[name] = first
        return recorded | {name: first for name, first in aliases.items() if name not in recorded}

    def _frozen(self) -> Iterator[tuple[str, Sharded]]:
        shapes = self._shapes(self.root.get("frozen_param_shapes"))
        fragments = list(self._fragments())
        partitions = cut_each([prod(shape) for shape in shapes.values()], self.ranks)
        for (name, shape), pieces in zip(shapes.items(), partitions.pieces, strict=True):
            shards = []
            for rank, _, run in pieces:
                if fragment := fragments[rank].get(name):
                    flat = ops.reshape(fragment, (fragment.box.volume,))
                    file = rank_states(rank, self.model_rank)
                    shards.append(flat_shard(shape, file, rank, flat, 0, run))
            if shards:
                tensor = self.source_files.tensor(name, shards[0].data.dtype, shape, shards)
                yield name, (tensor, shards)

    def _fragments(self) -> Iterator[dict[str, Node]]:
        for rank in range(self.ranks):
            file = rank_states(rank, self.model_rank)
            root = (self.source_files.parsed(file, load_dict) if rank else self.root) or {}
            self.require_same_step(file, root)
            yield tensors_in(root.get("frozen_param_fragments"))


def _place(tensor: Node) -> object:
    return getattr(tensor, "span", None), getattr(tensor, "offset", None), tensor.shape


def unsupported(source: Source, variant: str) -> CheckpointError:
    return CheckpointError(
        f"{source.folder} was saved by DeepSpeed with {variant}, which reshard does not read. "
        "Load it in DeepSpeed and save it without that."
    )


def read_optimizer(checkpoint: Checkpoint, reader: Reader) -> OptimizerInfo:
    origin = checkpoint.native(Origin)
    return origin.optimizer if origin else OptimizerInfo(None)
