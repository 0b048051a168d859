"""Paddle variants that the real Paddle writes here, and what the real Paddle makes of ours."""

import pickle
import sys
import types

import numpy as np
import pytest
import torch

import reshard
from tests.support.corpus import cases, checkpoint, copy_of, truth
from tests.support.processes import on_paddle_ranks, python
from tests.support.tensors import assert_same, stored

PROGRAM = "-m", "tests.programs.paddle_formats"


def judged(test):
    return pytest.mark.framework(pytest.mark.xdist_group("paddle")(test))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    python(*PROGRAM, "save", folder)
    return folder


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, saved):
    folder = tmp_path_factory.mktemp("loaded")
    for case in cases("paddle"):
        reshard.convert(checkpoint(case), folder / case)
        reshard.convert(checkpoint(case), folder / f"{case}-fsdp", fsdp=5)
    reshard.convert(
        checkpoint("dcp-hsdp-moe"), folder / "from-dcp", to="paddle", names="keep", fsdp=3
    )
    reshard.convert(saved / "trainer", folder / "trainer", fsdp=2)
    reshard.merge(checkpoint("paddle-tp2-bf16"), folder / "merged.pdparams")
    reshard.convert(saved / "nested.pdparams", folder / "nested.pdparams")
    python(*PROGRAM, "load", folder)
    return folder


@judged
@pytest.mark.parametrize("name", ["protocol2", "protocol3", "protocol4", "nested"])
def test_plain_files(saved, tmp_path, name):
    reshard.merge(saved / f"{name}.pdparams", tmp_path)
    assert_same(tmp_path, saved / "truth.safetensors")


@judged
def test_dtypes_that_only_the_index_knows(saved):
    expected = np.load(saved / "dtypes.npz")
    for name, tensor in reshard.open(saved / "dtypes").full():
        assert str(tensor.dtype) == f"torch.{'bool' if name == 'mask' else name}"
        assert np.array_equal(tensor.float().numpy(), expected[name])


@judged
def test_the_trainers_three_folders(saved, loaded, tmp_path):
    assert list(reshard.open(saved / "trainer")) == ["fc.weight"]
    reshard.merge(saved / "trainer", tmp_path, state="all")
    assert_same(tmp_path, saved / "trainer.safetensors")
    assert_same(loaded / "trainer.loaded", saved / "trainer.safetensors")
    assert sorted(path.name for path in (loaded / "trainer").iterdir()) == [
        *("master_weight", "model_state", "optimizer_state", "trainer_state.json")
    ]


@judged
def test_an_index_older_than_its_data(cli, saved, tmp_path):
    assert "different saves" in cli("merge", saved / "stale", tmp_path / "out", status=1).stderr
    problems = cli("inspect", saved / "stale", "--json", status=1).json["problems"]
    assert any("[3, 2]" in problem for problem in problems)
    assert any("old index" in problem for problem in problems)


@judged
def test_the_api_gives_and_fills_paddle_tensors(saved):
    expected = stored(saved / "truth.safetensors")
    assert_same(saved / "full.loaded", expected)
    assert_same(saved / "layer.loaded", {k: v for k, v in expected.items() if k[0].isdigit()})


@judged
@pytest.mark.parametrize("layout", ["", "-fsdp"])
@pytest.mark.parametrize("case", cases("paddle"))
def test_paddle_loads_what_is_written(loaded, case, layout):
    containers = ("model.", "optimizer.") if case == "paddle-dp2-nested" else ("", "")
    expected = {
        container + name: tensor
        for container, state in zip(containers, ("weights", "optimizer"), strict=True)
        if truth(case, state).exists()
        for name, tensor in stored(truth(case, state)).items()
    }
    assert_same(loaded / f"{case}{layout}.loaded", expected)


@judged
def test_paddle_loads_other_sources_and_single_files(saved, loaded):
    assert_same(loaded / "from-dcp.loaded", truth("dcp-hsdp-moe"))
    assert_same(loaded / "merged.pdparams.loaded", truth("paddle-tp2-bf16"))
    assert_same(loaded / "nested.pdparams.loaded", saved / "truth.safetensors")


