"""What a DeepSpeed checkpoint tells of the run that saved it."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from reshard._containers.pickles.inert import Record
from reshard._core.checkpoint import Checkpoint
from reshard._core.deferring import Regex
from reshard._core.dtypes import BFLOAT16, CASTABLE, FLOAT16, FLOAT32, DType
from reshard._core.errors import CheckpointError
from reshard._formats.common.keys import strip_wrappers
from reshard._formats.deepspeed.files import WHOLE_STATES
from reshard._formats.deepspeed.model_states import Origin, rank_states
from reshard._formats.deepspeed.native.experts import Experts
from reshard._formats.deepspeed.values import as_dict, as_list, load_dict, tensors_in
from reshard._storage import files
from reshard._storage.reader import Reader

_FIRST_OPTIMIZER = Regex(r"\w*zero_pp_rank_0_mp_rank_00_optim_states\.pt")
_UNIVERSAL_OPTIMIZER = "zero/optimizer_state.pt"


class Run:
    """The settings in a checkpoint's first files. Its `Checkpoint` need not have kept them."""

    def __init__(self, checkpoint: Checkpoint, origin: Origin, reader: Reader) -> None:
        self.origin, self.folder, self._reader = origin, checkpoint.folder, reader
        self._checkpoint, names = checkpoint, checkpoint.source.files
        self.is_universal = _UNIVERSAL_OPTIMIZER in names
        self.has_rank_states = WHOLE_STATES not in names
        self.root = self.load(rank_states(0) if self.has_rank_states else WHOLE_STATES)
        self.config = as_dict(self.root.get("ds_config"))
        """Empty if the run was given the path of its config, which DeepSpeed then saves."""
        self.module = {strip_wrappers(k): t for k, t in tensors_in(self.root.get("module")).items()}
        self.flat_groups = [
            [strip_wrappers(key) for key in as_dict(shapes)]
            for shapes in as_list(self.root.get("param_shapes"))
        ]
        self.ranks: int = self.root["dp_world_size"]
        self.saved = as_dict(self.root.get("optimizer"))
        """The state dict of DeepSpeed's wrapper around the first rank's optimizer."""
        with suppress(CheckpointError):  # --like may have lost its data.
            if self.is_universal:
                self.saved = self.load(_UNIVERSAL_OPTIMIZER)
            elif first := next(filter(_FIRST_OPTIMIZER.fullmatch, names), None):
                self.saved = as_dict(self.load(first).get("optimizer_state_dict"))

    def load(self, name: str) -> dict[Any, Any]:
        return load_dict(self._reader.open(files.join(self.folder, name)))

    @cached_property
    def stage(self) -> int | None:
        """None for a Universal Checkpoint that was made from another framework's files."""
        saved = self.saved.get("zero_stage")
        stated = as_dict(self.config.get("zero_optimization")).get("stage")
        for stage in (*(saved.args if isinstance(saved, Record) else [saved]), stated):
            if type(stage) is int and 0 <= stage <= 3:
                return stage
        if "ds_config" not in self.root:
            return None
        if self.has_rank_states:
            return 3
        return 1 if self.flat_groups else 0

    @cached_property
    def dtype(self) -> DType:
        """The precision in which it trained."""
        if self.config:
            return config_dtype(self.config)
        trained = {name for group in self.flat_groups for name in group} or self.module
        dtypes = {self.module[name].dtype for name in trained if name in self.module} & CASTABLE
        return next((dtype for dtype in (BFLOAT16, FLOAT16) if dtype in dtypes), FLOAT32)

    @property
    def is_pipeline(self) -> bool:
        return self.origin.is_pipeline or self.root.get("module") is None

    @property
    def is_model_parallel(self) -> bool:
        return self.is_pipeline or self.root.get("mp_world_size", 1) != 1

    @property
    def has_neighbours_share_experts(self) -> bool:
        """Whether the first block of experts lay on other ranks than every EP-th, as is usual."""
        ep, weights = self.origin.mesh.ep, self._checkpoint.weight_shapes()
        experts = Experts(weights)
        first = (name for name in experts.in_block(weights, 0, ep) if name in experts)
        return any(s.rank % ep for name in first for s in self._checkpoint.entries[name].shards)

    @property
    def is_elastic(self) -> bool:
        """Whether its optimizer state is in the form that has no hyperparameters."""
        return isinstance(self.saved.get("base_optimizer_state"), list)


def run_of(checkpoint: Checkpoint | None, reader: Reader) -> Run | None:
    origin = checkpoint.native(Origin) if checkpoint else None
    return Run(checkpoint, origin, reader) if checkpoint and origin else None


def config_dtype(config: Mapping[str, Any]) -> DType:
    sections = {"fp16": FLOAT16, "bf16": BFLOAT16, "bfloat16": BFLOAT16}
    switches = {
        dtype: as_dict(config.get(key)).get("enabled")
        for key, dtype in sections.items()
        if key in config
    }
    return next((dtype for dtype, is_on in switches.items() if is_on in (True, "true")), FLOAT32)
