"""python deepspeed_native.py FOLDER CASE ...

Has the DeepSpeed on the path judge `--to deepspeed`. For each case of tests/support/zero_jobs.py, one
job trains and saves, reshard converts, and another job loads the result with a plain
`load_checkpoint`. FOLDER gets `JOB.pt`, with the live state as it was saved and one step later,
and `CASE.pt` with the same of the resumed job, or with why it was refused or failed.
"""

import gc
import json
import os
import sys
import traceback
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.elastic.agent.server.api as elastic
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

numpy.BUFSIZE = 8192  # Old releases import these names, which they do not use.
elastic.log = elastic._get_socket_with_port = None

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import reshard
from tests.programs.torch_ranks import on_ranks
from tests.programs.training import Network, adam, batch, run_engine
from tests.support.zero_jobs import CASES, CLIENT_STATE, EXPERTS, JOBS

SLOTS = ("exp_avg", "exp_avg_sq")


class Frozen(nn.Linear):
    def __init__(self):
        super().__init__(10, 10)
        self.weight.requires_grad_(False)

    def forward(self, x):
        return [super().forward(x)]


class Mixtures(nn.ModuleList):
    def __init__(self, ep):
        settings = {"ep_size": ep, "k": 1, "use_rts": False, "min_capacity": 24}
        super().__init__(MoE(10, nn.Linear(10, 10), count, **settings) for count in EXPERTS)

    def forward(self, x):
        return [sum(layer(x)[0] for layer in self)]


def model_of(job, seed):
    model = Network(seed, (lambda: Mixtures(job.ep)) if job.ep else Frozen)
    for name, parameter in model.named_parameters():
        if "deepspeed_experts" in name:
            torch.manual_seed(seed + sum(global_name(name, job).encode()))
            parameter.data.normal_(0, 0.2)
    return model


def global_name(name, job):
    start, found, rest = name.partition("deepspeed_experts.")
    if not found:
        return name
    block = dist.get_rank() % job.ep
    if job.config.get("use_data_before_expert_parallelism"):
        block = dist.get_rank() // (job.ranks // job.ep)
    local = EXPERTS[int(name.split(".")[1])] // job.ep
    return f"{start}{found}{block * local + int(rest[0])}{rest[1:]}"


def optimizer_of(model, job, seed):
    """A job of another seed starts with other settings, which loading must replace."""
    trained = [p for p in model.parameters() if p.requires_grad]
    if job.is_reversed:
        trained.reverse()
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "name": "decay"},
        {"params": [p for p in trained if p.dim() == 1], "name": "rest", "weight_decay": 0.0},
    ]
    if job.ep:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    optimizer = adam(groups)
    if seed and not job.zero.get("elastic_checkpoint"):
        optimizer.param_groups[0]["weight_decay"] = 0.5
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))


def engine_of(job, seed):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Would be compiled.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for a fast one.
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(job.ranks))
    zero = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    zero["stage3_param_persistence_threshold"] = 0  # gloo finishes gathers in any order.
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, **job.config}
    config["zero_optimization"] = zero | job.zero
    if job.has_config_file:
        Path(path := f"config-{rank}.json").write_text(json.dumps(config))
        config = path
    model = model_of(job, seed)
    optimizer, scheduler = optimizer_of(model, job, seed)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )[0]


def joined(flat, group=None):
    parts = [torch.empty_like(flat) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, flat.detach().contiguous(), group)
    return parts


def held_state(engine):
    """Yields each trained parameter with its master and moments, from the optimizer's memory."""
    wrapper, stage = engine.optimizer, engine.zero_optimization_stage()
    state = getattr(wrapper, "optimizer", wrapper).state

    def slots(master):
        return {"master": master} | {s: state[master][s] for s in SLOTS if s in state[master]}

    if stage == 3:
        for parameters, master in zip(
            wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True
        ):
            lengths = [parameter.ds_tensor.ds_numel for parameter in parameters]
            cut = {s: torch.stack(joined(t)).split(lengths, 1) for s, t in slots(master).items()}
            for at, p in enumerate(parameters):
                yield p, {s: cut[s][at].flatten()[: p.ds_numel].view(p.ds_shape) for s in cut}
    elif stage or hasattr(wrapper, "fp32_groups_flat"):  # A weight is a view of its flat group.
        names = (
            "single_partition_of_fp32_groups",
            "fp32_groups_flat_partition",
            "fp32_groups_flat",
        )
        masters = first_attribute(wrapper, *names)
        groups = first_attribute(wrapper, "bit16_groups", "bf16_groups", "fp16_groups")
        for number, (parameters, master) in enumerate(zip(groups, masters, strict=True)):
            whole = slots(master)
            if stage:
                ranks = wrapper.real_dp_process_group[number]
                whole = {s: torch.cat(joined(t, ranks)) for s, t in whole.items()}
            for p in parameters:
                place = p.shape, p.stride(), p.storage_offset()
                yield p, {s: t.as_strided(*place) for s, t in whole.items()}
    else:
        own = [group["params"] for group in wrapper.param_groups]
        for parameters, masters in zip(getattr(wrapper, "fp16_groups", own), own, strict=True):
            yield from zip(parameters, map(slots, masters), strict=True)


