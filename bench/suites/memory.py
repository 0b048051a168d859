"""Output to memory, where no disk hides reshard's own cost."""

from bench.harness import DATA, OUT, TO_MEMORY, Job, cp_on_each_core, reshard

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
