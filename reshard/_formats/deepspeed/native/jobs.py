"""The job that is to load DeepSpeed's own files. They fit no job of other settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, DType
from reshard._core.errors import UsageError
from reshard._formats.contract import Target
from reshard._formats.deepspeed.native.runs import Run, config_dtype, run_of
from reshard._formats.deepspeed.values import as_dict, as_list

USUAL_STAGE = 2
"""Its files also load at stage 1."""
DATA_FIRST = "use_data_before_expert_parallelism"
_SUB_GROUP_SIZE = 10**9
_ALIGNMENT_BYTES = 16
_MODEL_PARALLEL_SECTIONS = ("tensor_parallel", "pipeline")


@dataclass(frozen=True)
class Job:
    stage: int
    ranks: int
    dtype: DType
    config: Mapping[str, Any]
    """Its ds_config, as far as that is known."""
    source: Run | None
    template: Run | None
    """The run whose script it is: that of --like, or else the source's."""

    @property
    def zero(self) -> Mapping[str, Any]:
        return as_dict(self.config.get("zero_optimization"))

    @property
    def has_bf16_optimizer(self) -> bool:
        """Whether the class `BF16_Optimizer` stands in for ZeRO 1. It heeds none of its options."""
        accumulates = as_dict(self.config.get("data_types")).get("grad_accum_dtype") == "fp32"
        device = as_dict(self.zero.get("offload_optimizer")).get("device", "none")
        is_offloaded = device != "none" or self.zero.get("cpu_offload")
        return self.stage == 1 and self.dtype == BFLOAT16 and accumulates and not is_offloaded

    def uses(self, option: str) -> bool:
        """Whether an option of ZeRO 1 and 2 is in effect."""
        return self.stage in (1, 2) and not self.has_bf16_optimizer and bool(self.zero.get(option))

    @property
    def alignment(self) -> int:
        """The multiple of elements on which each parameter starts in its flat group."""
        return _ALIGNMENT_BYTES // self.dtype.itemsize if self.uses("parameter_alignment") else 1

    @property
    def sub_group_size(self) -> int:
        size = self.zero.get("sub_group_size")
        return int(size) if isinstance(size, int | float) and 0 <= size < 2**63 else _SUB_GROUP_SIZE


def job_for(checkpoint: Checkpoint, target: Target) -> Job:
    source = run_of(checkpoint, target.reader)
    template = run_of(target.like, target.reader) or source
    if template and template.stage is None:
        template = None
    stage = target.zero_stage
    if stage is None:
        stage = (template.stage or 0) if template else USUAL_STAGE
    ranks = template.ranks if template and not template.is_universal else 1
    if target.mesh and "fsdp" in target.given_axes:
        ranks = target.mesh.fsdp
    stored = checkpoint.log.traits.get("precision", (FLOAT32.name,))[0]
    dtype = target.dtype or (template.dtype if template else DTYPES[stored])
    if dtype not in (FLOAT32, BFLOAT16, FLOAT16):
        raise UsageError(f"DeepSpeed trains in fp32, bf16 or fp16, and not in {dtype}.")
    config = _changed(_config_of(template) if template else {}, stage, dtype)
    return Job(stage, ranks, dtype, config, source, template)


def saving_job(run: Run) -> Job:
    """Describe the job that saved a checkpoint."""
    return Job(run.stage or 0, run.ranks, run.dtype, _config_of(run), run, run)


def dealt(items: Sequence[Any], ranks: int) -> list[Any]:
    """Reorder as `round_robin_gradients` does: one to each rank in turn, then rank after rank."""
    return [item for rank in range(min(ranks, len(items))) for item in items[rank::ranks]]


def _config_of(run: Run) -> Mapping[str, Any]:
    if run.config:
        return run.config
    order = {DATA_FIRST: True} if run.has_neighbours_share_experts else {}
    return {"zero_optimization": dict(_options_seen(run)), **order}


def _options_seen(run: Run) -> Iterator[tuple[str, bool]]:
    """Tell from the layout which options shaped it, where the config itself was not saved."""
    if any(map(any, map(as_list, as_list(run.saved.get("param_alignment_paddings"))))):
        yield "parameter_alignment", True
    if round_robin_seen(run):
        yield "round_robin_gradients", True


def round_robin_seen(run: Run) -> bool | None:
    """Tell it from the order of the groups. None if they would be the same either way."""
    places = {name: at for at, name in enumerate(run.module)}
    orders = [[places[name] for name in group if name in places] for group in run.flat_groups]
    telling = [own for own in orders if 1 < run.ranks < len(own) and run.stage in (1, 2)]
    if any(own == dealt(sorted(own), run.ranks) for own in telling):
        return True
    return False if any(own == sorted(own) for own in telling) else None


def _changed(config: Mapping[str, Any], stage: int, dtype: DType) -> dict[str, Any]:
    result = {key: value for key, value in config.items() if key not in _MODEL_PARALLEL_SECTIONS}
    result["zero_optimization"] = {**as_dict(config.get("zero_optimization")), "stage": stage}
    if config_dtype(config) != dtype:
        result.pop("bfloat16", None)
        for key, own in (("fp16", FLOAT16), ("bf16", BFLOAT16)):
            result[key] = {**as_dict(config.get(key)), "enabled": own == dtype}
    return result
