"""The indexes of runs with a million chunks, and with ten million."""

from bench.harness import OUT, Job, python, reshard

UNPICKLE = """
import os, pickle, sys
import torch.distributed.checkpoint
with open(sys.argv[1] + "/.metadata", "rb") as file:
    index = pickle.load(file)
os._exit(0)
"""
LAYERS, VAST_LAYERS = 61, 527


def jobs(inputs):
    for command, *options in (("inspect",), ("convert", OUT, "--fsdp", "64", "--dry-run")):
        yield Job(
            f"{' '.join([command, *options[1:]])}, 1.1 million chunks",
            lambda: [inputs.made("huge", "make_huge_index.py") / ".metadata"],
            lambda index, command=command, options=options: [
                reshard(command, index.parent, *options)._replace(rounds=3),
                python("torch's unpickling", UNPICKLE, index.parent, rounds=1),
            ],
            most_ratio=0.35,
            most_mib=500,
        )
    yield Job(
        "inspect, 10 million chunks, which is 9 times as many",
        lambda: [
            inputs.made(f"vast-{layers}", "make_vast_index.py", str(layers)) / ".metadata"
            for layers in (VAST_LAYERS, LAYERS)
        ],
        lambda vast, huge: [
            reshard("inspect", vast.parent)._replace(rounds=1),
            reshard("inspect", huge.parent, label="reshard on 1.1 million")._replace(rounds=3),
        ],
        most_ratio=10,  # A single round varies by a tenth. n log n would give 10.4.
    )
