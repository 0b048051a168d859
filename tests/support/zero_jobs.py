"""DeepSpeed jobs, and the moves between them that tests/oracles/deepspeed_native.py judges."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from tests.support.releases import judge
from tests.support.tensors import assert_same

EXPERTS = (4, 8)
"""The experts in each MoE layer."""
CLIENT_STATE = {"step": 70, "seen": {"tokens": 1234}}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}}
ACCUMULATING = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
DATA_FIRST = {"use_data_before_expert_parallelism": True}
ROUND_ROBIN = {"stage": 2, "round_robin_gradients": True}
ALIGNED = {"stage": 2, "parameter_alignment": True}
SUB_GROUPS = {"stage": 3, "sub_group_size": 100}
ELASTIC = {"stage": 2, "elastic_checkpoint": True}


class Job(NamedTuple):
    ranks: int
    zero: dict
    """Its `zero_optimization`. The stage None stands for plain torch, which saves a DCP."""
    config: Mapping = {}
    ep: int = 0
    """0 for a model with no experts, which has a frozen weight in their place."""
    is_reversed: bool = False
    """Whether its optimizer has the parameters from last to first."""
    has_config_file: bool = False


class Case(NamedTuple):
    source: str
    job: str
    options: dict
    loading: Mapping = {}
    """The keywords of `load_checkpoint`."""


JOBS = {
    "torch": Job(1, {"stage": None}),
    "0": Job(2, {"stage": 0}),
    "0-of-3": Job(3, {"stage": 0}),
    "0-fp16": Job(2, {"stage": 0}, FP16),
    "0-bf16": Job(3, {"stage": 0}, BF16),
    "1": Job(3, {"stage": 1}),
    "2": Job(2, {"stage": 2}),
    "2-alone": Job(1, {"stage": 2}),
    "2-bf16": Job(2, {"stage": 2}, BF16),
    "2-fp16": Job(3, {"stage": 2}, FP16),
    "2-reversed": Job(3, {"stage": 2}, is_reversed=True),
    "3": Job(3, {"stage": 3}),
    "3-bf16": Job(3, {"stage": 3}, BF16),
    "3-fp16": Job(2, {"stage": 3}, FP16),
    "3-reversed": Job(2, SUB_GROUPS, is_reversed=True),
    **{f"sub-groups-{n}": Job(n, SUB_GROUPS, BF16) for n in (2, 3)},
    **{f"round-robin-{n}": Job(n, ROUND_ROBIN) for n in (2, 3)},
    **{f"file-{n}": Job(n, ROUND_ROBIN, BF16, has_config_file=True) for n in (2, 3)},
    **{f"aligned-{n}": Job(n, ALIGNED, BF16) for n in (2, 3)},
    "aligned-fp32": Job(3, ALIGNED),
    **{f"elastic-{n}": Job(n, ELASTIC) for n in (2, 3)},
    **{f"accumulating-{n}": Job(n, ROUND_ROBIN | {"stage": 1}, ACCUMULATING) for n in (2, 3)},
    **{
        f"ep{ep}-of-{n}": Job(n, {"stage": 2}, {}, ep) for n, ep in [(4, 2), (2, 2), (4, 4), (3, 1)]
    },
    **{f"ep2-round-robin-{n}": Job(n, ROUND_ROBIN, {}, 2) for n in (2, 4)},
    **{f"ep{ep}-data-first": Job(4, {"stage": 1}, DATA_FIRST, ep) for ep in (2, 4)},
    "ep2-data-first-file": Job(4, {"stage": 2}, DATA_FIRST, 2, has_config_file=True),
    "ep2-stage-0": Job(2, {"stage": 0}, {}, 2),
}
_WEIGHTS_ALONE = {"load_module_only": True, "load_optimizer_states": False}
CASES = {
    "2-to-3": Case("2-bf16", "3-bf16", {"fsdp": 3, "zero": 3}),
    "3-to-2": Case("3-bf16", "2-bf16", {"fsdp": 2, "zero": 2}),
    "3-to-1": Case("3", "1", {"zero": 1}),
    "1-to-one-rank": Case("1", "2-alone", {"fsdp": 1, "zero": 2}),
    "fp16-2-to-3": Case("2-fp16", "3-fp16", {"fsdp": 2, "zero": 3}),
    "fp16-3-to-2": Case("3-fp16", "2-fp16", {"fsdp": 3, "zero": 2}),
    "0-to-0": Case("0", "0-of-3", {"fsdp": 3}),
    "0-to-3": Case("0", "3", {"fsdp": 3, "zero": 3}),
    "fp16-0-to-3": Case("0-fp16", "3-fp16", {"zero": 3}),
    "fp16-2-to-0": Case("2-fp16", "0-fp16", {"fsdp": 2, "zero": 0}),
    "bf16-2-to-0": Case("2-bf16", "0-bf16", {"fsdp": 3, "zero": 0}),
    **{
        kind: Case(f"{kind}-2", f"{kind}-3", {"fsdp": 3})
        for kind in ("sub-groups", "round-robin", "file", "aligned", "accumulating")
    },
    "round-robin-to-3": Case("round-robin-2", "3", {"fsdp": 3, "zero": 3}),
    "accumulating-to-3": Case("accumulating-2", "3-bf16", {"fsdp": 3, "zero": 3}),
    "universal-to-3": Case("round-robin-2", "3", {"fsdp": 3, "zero": 3, "through_universal": True}),
    "like-round-robin": Case("3", "round-robin-2", {"like": "round-robin-2"}),
    "like-with-ranks": Case("2", "round-robin-3", {"like": "round-robin-2", "fsdp": 3}),
    "torch-like-2": Case("torch", "2-reversed", {"like": "2-reversed"}),
    "torch-like-3": Case("torch", "3-reversed", {"like": "3-reversed"}),
    "ep2-to-fewer-ranks": Case("ep2-of-4", "ep2-of-2", {"fsdp": 2, "ep": 2}),
    "ep2-to-ep4": Case("ep2-of-2", "ep4-of-4", {"fsdp": 4, "ep": 4}),
    "ep2-to-ep1": Case("ep2-of-2", "ep1-of-3", {"fsdp": 3, "ep": 1}),
    "ep1-to-ep2": Case("ep1-of-3", "ep2-of-4", {"fsdp": 4, "ep": 2}),
    "ep2-like-ep4": Case("ep2-of-4", "ep4-of-4", {"like": "ep4-of-4"}),
    "ep2-round-robin": Case("ep2-round-robin-4", "ep2-round-robin-2", {"fsdp": 2, "ep": 2}),
    "ep4-to-ep2-data-first": Case("ep4-data-first", "ep2-data-first", {"fsdp": 4, "ep": 2}),
    "data-first-from-file": Case("ep2-data-first-file", "ep2-data-first", {"zero": 1}),
    "ep2-to-stage-0": Case("ep2-of-4", "ep2-stage-0", {"fsdp": 2, "ep": 2, "zero": 0}),
}
WHOLE = list(CASES)
"""The cases that restore all that was saved."""
_NO_SCHEDULER = {"load_lr_scheduler_states": False}
CASES |= {
    "elastic": Case("elastic-2", "elastic-3", {"fsdp": 3}),
    "torch-to-3": Case("torch", "3", {"fsdp": 3, "zero": 3}, _NO_SCHEDULER),
    "torch-to-aligned": Case("torch", "aligned-fp32", {"fsdp": 3}, _NO_SCHEDULER),
    "fp32-to-fp16": Case("2", "3-fp16", {"zero": 3, "dtype": "fp16"}),
    "weights-to-2": Case(
        "3-bf16", "2-bf16", {"fsdp": 2, "zero": 2, "state": "model"}, _WEIGHTS_ALONE
    ),
    "weights-to-3": Case(
        "2-bf16", "3-bf16", {"fsdp": 3, "zero": 3, "state": "model"}, _WEIGHTS_ALONE
    ),
}


def judged(folder, cases, **arguments):
    """Runs the cases, and gives a function that loads the results of a job or a case."""
    judge("deepspeed_native.py", folder, *cases, TORCHDYNAMO_DISABLE="1", **arguments)
    return lambda name: torch.load(folder / f"{name}.pt")


def assert_resumed(results, name):
    """The state is exactly what was saved, and the next step that of the unbroken run."""
    resumed, unbroken = results(name), results(CASES[name].source)
    assert "saved" in resumed, resumed
    assert_same(resumed["saved"]["tensors"], unbroken["saved"]["tensors"])
    for moment in ("saved", "later"):
        assert resumed[moment]["values"] == unbroken[moment]["values"]
    if CASES[name].source != "torch":
        assert resumed["client"] == CLIENT_STATE
    jobs = JOBS[CASES[name].source], JOBS[CASES[name].job]
    # On a CPU, stage 0 divides fp16 gradients by a loss scale that it never applied.
    if JOBS["0-fp16"] not in jobs:
        assert_same_step(resumed, unbroken, jobs[1])


def assert_weights_loaded(results, name):
    loaded, saved = results(name), results(CASES[name].source)["saved"]["tensors"]
    assert "saved" in loaded, loaded
    weights = {key: t for key, t in saved.items() if not key.endswith(("master", "avg", "sq"))}
    assert_same({key: loaded["saved"]["tensors"][key] for key in weights}, weights)


def assert_same_step(resumed, unbroken, job):
    """A step moves a weight by about 0.007. The ranks sum 16-bit gradients in another order."""
    tolerance = 1e-3 if job.config.keys() & {"bf16", "fp16"} else 1e-5
    ours, theirs = (masters_in(side["later"]) for side in (resumed, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def masters_in(snapshot):
    tensors = snapshot["tensors"]
    return {n.removesuffix(".master"): t for n, t in tensors.items() if n.endswith(".master")}
