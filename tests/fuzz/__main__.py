"""Fuzz the parsers with atheris. A finding is kept in build/fuzz, and fails the run."""

import argparse
import logging
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz.mutations import mutated

with atheris.instrument_imports(include=["reshard"]):
    from reshard._formats.registry import all_formats
    from tests.fuzz.targets import Targets

    list(all_formats())


def mutate(data, most, seed):
    return mutated(data, random.Random(seed))[:most] if seed % 4 else atheris.Mutate(data, most)


def fuzz(name, seconds):
    logging.disable()
    corpus = Path("build/fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        targets = Targets(Path(folder))
        for number, seed in enumerate(targets.seeds(name)):
            (corpus / f"seed-{number}").write_bytes(seed)
        limits = f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1500", "-verbosity=0"
        atheris.Setup(
            [name, str(corpus), f"-artifact_prefix={corpus}-", "-print_final_stats=1", *limits],
            getattr(targets, name),
            custom_mutator=mutate,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", default=Targets.NAMES, help=" ".join(Targets.NAMES))
    parser.add_argument("--seconds", default="60", help="for each target")
    args = parser.parse_args()
    if len(args.targets) == 1:
        fuzz(args.targets[0], args.seconds)  # Ends the process.
    command = sys.executable, "-m", "tests.fuzz", "--seconds", args.seconds
    failed = [name for name in args.targets if subprocess.run([*command, name]).returncode]
    sys.exit(f"Findings in: {', '.join(failed)}" if failed else 0)
