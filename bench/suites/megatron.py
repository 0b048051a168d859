"""Megatron's default checkpoint of 2.2 GB, whose optimizer state is flat buckets with no names."""

from bench.harness import OUT, Job, cp, reshard


def jobs(inputs):
    yield Job(
        "dp_reshardable from TP 2 to TP 4, checking every master",
        lambda: [inputs.made("megatron", "make_megatron.py")],
        lambda src: [reshard("convert", src, OUT, "--tp", "4"), cp(src)],
        most_ratio=1.3,
        most_mib=160,
    )
