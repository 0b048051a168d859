"""python -m tests.corpus.make.make_deepspeed_variants OUT [CASE ...], from the project's root.

The real DeepSpeed trains and saves each variant. The truth is read from the live engine.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(
    DS_ACCELERATOR="cpu",
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",
)

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

from tests.programs.torch_ranks import on_ranks
from tests.programs.training import Network, engine_for, run_engine, save_tensors

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 4}}
CASES = {
    "deepspeed-stage0": (2, {"stage": 0}, {}),
    "deepspeed-stage0-fp16": (1, {"stage": 0}, FP16),
    "deepspeed-zero1-fp32-accumulation": (
        3,
        {"stage": 1},
        BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    ),
    "deepspeed-zero2-fp16": (2, {"stage": 2}, FP16),
    "deepspeed-zero2-round-robin": (3, {"stage": 2, "round_robin_gradients": True}, {}),
    "deepspeed-zero2-aligned": (3, {"stage": 2, "parameter_alignment": True}, BF16),
    "deepspeed-zero2-elastic": (3, {"stage": 2, "elastic_checkpoint": True}, {}),
    "deepspeed-zero2-moe": (4, {"stage": 2}, BF16),
    "deepspeed-zero2-eleven-ranks": (11, {"stage": 2}, {}),
    "deepspeed-zero3-twelve-ranks": (12, {"stage": 3}, {}),
    "deepspeed-universal-from-zero3": (2, {"stage": 3}, BF16),
}
SLOTS = ("exp_avg", "exp_avg_sq")


def experts():
    return MoE(
        10, torch.nn.Linear(10, 10), num_experts=4, ep_size=2, k=1, use_rts=False, min_capacity=24
    )


def unpartitioned(engine):
    optimizer, parameters = engine.optimizer, dict(engine.module.named_parameters())
    masters = [
        p for group in getattr(optimizer, "fp32_groups", [parameters.values()]) for p in group
    ]
    state = getattr(optimizer, "optimizer", optimizer).state
    pairs = list(zip(parameters, masters, strict=True))
    return dict(pairs), {f"{name}.{slot}": state[p][slot] for name, p in pairs for slot in SLOTS}


def partitioned(engine):
    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
    masters, moments = {}, {}
    for name, parameter in engine.module.named_parameters():
        start, found, rest = name.partition("deepspeed_experts.")
        if found:
            name = f"{start}{found}{dist.get_rank() % 2 * 2 + int(rest[0])}{rest[1:]}"
        masters[name] = safe_get_full_fp32_param(parameter).detach().clone()
        moments |= {
            f"{name}.{s}": safe_get_full_optimizer_state(parameter, s).clone() for s in SLOTS
        }
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (masters, moments))
    return [{k: v for own in side for k, v in own.items()} for side in zip(*everyone, strict=True)]


def round_robin(engine):
    """DeepSpeed's own accessors ignore this order. Each weight is a view of the flat group."""
    optimizer, parameters = engine.optimizer, dict(engine.module.named_parameters())
    [state], moments = optimizer.optimizer.state.values(), {}
    for slot in SLOTS:
        parts = [torch.empty_like(state[slot]) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, state[slot])
        for name, weight in parameters.items():
            moments[f"{name}.{slot}"] = torch.cat(parts).as_strided(
                weight.shape, weight.stride(), weight.storage_offset()
            )
    return parameters, moments


def train(name):
    _, zero, config = CASES[name]
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for a fast one.
    model, groups = Network(0, experts if "moe" in name else None), None
    if "moe" in name:
        torch.manual_seed(dist.get_rank() % 2)
        for parameter in model.extra.deepspeed_moe.experts.parameters():
            parameter.data.normal_(0, 0.2)
        groups = split_params_into_different_moe_groups_for_optimizer(
            {"params": list(model.parameters()), "name": "all"}
        )
    engine = engine_for(model, zero, groups, **config)
    run_engine(engine, range(3))
    engine.save_checkpoint("ckpt")
    live = round_robin if "robin" in name else partitioned if zero["stage"] else unpartitioned
    masters, moments = live(engine)
    others = {"lm_head.weight": masters["embed.weight"], "shift": model.shift.float()}
    save_tensors("weights.safetensors", masters | others)
    save_tensors("optimizer.safetensors", moments)


def to_universal():
    sys.argv = [
        "",
        "--input_folder",
        "ckpt/global_step3",
        "--output_folder",
        "ckpt/global_step3_universal",
        "--num_extract_workers",
        "1",
        "--num_merge_workers",
        "1",
    ]
    ds_to_universal.main(ds_to_universal.parse_arguments())
    for file in [*Path("ckpt/global_step3").iterdir(), Path("ckpt/latest")]:
        file.unlink()
    Path("ckpt/global_step3").rmdir()


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or CASES:
        (out / name).mkdir(parents=True)
        os.chdir(out / name)
        on_ranks(CASES[name][0], train, name)
        if "universal" in name:
            to_universal()
        for script in Path("ckpt").glob("*.py"):
            script.unlink()
        about = {
            "written_by": f"deepspeed {deepspeed.__version__}",
            "ranks": CASES[name][0],
            "zero_optimization": CASES[name][1],
            **CASES[name][2],
        }
        Path("case.json").write_text(json.dumps(about, indent=1) + "\n")
