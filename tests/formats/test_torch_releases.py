"""--for torch, against the pickles that each release really wrote."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._containers.pickles.inert import Record, Tensor, global_of
from reshard._containers.torch_load import load_torch
from reshard._storage.reader import Reader
from tests.releases.torch_releases import ALL
from tests.support.corpus import checkpoint
from tests.support.releases import RECORDED

RANKS = {"one": 1, "ranks": 2, "hsdp": 4}
OF_THE_PROCESS = ("_hash", "_thread_id")


def described(value):
    if isinstance(value, Record):
        fields = {k: described(v) for k, v in value.fields.items() if k not in OF_THE_PROCESS}
        return {"class": value.origin, "args": described(value.args), **fields}
    if isinstance(value, Tensor):
        return value.node.dtype.name, value.node.shape
    if isinstance(value, list | tuple):
        return list(map(described, value))
    return global_of(value) or value


def first_dtensor(path):
    with Reader() as reader:
        _, kind, _, (_, slots) = next(iter(load_torch(reader.open(str(path))).values())).args
    return kind.origin, slots["_spec"]


def last_file(folder):
    return max(folder.glob("model_*"))


def assert_has_all_of(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() >= theirs.keys()
        for key, value in theirs.items():
            assert_has_all_of(ours[key], value)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_has_all_of(*pair)
    else:
        assert ours == theirs


@pytest.fixture
def weights(tmp_path):
    save_file({"0.weight": torch.ones(5, 3)}, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def mesh_in(folder):
    return first_dtensor(last_file(folder))[1].fields["mesh"].fields


@pytest.mark.parametrize("mesh", ["one", "ranks"])
@pytest.mark.parametrize("release", ALL)
def test_each_attribute_is_as_the_release_pickles_it(weights, tmp_path, release, mesh):
    options = {"to": "verl", "fsdp": RANKS[mesh], "for_": f"torch=={release}+cpu"}
    reshard.convert(weights, tmp_path / "out", **options)
    real = first_dtensor(RECORDED / "torch" / release / f"{mesh}.pt")
    assert_has_all_of(described(first_dtensor(last_file(tmp_path / "out"))), described(real))


@pytest.mark.parametrize("release", ALL)
def test_hsdp_keeps_its_mesh_in_another_release(tmp_path, release):
    reshard.convert(checkpoint("verl-torch26-hsdp"), tmp_path / "out", for_=f"torch=={release}")
    real = first_dtensor(RECORDED / "torch" / release / "hsdp.pt")[1]
    ours = first_dtensor(last_file(tmp_path / "out"))[1]
    for name in ("mesh", "placements"):
        assert_has_all_of(described(ours.fields[name]), described(real.fields[name]))
    assert reshard.verify(checkpoint("verl-torch26-hsdp"), tmp_path / "out").ok


@pytest.mark.parametrize(
    ("release", "releases"),
    [
        ("2.4.1", "torch>=2.4.0,<2.5.0"),
        ("2.6.0", "torch>=2.5.0,<2.10.0"),
        ("2.10.0", "torch>=2.10.0,<2.13.0"),
        ("2.13.0", "torch>=2.13.0"),
    ],
)
def test_a_recut_and_like_keep_the_form(tmp_path, release, releases):
    source = tmp_path / "source"
    source.mkdir()
    shutil.copy(RECORDED / "torch" / release / "one.pt", source / "model_world_size_1_rank_0.pt")
    for name, options, mesh in (("cut", {"fsdp": 2}, "ranks"), ("like", {"like": source}, "one")):
        report = reshard.convert(source, tmp_path / name, **options)
        real = first_dtensor(RECORDED / "torch" / release / f"{mesh}.pt")
        assert_has_all_of(described(first_dtensor(last_file(tmp_path / name))), described(real))
        assert report.loading[0] == f"It loads in {releases}"
        assert bool(report.warnings) == ("<" in releases)


def test_attributes_of_releases_that_were_only_read(weights, tmp_path):
    reshard.convert(weights, tmp_path / "default", to="verl")
    reshard.convert(checkpoint("verl-fsdp2"), tmp_path / "kept")
    for name in ("default", "kept"):  # From 2.15 on, comparing two meshes reads it.
        assert mesh_in(tmp_path / name)["_preserve_rank_order"] is False


@pytest.mark.parametrize(
    ("version", "device"),
    [
        ("2.11.0+cu128", "cuda"),
        ("2.7.1+rocm6.3", "cuda"),
        ("2.8.0a0+5228986c39.nv25.06", "cuda"),
        ("2.6.0+cpu.cxx11.abi", "cpu"),
        ("2.13.0+xpu", "xpu"),
        ("2.9.0+npu", "npu"),
    ],
)
@pytest.mark.parametrize("layout", [(), ("--fsdp", 2)])
def test_the_suffix_sets_the_device(cli, tmp_path, version, device, layout):
    out = tmp_path / "out"
    result = cli("convert", checkpoint("verl-fsdp2"), out, "--for", f"torch=={version}", *layout)
    mesh = mesh_in(out)
    assert mesh.get("_device_type", mesh.get("device_type")) == device
    assert f"The device type of its mesh is {device}\n" in result.stdout


def test_the_default_says_what_it_chose(cli, weights, tmp_path):
    said = cli("convert", weights, tmp_path / "out", "--to", "verl", "--fsdp", 2).stdout
    device = mesh_in(tmp_path / "out")["_device_type"]
    assert f"its mesh is {device}, going by the torch on this machine" in said
    assert "It loads in torch>=2.13.0" in said and "--for torch==2.11.0" in said
    assert "load_contents=[model], strategy=fsdp or fsdp2" in said


@pytest.mark.parametrize(
    ("releases", "status", "words"),
    [
        (("2.6.0", "2.11.0"), 1, "No one result serves"),
        (("2.6.0+cpu", "2.8.0+cu128"), 2, "one device type"),
    ],
)
def test_releases_that_disagree(cli, weights, tmp_path, releases, status, words):
    options = [word for release in releases for word in ("--for", f"torch=={release}")]
    result = cli("convert", weights, tmp_path / "out", "--to", "verl", *options, status=status)
    assert words in result.stderr and not (tmp_path / "out").exists()


def test_adam_groups_gain_what_dcp_load_asks_for(tmp_path):
    import torch.distributed.checkpoint as dcp

    moments = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2), "step": torch.tensor(1.0)}
    groups = [{"lr": 0.1, "amsgrad": False, "params": ["weight"]}]
    state = {"state": {"weight": moments}, "param_groups": groups}
    dcp.save({"model": {"weight": torch.ones(2)}, "optim": state}, checkpoint_id=tmp_path / "old")
    for name, wish, is_there in (("kept", (), False), ("new", "torch==2.7.0", True)):
        report = reshard.convert(tmp_path / "old", tmp_path / name, fsdp=2, for_=wish)
        keys = dcp.FileSystemReader(tmp_path / name).read_metadata().state_dict_metadata
        assert ("optim.param_groups.0.decoupled_weight_decay" in keys) == is_there
        assert any("decoupled_weight_decay" in text for text in report.warnings) != is_there
