"""python -m tests.releases.record_megatron: makes tests/releases/recorded/megatron-core anew."""

import ast
import json
import shutil
import tempfile
from pathlib import Path

from tests.releases.test_megatron import OWN, RELEASES, WITH_SINGLETONS, save_own, wheel
from tests.support.megatron import outline
from tests.support.releases import RECORDED

FOLDER = RECORDED / "megatron-core"


def unpickled_classes(release):
    """The names of the classes that it admits. Before 0.14 it admits any that it has."""
    path = wheel(release) / "megatron/core/safe_globals.py"
    for node in ast.parse(path.read_text()).body if path.exists() else ():
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "SAFE_GLOBALS":
            return [ast.unparse(name).rpartition(".")[2] for name in node.value.elts]
    return None


def record(release, saved):
    values = {model: outline(saved / model / "ckpt") for model in OWN}
    values["classes"] = unpickled_classes(release)
    (FOLDER / f"{release}.json").write_text(json.dumps(values, separators=(",", ":")) + "\n")
    if release == RELEASES[-1]:
        unneeded = shutil.ignore_patterns("optimizer.safetensors", "stepped.safetensors")
        shutil.copytree(saved / "dense", FOLDER / release, ignore=unneeded)
    if release == WITH_SINGLETONS:
        unneeded = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(saved / "singleton", FOLDER / f"{release}-singleton", ignore=unneeded)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    for release in RELEASES:
        with tempfile.TemporaryDirectory() as scratch:
            record(release, save_own(release, Path(scratch)))
