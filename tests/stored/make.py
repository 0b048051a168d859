"""Writes samples of the files that reshard stores, for later versions to open.

Run it as a script, with the reshard whose files are wanted first on PYTHONPATH. A folder that
exists is kept. All paths are relative, since the samples may record them.
"""

import os
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

import reshard
from reshard._delta.replica import STATE_VERSION
from reshard._engine import journal, watermark
from tests.support.folders import working_in

BASE, STREAM = "../delta-manifest-v1/base", "../delta-manifest-v1/stream"
SECOND_SHARD = "model-00002-of-00003.safetensors"
IN_THREE = {"max_shard_size": 2048, "max_memory": "4KiB", "workers": 1, "quiet": True}


class Killed(BaseException):
    pass


def weights(version):
    return {f"{name}.weight": torch.arange(512.0) % 7 + n + version for n, name in enumerate("abc")}


def saved(version, path):
    save_file(weights(version), path)
    return path


def killed(job, call, is_due):
    real = getattr(os, call)

    def watched(*arguments):
        if is_due(*arguments):
            raise Killed
        return real(*arguments)

    with patch.object(os, call, watched), suppress(Killed):
        job()
        raise AssertionError("The job ran to its end.")


def at_second_shard(source, target):
    return target.endswith(SECOND_SHARD)


def make_stream():
    reshard.merge(saved(0, "0.safetensors"), "base", **IN_THREE)
    Path("base/config.json").write_text("{}\n")
    for version in (1, 2, 3):
        new = saved(version, f"{version}.safetensors")
        reshard.create_delta(f"{version - 1}.safetensors", new, "stream")
    for file in Path().glob("*.safetensors"):
        file.unlink()


def make_journals():
    def merge(out):
        return lambda: reshard.merge("source.safetensors", out, overwrite=True, **IN_THREE)

    def has_a_record(folder):
        return lambda *_: any(Path(folder).glob(".*/*/*.record"))

    saved(1, "source.safetensors")
    with patch.object(watermark, "BYTES_BETWEEN_MARKS", 1000):
        killed(merge("writing"), "pwritev", has_a_record("writing"))
    reshard.convert(BASE, "publishing", to="dcp", fsdp=2)
    killed(merge("publishing"), "replace", at_second_shard)
    with patch.object(os, "replace", side_effect=OSError):
        killed(
            merge("without-rename"),
            "write",
            lambda *_: Path("without-rename", SECOND_SHARD).exists(),
        )


def make_locals():
    def apply(local, version):
        reshard.apply_delta(BASE, STREAM, local, version=version)

    apply("at-1", 1)
    apply("switching", 1)
    killed(lambda: apply("switching", 2), "replace", at_second_shard)
    killed(lambda: apply("first-switch", 2), "replace", at_second_shard)
    apply("from-sglang", 1)
    Path("from-sglang/.weight_sync/reshard.json").unlink()
    Path("from-sglang/value_head.safetensors").write_text("mine\n")
    apply("from-sglang", 1)


def main():
    makers = {
        "delta-manifest-v1": make_stream,
        f"journal-v{journal.VERSION}": make_journals,
        f"local-state-v{STATE_VERSION}": make_locals,
    }
    for name, make in makers.items():
        folder = Path(__file__).parent / name
        if not folder.exists():
            folder.mkdir()
            with working_in(folder):
                make()


if __name__ == "__main__":
    main()
