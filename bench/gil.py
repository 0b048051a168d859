"""Run a command under py-spy, and print the milliseconds for which it holds the GIL.

Usage: python -m bench.gil COMMAND...

The first number is for the engine's workers, which grows with the data. The second is for the rest:
imports and planning.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

PY_SPY = Path(sys.executable).with_name("py-spy")
IN_A_WORKER, IN_AN_IMPORT = "_engine/threads.py", "_find_and_load"

with tempfile.NamedTemporaryFile("r", errors="replace") as stacks:
    options = "--gil", "--nonblocking", "--rate", "1000", "--format", "raw", "--output", stacks.name
    # py-spy's own status tells nothing of the command's, so the samples are checked instead.
    subprocess.run(
        [PY_SPY, "record", *options, "--", *sys.argv[1:]], stdout=sys.stderr, check=False
    )
    # A stack that changes while it is read may come out with a line break in it.
    samples = re.findall(r"(.*) (\d+)$", stacks.read(), re.MULTILINE)
in_workers = sum(
    int(n) for stack, n in samples if IN_A_WORKER in stack and IN_AN_IMPORT not in stack
)
if not in_workers:
    sys.exit("py-spy saw no worker.")
print(in_workers, sum(int(count) for _, count in samples) - in_workers)
