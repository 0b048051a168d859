"""A job that stood still for so long that another has taken its bucket over."""

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._engine import locks
from reshard._engine.fill import Filler


def test_it_replaces_no_object_of_its_successor(bucket, tmp_path, monkeypatch):
    for number in range(2):
        weights = {name: torch.full((100,), float(number)) for name in "abc"}
        save_file(weights, tmp_path / f"{number}.safetensors")
    sources, out, fill = sorted(tmp_path.iterdir()), bucket.url("out"), Filler.fill

    def pausing(*arguments):
        monkeypatch.setattr(Filler, "fill", fill)
        monkeypatch.setattr(locks, "_LEASE_SECONDS", 0)
        reshard.merge(sources[1], out, max_shard_size=400)
        return fill(*arguments)

    monkeypatch.setattr(Filler, "fill", pausing)
    with pytest.raises(reshard.Error, match="taken over"):
        reshard.merge(sources[0], out, max_shard_size=400, workers=1)
    assert reshard.verify(sources[1], out)