@pytest.mark.framework
def test_paddle_loads_on_several_ranks(tmp_path):
    reshard.convert(checkpoint("paddle-tp2-bf16"), tmp_path / "tp2", fsdp=3)
    reshard.convert(checkpoint("paddle-tp2-bf16"), tmp_path / "own")
    on_paddle_ranks(2, *PROGRAM, "load", tmp_path)
    for name in ("tp2", "own"):
        halves = [stored(tmp_path / f"{name}.{number}.loaded") for number in range(2)]
        joined = {key: torch.cat([half[key] for half in halves], -1) for key in halves[0]}
        assert_same(joined, truth("paddle-tp2-bf16"))


@pytest.mark.parametrize("case", ["paddle-tp2-pp2", "paddle-dp2-tp2-replicas", "paddle-dp2-nested"])
def test_with_no_layout_the_sources_own_stays(cli, tmp_path, case):
    def shards(folder):
        tensors = cli("inspect", folder, "--json").json["tensors"]
        return {
            name: sorted((s["file"], s["offset"], s["shape"]) for s in tensor["shards"])
            for name, tensor in tensors.items()
        }

    cli("convert", checkpoint(case), tmp_path)
    assert shards(tmp_path) == shards(checkpoint(case))


def test_an_older_save_is_chosen_by_its_index(cli):
    folder = checkpoint("paddle-two-ids")
    assert sorted(cli("inspect", folder / "0.metadata", "--json").json["files"]) == [
        *("0.metadata", "0_0.distcp", "1_0.distcp")
    ]
    assert "1.metadata" in cli("inspect", folder).stdout


def test_a_newer_save_without_its_index_is_not_passed_over(cli, tmp_path):
    source = copy_of("paddle-two-ids", tmp_path)
    (source / "1.metadata").unlink()
    assert "1.metadata is missing" in cli("merge", source, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    ("module", "fields"),
    [
        ("paddle.distributed.checkpoint.metadata", {}),
        ("paddle.distributed.checkpoint.metadata", {"dtype": "bfloat16"}),
        (
            "paddle.distributed.flex_checkpoint.dcp.metadata",
            {"dtype": "bfloat16", "global_shape": (3, 4)},
        ),
    ],
    ids=["2.6", "3.0", "3.2"],
)
def test_the_indexes_of_older_versions(tmp_path, monkeypatch, module, fields):
    """Python's own pickle writes objects with the fields that those versions had."""
    classes = types.ModuleType(module)
    for name in (module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1)):
        monkeypatch.setitem(sys.modules, name, classes)

    def new(kind, **state):
        if not hasattr(classes, kind):
            setattr(classes, kind, type(kind, (), {"__module__": module}))
        made = getattr(classes, kind)()
        vars(made).update(state)
        return made

    whole = torch.arange(12.0).view(3, 4).bfloat16()
    parts, files = [], {}
    for rank, (start, stop) in enumerate([(0, 3), (3, 4)]):
        block = whole[:, start:stop].contiguous().view(torch.uint16).numpy()
        (tmp_path / f"{rank}_0.distcp").write_bytes(pickle.dumps({"w": block}, 4))
        parts.append(
            new("LocalTensorMetadata", global_offset=(0, start), local_shape=block.shape, **fields)
        )
        files[new("LocalTensorIndex", tensor_key="w", global_offset=(0, start))] = (
            f"{rank}_0.distcp"
        )
    index = new("Metadata", state_dict_metadata={"w": parts}, storage_metadata=files)
    (tmp_path / "0.metadata").write_bytes(pickle.dumps(index, 4))
    assert_same(dict(reshard.open(tmp_path).full()), {"w": whole})


def test_an_array_saved_in_pieces(tmp_path):
    whole = np.arange(24, dtype=np.float32)
    content = {
        "w@@.0": whole[:10],
        "w@@.1": whole[10:],
        "UnpackBigParamInfor@@": {"w": {"OriginShape": (4, 6), "slices": ["w@@.0", "w@@.1"]}},
    }
    (tmp_path / "big.pdparams").write_bytes(pickle.dumps(content, 2))
    assert np.array_equal(
        reshard.open(tmp_path / "big.pdparams", framework="numpy")["w"][...], whole.reshape(4, 6)
    )


def test_a_dtype_that_paddle_would_misread_is_refused(cli, tmp_path):
    torch.save({"w": torch.ones(2).to(torch.float8_e4m3fn)}, tmp_path / "in.pt")
    result = cli("merge", tmp_path / "in.pt", tmp_path / "out.pdparams", status=1)
    assert "float8_e4m3fn" in result.stderr
