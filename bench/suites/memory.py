"""Output to memory, where no disk hides reshard's own cost."""

import statistics
import sys

from bench.harness import DATA, OUT, TO_MEMORY, Command, Job, cp_on_each_core, reshard

CONFIG = "--config", DATA / "llama.json"
JOBS = {
    "merge": (["merge"], 1.6),
    "--fsdp 8": (["convert", "--fsdp", "8"], 1.6),
    "megatron-legacy --tp 4 --pp 2": (
        ["convert", *CONFIG, "--to", "megatron-legacy", "--tp", "4", "--pp", "2"],
        1.7,
    ),
    "paddle --tp 4": (["convert", *CONFIG, "--to", "paddle", "--tp", "4"], 2.4),
}
"""The arguments of each, and the most that its ratio may be."""


def under_py_spy(arguments, source):
    """With one worker, so that py-spy has a core of its own and never stalls the GIL's holder."""
    job = reshard(*arguments, source, OUT, "--workers", "1")
    return [Command("reshard", [sys.executable, "-m", "bench.gil", *job.arguments])]


def gil_held(source, runs):
    gigabytes = sum(file.stat().st_size for file in source.iterdir()) / 1e9
    counts = (map(int, run.stdout.split()) for run in runs["reshard"])
    workers, rest = map(statistics.median, zip(*counts, strict=True))
    return f"{workers / gigabytes:.0f} ms for each GB (at most 40), and {rest:.0f} ms to start"


def jobs(inputs):
    for name, (arguments, ratio) in JOBS.items():
        yield Job(
            f"to /dev/shm: {name}",
            lambda: [inputs.dcp()],
            lambda src, arguments=arguments: [reshard(*arguments, src, OUT), cp_on_each_core(src)],
            most_ratio=ratio,
            most_mib=160,
            **TO_MEMORY,
        )
    for name in ("merge", "megatron-legacy --tp 4 --pp 2"):
        yield Job(
            f"the GIL: {name}",
            lambda: [inputs.dcp()],
            lambda src, name=name: under_py_spy(JOBS[name][0], src),
            remark=lambda runs: gil_held(inputs.dcp(), runs),
            **TO_MEMORY,
        )
