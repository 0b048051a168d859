"""Jobs so small that their time is that of starting."""

from pathlib import Path

from bench.harness import MEMORY, OUT, Job, python, reshard

TINY = Path(__file__).parents[2] / "tests/corpus/dcp-fsdp2-adam-uneven/ckpt"
"""A Llama of 21 tensors with its optimizer state. Its config.json lies beside it."""


def jobs(inputs):
    for name, options in (("plan a tiny merge", ["--dry-run"]), ("run a tiny merge", [])):
        yield Job(
            name,
            lambda: [TINY],
            lambda src, options=options: [
                reshard("merge", src, OUT, *options),
                python("import numpy, click", "import numpy, click"),
            ],
            most_ratio=1.5 if options else None,
            best_of=25,
            output=MEMORY,
        )
