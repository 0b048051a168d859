"""python -m tools.probes.vllm OUT.json FOLDER...

Builds the installed vLLM's model for each Hugging Face folder, on one rank, as the judge does.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import vllm_load as judge
from judging import FORK

from tools.probes.keys import describe


def keys_of(folder: Path) -> dict[str, Any]:
    """Describe a model's keys, each with the number of parts that ranks cut apart in it."""
    config = judge.settings(folder, 1, "auto")
    with tempfile.TemporaryDirectory() as scratch, judge.set_current_vllm_config(config):
        judge.distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        judge.distributed.initialize_model_parallel(1)
        model = judge.built(config)
    state = model.state_dict()
    keys = describe(state, judge.ShardedStateLoader._filter_subtensors(state))
    for name, own in keys.items():
        module = model.get_submodule(name.rpartition(".")[0])
        own["parts"] = len(getattr(module, "output_partition_sizes", ()))
    return keys


def main(out: Path, *folders: Path) -> None:
    models = {}
    for folder in folders:
        try:
            judge.settings(folder, 1, "auto")  # Imports the model's code before the fork.
            with FORK.Pool(1) as process:  # vLLM caches one model's sizes for the whole class.
                models[folder.name] = process.apply(keys_of, [folder])
        except Exception as error:
            print(f"{folder.name} cannot be built: {error!r:.300}", file=sys.stderr)
    out.write_text(json.dumps({"release": version("vllm"), "models": models}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
