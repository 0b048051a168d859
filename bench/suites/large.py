"""Ten times the size. It needs 45 GB of disk, and runs only when it is named."""

from bench.harness import OUT, Job, cp, python, reshard

TENFOLD = """
import sys, reshard
names = reshard.open(sys.argv[1])
rules = [f"{name} -> copy{n}.{name}" for name in names for n in range(10)]
reshard.convert(*sys.argv[1:], rules=rules, fsdp=4)
"""


def jobs(inputs):
    yield Job(
        "merge a 22 GB DCP",
        lambda: [inputs.built("tenfold", python("", TENFOLD, inputs.dcp(), OUT).arguments)],
        lambda src: [reshard("merge", src, OUT), cp(src)],
        most_ratio=1.15,
        most_mib=128,
    )
