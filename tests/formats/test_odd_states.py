"""State dicts that only look like something else."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import dcp


def test_a_resampler_is_a_module(tmp_path):
    state = {name: {"weight": torch.ones(2)} for name in ("encoder", "resampler")}
    assert list(reshard.open(dcp.save(state, tmp_path))) == ["encoder.weight", "resampler.weight"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_paddles_optimizer_state_under_internal_names(cli, tmp_path, is_nested):
    model = {"fc.weight": np.ones((2, 2), "f4")}
    state = {f"linear_0.w_0_moment{n}_0": np.ones((2, 2), "f4") for n in (1, 2)}
    source = tmp_path / "in.pdparams"
    source.write_bytes(
        pickle.dumps({"model": model, "opt": state} if is_nested else model | state, 4)
    )
    assert list(reshard.open(source)) == ["fc.weight"]
    assert len(reshard.verify(source).digests) == 3
    assert (
        "--state model" in cli("convert", source, tmp_path / "out", "--to", "dcp", status=1).stderr
    )


def test_values_that_each_rank_saved_for_itself(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for rank in range(2):
        own = dcp.save(
            {"a.weight": torch.ones(2), "step": 7, "position": rank}, tmp_path / str(rank)
        )
        index = (own / ".metadata").read_bytes().replace(b"__0_0", b"__%d_0" % rank)
        (tmp_path / f"in/__{rank}.metadata").write_bytes(index)
        shutil.copy(own / "__0_0.distcp", tmp_path / f"in/__{rank}_0.distcp")
    assert "its own position." in cli("convert", tmp_path / "in", tmp_path / "out").stderr


def test_pipeline_stages_of_the_hugging_face_writer(cli, tmp_path):
    for rank in (1, 2, 3):
        places = {"DCP_SHARDING_INFO": json.dumps({f"{rank}.weight": {"saved_offsets": [0]}})}
        file = tmp_path / f"shard-0000{rank}-model-0000{min(rank, 2)}-of-00002.safetensors"
        save_file({f"{rank}.weight": torch.ones(2)}, file, places)
    assert len(reshard.open(tmp_path)) == 3
    next(tmp_path.glob("shard-00002*")).unlink()
    assert "shard-00002" in cli("verify", tmp_path, status=1).stdout
