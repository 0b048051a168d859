"""The index of a run with a million chunks, and one with a tenth of them."""

from bench.harness import OUT, Job, python, reshard

UNPICKLE = """
import os, pickle, sys
import torch.distributed.checkpoint
with open(sys.argv[1] + "/.metadata", "rb") as file:
    index = pickle.load(file)
os._exit(0)
"""


def jobs(inputs):
    def indexes():
        return [
            inputs.made(name, "make_huge_index.py", *options) / ".metadata"
            for name, options in (("huge", ()), ("huge-tenth", ("--layers", "8")))
        ]

    for command, *options in (("inspect",), ("convert", OUT, "--fsdp", "64", "--dry-run")):
        yield Job(
            f"{' '.join([command, *options[1:]])}, 1.1 million chunks",
            indexes,
            lambda whole, tenth, command=command, options=options: [
                reshard(command, whole.parent, *options)._replace(rounds=3),
                python("torch's unpickling", UNPICKLE, whole.parent, rounds=3),
                reshard(command, tenth.parent, *options, label="reshard on a tenth"),
            ],
            most_ratio=2,
        )
