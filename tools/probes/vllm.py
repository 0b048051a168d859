"""python -m tools.probes.vllm OUT.json FOLDER...

Builds the installed vLLM's model for each Hugging Face folder, on one rank, as the judge does.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import vllm_load as judge

from tools.probes.keys import describe


def main(out: Path, *folders: Path) -> None:
    models = {}
    # Only a model with experts makes all of the process groups.
    widest = max(folders, key=lambda folder: "experts" in (folder / "config.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        with judge.set_current_vllm_config(judge.settings(widest, 1, "auto")):
            judge.distributed.init_distributed_environment(1, 0, f"file://{scratch}/s", 0, "gloo")
            judge.distributed.initialize_model_parallel(1)
        for folder in folders:
            try:
                state = judge.built(judge.settings(folder, 1, "auto")).state_dict()
            except Exception as error:
                print(f"{folder.name} cannot be built: {error!r:.300}", file=sys.stderr)
                continue
            kept = judge.ShardedStateLoader._filter_subtensors(state)
            models[folder.name] = describe(state, kept)
    out.write_text(json.dumps({"release": version("vllm"), "models": models}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
