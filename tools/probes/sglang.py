"""python -m tools.probes.sglang OUT.json FOLDER...

Builds the installed SGLang's model for each Hugging Face folder, on one rank, as the judge does.
"""

import json
import sys
import tempfile
from pathlib import Path

import sglang_engine as engine
from judging import holds

from tools.probes.keys import describe

_APART = "--disable-shared-experts-fusion"


def _probe(rank: int, ranks: int, store: str, folder: Path, out: Path) -> None:
    flags = ["--load-format", "sharded_state", *filter(engine.has_flag, [_APART])]
    arguments = engine.settings("--model-path", folder, *flags)
    engine.start(arguments, rank, ranks, store)
    state = engine.built(arguments).state_dict()
    if turned := [name for name, tensor in state.items() if not tensor.is_contiguous()]:
        raise ValueError(f"it holds {turned[0]} transposed, which a square would not show")
    out.write_text(json.dumps(describe(state, engine.ShardedStateLoader._filter_subtensors(state))))


def main(out: Path, *folders: Path) -> None:
    models = {}
    with tempfile.TemporaryDirectory() as scratch:
        keys = Path(scratch) / "keys.json"
        for folder in folders:  # Each has a process of its own, since the settings are global.
            if holds(folder.name, 1, _probe, folder, keys):
                models[folder.name] = json.loads(keys.read_text())
    out.write_text(json.dumps({"release": engine.RELEASE, "models": models}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
