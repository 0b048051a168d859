"""Make a server's name table from its own models, and record their keys for the tests.

    python -m tools.name_tables vllm                    the release that `make test` uses
    python -m tools.name_tables vllm==0.19.1            that release, installed on first use
    python -m tools.name_tables sglang==1.0.1           the same for SGLang
    python -m tools.name_tables vllm --path DIR ...     the one in these folders
    python -m tools.name_tables vllm --python EXE       the one of this interpreter

A release whose keys are those of the table before it gets no table of its own.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from packaging.version import Version

from reshard._core import toml
from reshard._models.name_tables import FOLDER
from reshard._models.older_settings import older_settings
from tests.support import releases, served_tiny, sglang
from tests.support.served import served, variants_of
from tools.table_facts import observe, usual_weights
from tools.table_text import table_text

_ROOT = Path(__file__).parent.parent
_PROFILES = _ROOT / "reshard/_consumers/data"


def _folders(consumer: str) -> dict[str, Path]:
    """Give each variant's folder. Only vLLM is known to cut the tiny families as reshard does."""
    tiny = served_tiny.VARIANTS if consumer == "vllm" else []
    usual = {name: served(name) for name in variants_of(consumer)}
    return usual | {name: served_tiny.published(name) for name in tiny}


def probe(consumer: str, python: str, path: list[Path]) -> dict[str, Any]:
    """Have the release build each variant. tools/probes/keys.py has the form of the answer."""
    search = os.pathsep.join(map(str, [*path, _ROOT / "tests/oracles", _ROOT]))
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "keys.json"
        folders = (_config_alone(own, Path(scratch)) for own in _folders(consumer).values())
        command = [python, "-m", f"tools.probes.{consumer}", out, *folders]
        subprocess.run(command, check=True, cwd=_ROOT, env=os.environ | {"PYTHONPATH": search})
        found: dict[str, Any] = json.loads(out.read_text())
    return found


def _config_alone(source: Path, scratch: Path) -> Path:
    """Copy a folder's config with the older spellings, which reshard would write too."""
    model, folder = usual_weights(source).model, scratch / source.name
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({**model.config.values, **older_settings(model)})
    )
    return folder


def update(consumer: str, release: str, models: dict[str, Any]) -> str:
    """Write the table, the profile and the record of a release, and say what became of them."""
    samples, refusals = observe(_folders(consumer), models)
    text, path = table_text(consumer, samples, refusals), FOLDER / f"{consumer}-{release}.toml"
    explained = {sample.variant for sample in samples} & variants_of(consumer).keys()
    _record(consumer, release, {name: models[name] for name in explained})
    others = {Version(p.stem.rpartition("-")[2]): p for p in FOLDER.glob(f"{consumer}-*.toml")}
    before = max((version for version in others if version < Version(release)), default=None)
    is_new = before is None or toml.loads(others[before].read_text()) != toml.loads(text)
    if is_new:
        path.write_text(text)
    else:
        path.unlink(missing_ok=True)
    _update_profiles(consumer, release, is_new)
    return f"Wrote {path}" if is_new else f"{consumer} {release} has the keys of {before}"


def _record(consumer: str, release: str, models: dict[str, Any]) -> None:
    """List each key, with its dtype and any single value, and then the variants that have it."""
    holders: dict[str, list[str]] = {}
    for variant, keys in sorted(models.items()):
        for name, own in keys.items():
            value = "" if own["shape"] or own["value"] is None else f" = {own['value']}"
            holders.setdefault(f"{name} {own['dtype']}{value}", []).append(variant)
    groups: dict[str, list[str]] = {}
    for key, variants in sorted(holders.items()):
        groups.setdefault(" ".join(variants), []).append(key)
    folder = releases.RECORDED / consumer
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{release}.json").write_text(json.dumps(groups, indent=0) + "\n")


def _update_profiles(consumer: str, release: str, has_table: bool) -> None:
    """Move `newest` on, and add a profile like the last for a table that is newer than all."""
    path = _PROFILES / f"{consumer}.toml"
    text = path.read_text()
    known = toml.loads(text)
    if Version(release) > Version(known["newest"]):
        text = text.replace(f'newest = "{known["newest"]}"', f'newest = "{release}"')
        if has_table:
            since = known["profiles"][-1]["since"]
            last = next(part for part in text.split("\n\n") if f'es]]\nsince = "{since}"' in part)
            table = known["profiles"][-1]["accepts"]["name_table"][0]
            new = last.replace(table, f"{consumer}-{release}").replace(since, release)
            text = text.replace(last, f"{last}\n\n{new}")
        path.write_text(text)
    elif has_table and f'"{consumer}-{release}"' not in text:
        print(f"{path} still needs a profile for {consumer}-{release}.", file=sys.stderr)


def installed(consumer: str, version: str) -> list[Path]:
    if consumer == "sglang":  # Each release works only with the transformers that it pins.
        return list(sglang.environment(version))
    return [releases.installed(f"{consumer}=={version}")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("release", metavar="NAME[==VERSION]")
    parser.add_argument("--path", type=Path, nargs="+", default=[])
    parser.add_argument("--python")
    arguments = parser.parse_args()
    consumer, has_version, version = arguments.release.partition("==")
    path = [folder.resolve() for folder in arguments.path]
    if has_version:
        path[:0] = installed(consumer, version)
    if not arguments.python:
        path.append(Path(sys.prefix) / "apart" / consumer)
    logging.getLogger("reshard").setLevel(logging.ERROR)
    found = probe(consumer, arguments.python or sys.executable, path)
    print(update(consumer, Version(found["release"]).base_version, found["models"]))


if __name__ == "__main__":
    main()
