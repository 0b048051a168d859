"""The list of jobs.

A job is a source and a chain of steps, each of which reads what the one before it wrote. A step is
a command line without SRC and DST. It gets --json unless it says --plain, and a first option such
as `.pt` is the suffix of DST. SOURCE and CONFIG stand for the chain's source and its config.json.
"""

from tests.recorded import models
from tests.support.corpus import CORPUS

TARGETS = (
    "dcp",
    "deepspeed-universal",
    "hf",
    "megatron",
    "megatron-legacy",
    "meta",
    "paddle",
    "torch",
    "verl",
    "vllm",
)
NAMINGS = ("keep", "hf", "megatron", "megatron-local", "paddle", "meta", "vllm")
ONE_OF_EACH_FORMAT = (
    "dcp-fsdp2-adam-uneven",
    "dcp-hf-writer",
    "deepspeed-universal",
    "deepspeed-zero2-two-groups",
    "hf-safetensors",
    "megatron-dist-optim-reshardable",
    "megatron-legacy-llama-tp2pp2",
    "paddle-tp2-tied",
    "verl-fsdp2",
)


def job(*steps, quick=False):
    return steps, quick


def cases_in(folder):
    return sorted(path.parent.name for path in folder.glob("*/ckpt"))


def case_jobs(source, quick=False):
    yield job(source, "inspect", quick=quick)
    yield job(source, "verify", quick=quick)
    yield job(source, "merge", "verify SOURCE", quick=quick)
    for target in TARGETS:
        yield job(source, f"convert --to {target}", quick=quick)


def family_jobs(source):
    for naming in NAMINGS[2:]:
        yield job(source, f"merge --names {naming}", "merge --names hf", quick=True)
    yield job(source, "convert --to megatron-legacy --tp 2 --pp 2", "merge", quick=True)


def all_jobs():
    for case in cases_in(CORPUS):
        yield from case_jobs(f"corpus/{case}", case in ONE_OF_EACH_FORMAT)
    for family in models.FAMILIES:
        yield from family_jobs(f"models/{family}")


def extra_jobs(folder):
    for part in ("corpus", "inputs"):
        for case in cases_in(folder / part):
            if not (CORPUS / case).exists():
                yield from case_jobs(f"extra/{part}/{case}")
