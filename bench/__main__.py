"""Run the benchmarks and print their table."""

import argparse
import compileall
import pkgutil
import tempfile
from importlib import import_module
from pathlib import Path

from bench import suites
from bench.harness import Inputs, Job, Sample, measure


def row(job: Job, samples: dict[str, list[Sample]]) -> str:
    (_, own), *peers = samples.items()
    seconds, mib = job.seconds(own), max(sample.mib for sample in own)
    cpu = min(sample.cpu_seconds for sample in own)
    ratio, missed = "", job.most_mib is not None and mib > job.most_mib
    if peers:
        value = seconds / job.seconds(peers[0][1])
        ratio = f"{value:.2f} x {peers[0][0]}" + _target(job.most_ratio)
        missed |= job.most_ratio is not None and value > job.most_ratio
    others = [
        f"{label} {job.seconds(runs):.2f} s, {max(run.mib for run in runs):.0f} MiB"
        for label, runs in peers
    ]
    cells = (
        job.name + " **missed**" * missed,
        f"{seconds:.2f} s ({cpu:.2f} s CPU)",
        ratio,
        f"{mib:.0f} MiB" + _target(job.most_mib),
        "; ".join([*others, *([job.remark(samples)] if job.remark else [])]),
    )
    return f"| {' | '.join(cells)} |"


def _target(most: float | None) -> str:
    return "" if most is None else f" (at most {most:g})"


def main() -> None:
    default = Path(tempfile.gettempdir()) / "reshard-bench"
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("words", nargs="*", help="run jobs whose suite or name has one of these")
    parser.add_argument("--inputs", type=Path, default=default, help="where inputs are kept")
    parser.add_argument("--output", type=Path, help="where to write; default: beside the inputs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="drop the inputs from the page cache")
    parser.add_argument("--no-peers", action="store_true", help="only reshard and its baseline")
    args = parser.parse_args()
    compileall.compile_dir(Path(__file__).parent.parent / "reshard", quiet=1)  # As pip would.
    print("| Job | Time | Ratio | Peak memory | Peers |\n|---|---|---|---|---|", flush=True)
    for suite in pkgutil.iter_modules(suites.__path__):
        for job in import_module(f"bench.suites.{suite.name}").jobs(Inputs(args.inputs)):
            is_usual = not args.words and suite.name != "large"
            if is_usual or any(word == suite.name or word in job.name for word in args.words):
                output = args.output or args.inputs
                samples = measure(job, output, args.rounds, args.cold, not args.no_peers)
                print(row(job, samples), flush=True)


main()
