"""What verify and the journal cost."""

from bench.harness import OUT, Command, Job, median_seconds, python, reshard

WITHOUT_JOURNAL = """
from reshard._cli import main
from reshard._engine import journal, watermark
watermark.BYTES_BETWEEN_MARKS = 1 << 60
journal.Journal.save = lambda self, record: None
main()
"""
START_UP = "start-up"


def without_start_up(runs):
    own, cat, start_up = (median_seconds(runs[label]) for label in ("reshard", "cat", START_UP))
    return f"less start-up, {(own - start_up) / cat:.2f} x cat (at most 3)"


def jobs(inputs):
    yield Job(
        "verify the DCP",
        lambda: [inputs.dcp()],
        lambda src: [
            reshard("verify", src),
            Command("cat", ["sh", "-c", 'cat "$0"/* >/dev/null', src]),
            reshard("verify", src, "--include", "model.norm.weight", label=START_UP),
        ],
        remark=lambda runs: without_start_up(runs) if START_UP in runs else "",
    )
    yield Job(
        "the journal of a merge",
        lambda: [inputs.dcp()],
        lambda src: [
            reshard("merge", src, OUT),
            python("no journal", WITHOUT_JOURNAL, "merge", src, OUT),
        ],
        most_ratio=1.05,
    )