def first_attribute(wrapper, *names):
    return next(getattr(wrapper, name) for name in names if hasattr(wrapper, name))


def snapshot(engine, job):
    names = {p: global_name(name, job) for name, p in engine.module.named_parameters()}
    tensors = {"shift": engine.module.shift.clone()}
    for parameter, slots in held_state(engine):
        tensors |= {f"{names[parameter]}.{s}": t.detach().clone() for s, t in slots.items()}
    for parameter, name in names.items():
        with deepspeed.zero.GatheredParameters([parameter]):
            tensors[name] = parameter.detach().clone()
    everyone = [None] * job.ranks
    dist.all_gather_object(everyone, tensors)
    wrapper = engine.optimizer
    scaler = getattr(wrapper, "loss_scaler", getattr(wrapper, "loss_scale_config", wrapper))
    counts = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
    values = optimizer_values(getattr(wrapper, "optimizer", wrapper), engine.lr_scheduler)
    values["global_steps"] = engine.global_steps
    values["scaler"] = [getattr(scaler, key) for key in counts] if engine.fp16_enabled() else None
    return {"tensors": {name: t for own in everyone for name, t in own.items()}, "values": values}


def optimizer_values(optimizer, scheduler):
    keys = ("lr", "betas", "eps", "weight_decay")
    return {
        "groups": [{key: group[key] for key in keys} for group in optimizer.param_groups],
        "steps": {int(state["step"]) for state in optimizer.state.values() if state},
        "scheduler": scheduler.state_dict(),
    }


def keep(name, **results):
    if dist.get_rank() == 0:
        torch.save(results, f"{name}.pt")


def save_in_torch(name, job):
    model = model_of(job, 0)
    optimizer, scheduler = optimizer_of(model, job, 0)

    def train(steps):
        for step in steps:
            model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        tensors = {"shift": model.shift.clone()}
        for key, p in model.named_parameters():
            own = {"master": p} | optimizer.state[p] if p.requires_grad else {}
            tensors[key] = p.detach().clone()
            tensors |= {f"{key}.{s}": t.detach().clone() for s, t in own.items() if s != "step"}
        values = optimizer_values(optimizer, scheduler)
        return {"tensors": tensors, "values": values | {"global_steps": step + 1, "scaler": None}}

    saved = train(range(3))
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=name)
    keep(name, saved=saved, later=train([3]))


def save(names):
    for name in names:
        job = JOBS[name]
        if job.zero["stage"] is None:
            save_in_torch(name, job)
            continue
        engine = engine_of(job, 0)
        run_engine(engine, range(3))
        engine.save_checkpoint(name, client_state=dict(CLIENT_STATE))
        saved = snapshot(engine, job)
        run_engine(engine, [3])
        keep(name, saved=saved, later=snapshot(engine, job))


def save_templates(names):
    for name in names:
        engine_of(JOBS[name], 2).save_checkpoint(f"new-{name}")


def resume(names):
    for name in names:
        job = JOBS[CASES[name].job]
        engine = engine_of(job, 1)
        try:
            _, client = engine.load_checkpoint(name, **CASES[name].loading)
        except Exception:
            keep(name, failure=traceback.format_exc())
            continue
        saved = snapshot(engine, job)
        run_engine(engine, [3])
        client = {key: client.get(key) for key in CLIENT_STATE}
        keep(name, saved=saved, later=snapshot(engine, job), client=client)


def convert(name):
    case = CASES[name]
    source, options = case.source, dict(case.options)
    if options.pop("through_universal", False):
        reshard.convert(source, source := f"universal-{name}", quiet=True)
    if options.get("like"):
        options["like"] = f"new-{options['like']}"
    try:
        release = f"deepspeed=={deepspeed.__version__}"
        reshard.convert(source, name, to="deepspeed", for_=release, quiet=True, **options)
    except reshard.Error as refusal:
        torch.save({"refusal": str(refusal)}, f"{name}.pt")
        return False
    job = JOBS[case.job]
    if job.zero["stage"] and not job.ep:
        torch.save(get_fp32_state_dict_from_zero_checkpoint(name), f"zero_to_fp32-{name}.pt")
    return True


def launch(work, job_of):
    """Starts ranks once for all jobs that can share DeepSpeed's process groups."""
    launches = {}
    for function, names in work:
        for name in names:
            job = job_of(name)
            key = job.ranks, job.config.get("use_data_before_expert_parallelism")
            launches.setdefault(key, []).append((function, [name]))
    for (ranks, _), calls in launches.items():
        on_ranks(ranks, call_all, calls)


def call_all(calls):
    for function, names in calls:
        function(names)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    gc.freeze()  # DeepSpeed collects garbage many times for each engine.
    chosen = sys.argv[2:]
    sources = sorted({CASES[name].source for name in chosen})
    templates = sorted({CASES[name].options.get("like") for name in chosen} - {None})
    launch([(save, sources), (save_templates, templates)], JOBS.get)
    launch([(resume, list(filter(convert, chosen)))], lambda name: JOBS[CASES[name].job])
