"""Writing the files that DeepSpeed saves itself, for one stage and number of ranks."""

from collections.abc import Iterator, Sequence
from typing import Any

from reshard._containers.pickles.inert import Ordered, Size, Tensor
from reshard._containers.torch_save import torch_file
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import BFLOAT16, FLOAT16, DType
from reshard._core.errors import some_of
from reshard._core.graph import Node
from reshard._core.grouping import group_by
from reshard._core.optimizer import OptimizerInfo
from reshard._core.output import OutputFile
from reshard._formats.common.remarks import append_remarks
from reshard._formats.contract import Target, Written
from reshard._formats.deepspeed.files import WHOLE_STATES
from reshard._formats.deepspeed.model_states import rank_states
from reshard._formats.deepspeed.native import run_state
from reshard._formats.deepspeed.native.experts import Experts, ep_of
from reshard._formats.deepspeed.native.flats import flat_groups
from reshard._formats.deepspeed.native.jobs import Job, job_for
from reshard._formats.deepspeed.native.optimizer import Optimizer
from reshard._formats.deepspeed.native.weights import Weights
from reshard._formats.deepspeed.values import as_dict
from reshard._storage import files

MARKER = "latest"


def write(checkpoint: Checkpoint, target: Target) -> Written:
    """Describe the tag folder and `latest`. `fit_to_script` has settled the groups."""
    job = job_for(checkpoint, target)
    checkpoint = run_state.without_foreign_values(checkpoint, job)
    checkpoint = run_state.note_rank_values(checkpoint, job)
    save = _Save(checkpoint, target, job)
    tag = _tag(checkpoint, job, save.values["global_steps"])
    first, *others = save.model_files()
    outputs = [
        *(file.within(tag) for file in (*save.optimizer_files(), *save.expert_files(), *others)),
        append_remarks(first, target.remarks).within(tag),
        OutputFile(MARKER, tag.encode(), commits=True),
    ]
    return Written(outputs, save.describe_loading(), tag)


def _tag(checkpoint: Checkpoint, job: Job, steps: Any) -> str:
    """Keep the name that the source's `latest` would give, since a script may pass its own tag."""
    marker = files.join(files.parent(checkpoint.folder), MARKER)
    name = files.basename(files.absolute(checkpoint.folder))
    is_native = job.source is not None and not job.source.is_universal
    if is_native and name.strip() == name and files.exists(marker):  # DeepSpeed strips `latest`.
        return name
    return f"global_step{steps if type(steps) is int else 0}"


