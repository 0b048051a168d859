"""The real Trainer goes on from a converted checkpoint with the losses of an unbroken run."""

import shutil
from typing import NamedTuple

import pytest

import reshard
from tests.corpus.make.make_trainer import OWN_OPTIMIZER, OWN_SCHEDULER
from tests.support.hf_trainer import STEP, assert_goes_on, run_jobs

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("hf-trainer")]

_KINDS = {
    "own": {"deepspeed": OWN_OPTIMIZER},
    "warmup": {"deepspeed": OWN_OPTIMIZER | OWN_SCHEDULER},
    "universal": {"deepspeed": {"checkpoint": {"load_universal": True}}},
    "fused": {"arguments": {"optim": "adamw_torch_fused"}},
    "bf16": {"arguments": {"bf16": True}},
    "nodecay": {"arguments": {"weight_decay": 0.0}},
    "accumulated": {
        "arguments": {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
    },
    **{name: {"model": name} for name in ("untied", "experts", "gpt2", "frozen", "lora")},
}
FSDP, ZERO3 = {"to": "dcp", "fsdp": 3}, {"to": "deepspeed", "fsdp": 3, "zero": 3}


class Move(NamedTuple):
    """A script is named by its mode, and then by keys of `_KINDS`."""

    source: str
    options: dict
    script: str
    ranks: int = 3
    steps: tuple[int, ...] = (3, 4, 5)
    within: float = 2e-6


def _both_ways(kind):
    return [
        Move(f"zero3-{kind}", FSDP, f"full-{kind}"),
        Move(f"zero3-{kind}", FSDP, f"sharded-{kind}"),
        Move(f"full-{kind}", ZERO3, f"zero3-{kind}"),
    ]


MOVES = [
    *(Move("zero3", FSDP, script) for script in ("full", "sharded", "fsdp1")),
    *(Move("zero3", {"like": script}, script, 2) for script in ("full", "sharded", "fsdp1")),
    *(Move(source, ZERO3, "zero3") for source in ("full", "sharded", "fsdp1", "plain", "zero2")),
    *(Move(source, {"to": "deepspeed", "fsdp": 3}, "zero3") for source in ("zero3", "full")),
    Move("zero3", {"to": "deepspeed", "fsdp": 1}, "zero3-accumulated", 1),
    Move("full", {"to": "deepspeed", "fsdp": 3, "zero": 2}, "zero2"),
    Move("full", {"to": "deepspeed-universal"}, "zero2-universal"),
    Move("full", {"to": "deepspeed", "like": "zero3"}, "zero3", 2),
    Move("full", {"fsdp": 3}, "full"),
    Move("full", FSDP, "sharded"),
    Move("sharded", {"fsdp": 3}, "sharded"),
    Move("sharded", {"like": "full"}, "full", 1),
    Move("plain", FSDP, "full"),
    Move("plain-gpt2", FSDP, "full-gpt2"),
    *(
        move
        for kind in ("untied", "experts", "gpt2", "frozen", "lora", "fused")
        for move in _both_ways(kind)
    ),
    Move("sharded-lora", ZERO3, "zero3-lora"),
    Move("full-lora", {"to": "deepspeed", "fsdp": 3, "zero": 2}, "zero2-lora"),
    Move("full-lora", {"like": "sharded-lora"}, "sharded-lora", 2),
    Move("sharded-lora", {"like": "full-lora"}, "full-lora", 2),
    # The optimizer of DeepSpeed's config has one group, and the scheduler lies in its files.
    *(Move("zero2-own", FSDP, script) for script in ("full", "sharded")),
    Move("zero3-own-gpt2", FSDP, "sharded-gpt2"),
    Move("zero2-own", ZERO3, "zero3-own"),
    Move("full-nodecay", {"to": "deepspeed", "like": "zero2-own"}, "zero2-own-nodecay", 2),
    Move("full-lora", ZERO3, "zero3-own-lora"),
    Move("zero3-warmup", {"to": "deepspeed", "fsdp": 3}, "zero3-warmup"),
    Move("zero3-warmup", FSDP, "sharded", steps=(3, 4)),  # From there on, the curves differ.
    Move("full-nodecay", {"to": "deepspeed", "like": "zero3-warmup"}, "zero3-warmup", 2, (3, 4)),
    # FSDP and DeepSpeed round other values, so that their unbroken runs differ by as much.
    Move("zero3-bf16", FSDP, "full-bf16", within=1.5e-3),
    Move("full-bf16", ZERO3, "zero3-bf16", within=1.5e-3),
    Move("full-bf16", {"to": "deepspeed", "fsdp": 3, "zero": 2}, "zero2-bf16", within=1.5e-3),
    Move("zero3-bf16", {"to": "deepspeed", "fsdp": 2}, "zero3-bf16", 2),
]


def job(name, script, ranks, **more):
    mode, *kinds = script.split("-")
    settings = {key: value for kind in kinds for key, value in _KINDS[kind].items()}
    return {"name": name, "mode": mode, "ranks": ranks, **settings, **more}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    savers = {move.source for move in MOVES} | {move.options.get("like") for move in MOVES}
    verdicts = run_jobs(folder, [job(name, name, 2) for name in sorted(savers - {None})])
    assert all(line.startswith("ok") for line in verdicts.values()), verdicts
    jobs, refusals = [], {}
    for number, move in enumerate(MOVES):
        like = move.options.get("like")
        options = move.options | ({"like": folder / like / STEP} if like else {})
        try:
            reshard.convert(folder / move.source / STEP, folder / f"moved-{number}", **options)
        except reshard.Error as error:
            refusals[str(number)] = str(error)
        else:
            jobs.append(job(str(number), move.script, move.ranks, resume=f"moved-{number}"))
    shutil.copytree(folder / "full" / STEP, folder / "unscheduled")
    (folder / "unscheduled/scheduler.pt").unlink()
    reshard.convert(folder / "full" / STEP, folder / "verl", to="verl")
    reshard.convert(folder / "verl", folder / "foreign", like=folder / "full" / STEP)
    jobs.append(job("from-verl", "full", 2, resume="foreign"))
    jobs.append(job("control", "full", 2, resume="unscheduled"))
    return folder, run_jobs(folder, jobs) | refusals


@pytest.mark.parametrize(
    "number", range(len(MOVES)), ids=[f"{move.source} to {move.script}" for move in MOVES]
)
def test_the_losses_are_those_of_an_unbroken_run(resumed, number):
    (folder, verdicts), move = resumed, MOVES[number]
    assert verdicts[str(number)] == f"ok {number}"
    assert_goes_on(folder / str(number), folder / move.source, move.steps, move.within)


def test_another_programs_state_goes_on_and_is_saved_again(resumed):
    folder, verdicts = resumed
    assert verdicts["from-verl"] == "ok from-verl"
    assert_goes_on(folder / "from-verl", folder / "full")


def test_a_run_that_lacks_its_optimizer_is_told_apart(resumed):
    """Without scheduler.pt, the Trainer starts a new optimizer and says nothing."""
    folder, verdicts = resumed
    assert verdicts["control"] == "ok control"
    with pytest.raises(AssertionError):
        assert_goes_on(folder / "control", folder / "full", within=1.5e-3)