class _Save:
    def __init__(self, checkpoint: Checkpoint, target: Target, job: Job) -> None:
        self._checkpoint, self._job = checkpoint, job
        self._info = info = checkpoint.optimizer or OptimizerInfo(None)
        self._weights = weights = Weights(checkpoint, target.like)
        self._experts = Experts(weights.tensors)
        self._ep = max((ep_of(group) or 1 for group in info.groups), default=1)
        trained = weights.trained(info.groups)
        self._dtypes = {name: self._live_dtype(name) for name in trained}
        self._frozen = [name for name in weights.parameters if name not in self._dtypes]
        if target.dtype:  # It is the precision of training, and rounds no master.
            weights.tensors |= {name: ops.uncast(weights.tensors[name]) for name in trained}
        self._optimizer = Optimizer(weights, trained, info, job)
        sizes = {name: weights.sizes[name] for name in trained}
        self._flats = list(flat_groups(info.groups, sizes, self._dtypes, job)) if job.stage else []
        self._live = self._live_tensors()
        self.values = run_state.run_values(checkpoint, job)

    def _live_tensors(self) -> dict[str, Node]:
        """Give the weights as the model holds them, with one node for tied ones."""
        weights = self._weights
        live = {name: weights.in_dtype(name, dtype) for name, dtype in self._dtypes.items()}
        return {n: live.get(weights.tied.get(n, n), own) for n, own in weights.tensors.items()}

    def _live_dtype(self, name: str) -> DType:
        """Only stage 3 trains weights of several dtypes."""
        job, run = self._job, self._job.template
        if run and run.stage == job.stage == 3 and run.dtype == job.dtype and name in run.module:
            return run.module[name].dtype
        return job.dtype

    def optimizer_files(self) -> Iterator[OutputFile]:
        job, version = self._job, self.values["ds_version"]
        prefix = "bf16_" if job.dtype == BFLOAT16 else ""
        for rank in range(job.ranks if self._flats else 0):
            state = self._optimizer.of_rank(rank, self._flats, version)
            root = {"optimizer_state_dict": state, "ds_config": job.config, "ds_version": version}
            yield torch_file(f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", root)
        if job.stage == 0 and self._experts.counts and self._info.groups:
            for block in range(self._ep):
                root = {"optimizer": self._optimizer.unpartitioned(block)}
                yield torch_file(f"expp_rank_{block}_mp_rank_00_optim_states.pt", root)

    def expert_files(self) -> Iterator[OutputFile]:
        experts, layers = self._experts, {layer: at for at, layer in enumerate(self._layers())}
        names = (name for name in self._weights.tensors if name in experts)
        for (layer, number), own in group_by(names, experts.owner).items():
            root = {self._weights.keys[name]: Tensor(self._live[name], name=name) for name in own}
            yield torch_file(f"layer_{layers[layer]}_expert_{number}_{WHOLE_STATES}", root)

    def _layers(self) -> list[str]:
        """List the MoE layers in the model's order, by which their files are numbered."""
        run = self._job.template
        listed = run.module if run and not run.is_universal else ()
        return self._experts.layers_in_order([*listed, *self._dtypes, *self._weights.tensors])

    def model_files(self) -> Iterator[OutputFile]:
        job, described = self._job, self._description()
        if job.stage != 3:
            # A rank copies these over its own experts, so they are left to the experts' files.
            frozen = () if self._experts.counts or job.stage == 0 else self._frozen
            fragments = {name: self._live[name] for name in frozen}
            root = described | self._frozen_keys(fragments) | self.values
            yield torch_file(WHOLE_STATES, root, commits=True)
            return
        for rank in range(job.ranks):
            fragments = {
                name: _fragment(self._live[name], rank, job.ranks) for name in self._frozen
            }
            values = run_state.run_values(self._checkpoint, job, rank)
            root = described | self._frozen_keys(fragments) | values
            yield torch_file(rank_states(rank), root, commits=rank == 0)

    def _description(self) -> dict[str, Any]:
        weights, job, experts = self._weights, self._job, self._experts
        has_optimizer = job.stage == 0 and self._info.groups and not experts.counts
        listed = [(flat.blocks[0].names, len(flat.blocks)) for flat in self._flats]
        if has_optimizer:  # DeepSpeed lists none here, but then nothing names the state.
            listed = [(names, 1) for names in self._optimizer.members(0)]
        shapes = [self._shapes(names, ep) for names, ep in listed]
        buffers = (name for name in weights.tensors if name in weights.buffers)
        described: dict[str, Any] = {
            "module": self._module(),
            "buffer_names": [weights.keys[name] for name in buffers],
            "optimizer": self._optimizer.unpartitioned(0) if has_optimizer else None,
            "param_shapes": shapes or None,
            "shared_params": {
                weights.keys[n]: weights.keys[first] for n, first in weights.tied.items()
            },
        }
        if experts.counts:
            described["num_experts"] = [experts.counts[layer] for layer in self._layers()]
        return described

    def _shapes(self, names: Sequence[str], ep: int) -> Ordered:
        keys, tensors = self._weights.keys, self._weights.tensors
        local = (self._experts.local_key(name, keys[name], ep) for name in names)
        return Ordered(zip(local, (Size(tensors[name].shape) for name in names), strict=True))

    def _module(self) -> Ordered:
        """Give the model's state dict. At stage 3 a parameter is an empty tensor there."""
        weights, job, module = self._weights, self._job, Ordered()
        empty: dict[DType, Node] = {}
        for name in (name for name in weights.tensors if name not in self._experts):
            tensor = self._live[name]
            if job.stage == 3 and name not in weights.buffers:
                tensor = empty.setdefault(tensor.dtype, ops.zeros(tensor.dtype, (0,)))
            module[weights.keys[name]] = Tensor(tensor, name=name)
        if job.source and not self._checkpoint.log.origins:
            saved = job.source.root.get("module")
            module.attributes = getattr(saved, "attributes", None)
            module |= {k: v for k, v in as_dict(saved).items() if not isinstance(v, Tensor)}
        return module

    def _frozen_keys(self, fragments: dict[str, Node]) -> dict[str, Any]:
        """With None and not {}, a script that saves no frozen weights keeps those that it has."""
        keys, shapes = self._weights.keys, self._shapes(list(fragments), 1)
        held = Ordered((keys[name], Tensor(node, name=name)) for name, node in fragments.items())
        return {"frozen_param_shapes": shapes or None, "frozen_param_fragments": held or None}

    def describe_loading(self) -> Checkpoint:
        """Record the traits that deepspeed.toml asks for."""
        job, groups, has_state = self._job, self._info.groups, bool(self._weights.slots)
        traits = _traits_of(job)
        if run_state.may_lack_scheduler(self.values, job):
            traits["scheduler"] = "none"
        if any(any(flat.blocks[0].gaps) for flat in self._flats):
            traits["gaps"] = "aligned"
        if job.stage == 0 and has_state:
            traits["stage_0_precision"] = traits["precision"]
        if self._experts.counts and groups:
            traits["ep"] = self._ep
        is_new_script = job.template is None or job.template.is_model_parallel
        if is_new_script and (has_state or job.stage == 3):
            traits["native_groups"] = "; ".join(some_of(g.parameters or (), 1) for g in groups)
        return self._checkpoint.with_traits(**traits)


def _traits_of(job: Job) -> dict[str, object]:
    options = list(filter(job.uses, ("round_robin_gradients", "parameter_alignment")))
    if job.source and job.source.is_model_parallel:
        options.append("no tensor or pipeline parallelism")
    return {
        "stage": job.stage,
        "ranks": job.ranks,
        "precision": {BFLOAT16: "bf16", FLOAT16: "fp16"}.get(job.dtype, "fp32"),
        "script": "known" if job.template else "unknown",
        "options": [" and ".join(options)] if options else [],
    }


def _fragment(tensor: Node, rank: int, ranks: int) -> Node:
    size = tensor.box.volume
    length = -(-size // ranks)
    start = min(rank * length, size)
    own = ops.narrow(ops.reshape(tensor, (size,)), 0, start, min(length, size - start))
    return ops.with_rows(own, length)
