"""Sparse, meta, quantized and other tensors that reshard cannot read, as torch saves them."""

import warnings
from importlib import import_module

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import reshard
from tests.support import corpus, dcp
from tests.support.tensors import assert_same, stored

pytestmark = pytest.mark.filterwarnings("ignore")

DENSE = torch.arange(16.0).reshape(4, 4).triu()
WEIGHTS = {"fc.weight": DENSE + 1, "fc.bias": DENSE[0]}


def with_attribute(tensor):
    tensor.remark = "kept"
    return tensor


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    KINDS = {
        "coo": (DENSE.to_sparse(), "a sparse tensor"),
        "csr": (DENSE.to_sparse_csr(), "a sparse tensor"),
        "csc": (DENSE.to_sparse_csc(), "a sparse tensor"),
        "bsr": (DENSE.to_sparse_bsr((2, 2)), "a sparse tensor"),
        "bsc": (DENSE.to_sparse_bsc((2, 2)), "a sparse tensor"),
        "parameter": (torch.nn.Parameter(DENSE.to_sparse()), "a sparse tensor"),
        "attribute": (with_attribute(DENSE.to_sparse()), "a sparse tensor"),
        "meta": (DENSE.to("meta"), "a meta tensor"),
        "qint8": (torch.quantize_per_tensor(DENSE, 0.5, 1, torch.qint8), "quantized tensors"),
        "qint32": (torch.quantize_per_tensor(DENSE, 0.5, 1, torch.qint32), "quantized tensors"),
        "channels": (
            torch.quantize_per_channel(DENSE, DENSE[0] + 1, torch.arange(4), 0, torch.quint8),
            "quantized tensors",
        ),
        "nested": (torch.nested.nested_tensor([DENSE[0], DENSE[1, :3]]), "a nested tensor"),
        "jagged": (
            torch.nested.nested_tensor([DENSE[:1], DENSE[1:]], layout=torch.jagged),
            "a NestedTensor",
        ),
        "conjugate": (torch.complex(DENSE, DENSE).conj(), "a pending conjugation"),
        "bits": (DENSE.to(torch.uint8).view(torch.bits8), "torch.bits8"),
    }
each_kind = pytest.mark.parametrize("kind", KINDS)
SPARSE = KINDS["coo"][0]


def load(path):
    return torch.load(path, weights_only=False)


def contents(tensor):
    form = type(tensor), tensor.layout, tensor.dtype, tensor.device, tensor.requires_grad
    form += (getattr(tensor, "remark", None),)
    if tensor.is_meta:
        return form, tensor.shape
    if tensor.is_nested:
        return form, [part.tolist() for part in tensor.unbind()]
    if tensor.dtype == torch.bits8:
        return form, tensor.view(torch.uint8).tolist()
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return form, plain.resolve_conj().tolist()


def edit(file, change):
    root = load(file)
    change(root)
    torch.save(root, file)


@each_kind
def test_one_beside_the_model_is_left_out_of_a_merge(cli, tmp_path, kind):
    tensor, noun = KINDS[kind]
    torch.save({"model": WEIGHTS, "graph": tensor, "stats": {"seen": tensor}}, tmp_path / "in.pt")
    dropped = cli("merge", tmp_path / "in.pt", tmp_path / "out", "--json").json["dropped"]
    assert dropped.keys() == {"graph", "stats.seen"}
    assert noun in dropped["graph"]
    assert_same(tmp_path / "out", WEIGHTS)
    cli("inspect", tmp_path / "in.pt")
    assert "graph" in reshard.verify(tmp_path / "in.pt", tmp_path / "out").not_compared


@each_kind
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_file_takes_it_as_it_was(tmp_path, kind, is_zip):
    tensor = KINDS[kind][0]
    state = {"model": WEIGHTS, "graph": tensor}
    torch.save(state, tmp_path / "in.pt", _use_new_zipfile_serialization=is_zip)
    assert not reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", verify=True).dropped
    assert contents(load(tmp_path / "out.pt")["graph"]) == contents(tensor)


@each_kind
@pytest.mark.parametrize("container", [None, "model"])
def test_a_weight_is_refused_until_it_is_excluded(cli, tmp_path, kind, container):
    tensor, noun = KINDS[kind]
    model, source = {**WEIGHTS, "adjacency": tensor}, tmp_path / "in.pt"
    torch.save({container: model, "epoch": 3} if container else model, source)
    for command in ("merge", "convert"):
        said = cli(command, source, tmp_path / "out", status=1).stderr
        assert "adjacency is " in said and noun in said and "--exclude" in said
    assert noun in cli("inspect", source, status=1).stdout
    report = reshard.merge(source, tmp_path / "out", exclude="adjacency")
    assert report.dropped["adjacency"] == "matched by --exclude"
    assert_same(tmp_path / "out", WEIGHTS)


def test_an_average_does_not_stand_in_for_a_model_without_values(tmp_path):
    empty = {name: weight.to("meta") for name, weight in WEIGHTS.items()}
    torch.save({"model": empty, "ema": WEIGHTS}, tmp_path / "in.pt")
    with pytest.raises(reshard.CheckpointError, match=r"fc\.weight is a meta tensor.*fc\.bias"):
        reshard.merge(tmp_path / "in.pt", tmp_path / "out")
    reshard.merge(tmp_path / "in.pt", tmp_path / "out", include="ema.*")
    assert_same(tmp_path / "out", WEIGHTS)


@pytest.mark.parametrize("has_model", [True, False])
def test_a_group_that_becomes_the_model_is_held_to_the_same(tmp_path, has_model):
    state = {"ema": {**WEIGHTS, "adjacency": SPARSE}} | ({"model": WEIGHTS} if has_model else {})
    torch.save(state, tmp_path / "in.pt")
    include = ["ema.*"] if has_model else []
    with pytest.raises(reshard.CheckpointError, match=r"ema\.adjacency is a sparse tensor"):
        reshard.merge(tmp_path / "in.pt", tmp_path / "out", include=include)
    reshard.merge(tmp_path / "in.pt", tmp_path / "out", include=include, exclude="ema.adjacency")
    assert_same(tmp_path / "out", WEIGHTS)


@pytest.mark.parametrize("layer", [torch.nn.Linear, torch.nn.LSTM])
@pytest.mark.parametrize("save", [torch.save, dcp.save], ids=["torch", "dcp"])
def test_the_packed_weights_of_a_quantized_module_are_not_lost(tmp_path, layer, save):
    model = torch.nn.Sequential(torch.nn.LayerNorm(4), layer(4, 4))
    save(torch.ao.quantization.quantize_dynamic(model).state_dict(), tmp_path / "in.pt")
    with pytest.raises(reshard.CheckpointError, match=r"torch\.ao's quantized tensors"):
        reshard.merge(tmp_path / "in.pt", tmp_path / "out")


def test_sparse_momentum_stops_only_the_jobs_that_want_it(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(8, 4, sparse=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    state = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
    source = tmp_path / "last.ckpt"
    torch.save({**state, "pytorch-lightning_version": "2.6.6", "epoch": 0}, source)
    report = reshard.merge(source, tmp_path / "out")
    assert "a sparse tensor outside the model" in report.dropped.values()
    assert_same(tmp_path / "out", model.state_dict())
    for to in ("dcp", "torch", "deepspeed"):
        with pytest.raises(reshard.Error, match=r"momentum_buffer is a sparse.*--state model"):
            reshard.convert(source, tmp_path / to, to=to)
    with pytest.raises(reshard.Error, match="momentum_buffer is a sparse tensor"):
        reshard.open(source, state="optimizer")


@pytest.mark.parametrize("kind", ["coo", "meta", "qint8"])
def test_a_value_of_dcp_may_hold_one(tmp_path, kind):
    tensor = KINDS[kind][0]
    source = dcp.save({"model": WEIGHTS, "graph": (tensor, 1)}, tmp_path / "in")
    assert "graph" in reshard.merge(source, tmp_path / "out").dropped
    reshard.convert(source, tmp_path / "recut", fsdp=2)
    reshard.convert(source, tmp_path / "one.pt")
    reshard.convert(tmp_path / "one.pt", tmp_path / "again", to="dcp")
    for name in ("recut", "again"):
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    for name in ("one", "recut", "again"):
        assert contents(load(tmp_path / f"{name}.pt")["graph"][0]) == contents(tensor)


@pytest.mark.parametrize("kind", ["qint8", "qint32"])
@pytest.mark.parametrize("large_index", [0, 1 << 20])
def test_a_key_of_dcp_may_be_one(cli, tmp_path, monkeypatch, kind, large_index):
    monkeypatch.setattr(import_module("reshard._formats.dcp.read"), "LARGE_INDEX", large_index)
    tensor, noun = KINDS[kind]
    state = {"model": WEIGHTS, "graph": tensor, "stats": {"seen": tensor}}
    source = dcp.save(state, tmp_path / "in")
    dropped = reshard.merge(source, tmp_path / "out").dropped
    assert noun in dropped["graph"] and noun in dropped["stats.seen"]
    assert_same(tmp_path / "out", WEIGHTS)
    cli("inspect", source)
    assert "graph" in reshard.verify(source, tmp_path / "out").not_compared
    reshard.convert(source, tmp_path / "one.pt")
    assert contents(load(tmp_path / "one.pt")["stats"]["seen"]) == contents(tensor)


def test_torch_loads_one_from_a_recut_dcp(tmp_path):
    tensor = KINDS["qint8"][0]
    source = dcp.save({"model": WEIGHTS, "stats": {"seen": tensor}}, tmp_path / "in")
    reshard.convert(source, tmp_path / "recut", fsdp=2, verify=True)
    state = {"stats": {"seen": torch.quantize_per_tensor(DENSE * 0, 0.5, 1, torch.qint8)}}
    torch.distributed.checkpoint.load(state, checkpoint_id=tmp_path / "recut", no_dist=True)
    assert contents(state["stats"]["seen"]) == contents(tensor)


def test_a_weight_of_dcp_is_refused_until_it_is_excluded(tmp_path):
    source = dcp.save({"model": {**WEIGHTS, "table": KINDS["qint8"][0]}}, tmp_path / "in")
    with pytest.raises(reshard.CheckpointError, match=r"table is one of torch\.ao's.*--exclude"):
        reshard.merge(source, tmp_path / "out")
    reshard.merge(source, tmp_path / "out", exclude="table")
    assert_same(tmp_path / "out", WEIGHTS)


@pytest.mark.parametrize("key", ["table", "fc._packed_params._packed_params"])
def test_a_weight_of_dcp_whose_bytes_are_lost_is_no_other_value(tmp_path, key):
    tensor = KINDS["qint8"][0]
    state = {"model": {**WEIGHTS, key: tensor if key == "table" else (tensor, None)}}
    writer = torch.distributed.checkpoint.FileSystemWriter(tmp_path, single_file_per_rank=False)
    torch.distributed.checkpoint.save(state, storage_writer=writer, no_dist=True)
    places = torch.distributed.checkpoint.FileSystemReader(tmp_path).read_metadata().storage_data
    (file,) = (at.relative_path for index, at in places.items() if index.fqn == f"model.{key}")
    (tmp_path / file).unlink()
    with pytest.raises(reshard.CheckpointError, match=file):
        reshard.merge(tmp_path, tmp_path / "out")


def test_megatrons_dcp_does_not_pass_over_such_a_weight(tmp_path):
    source = corpus.copy_of("megatron-dist-llama-tp2pp2", tmp_path)
    folder = next(source.rglob(".metadata")).parent
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    for file in (*folder.glob("*.distcp"), folder / ".metadata"):
        file.unlink()
    dcp.save({**load(tmp_path / "whole.pt"), "decoder.table": KINDS["qint8"][0]}, folder)
    with pytest.raises(reshard.CheckpointError, match=r"decoder\.table is one of torch\.ao's"):
        reshard.merge(source, tmp_path / "out", names="keep")


TRAINERS = {
    "megatron-legacy-llama-tp2pp2": ("model_optim_rng.pt", "model", {"tp": 1, "pp": 1}),
    "megatron-dist-llama-tp2pp2": ("common.pt", None, {"tp": 1, "pp": 1}),
    "deepspeed-zero2-fp16": ("*model_states.pt", "module", {"to": "deepspeed", "fsdp": 3}),
    "deepspeed-zero3-tied-uneven": ("*model_states.pt", "module", {"to": "deepspeed", "fsdp": 2}),
}


@pytest.mark.parametrize("kind", ["csr", "meta", "qint8"])
@pytest.mark.parametrize("case", TRAINERS)
def test_a_trainers_own_value_may_be_one(tmp_path, case, kind):
    (files, _, options), (tensor, noun) = TRAINERS[case], KINDS[kind]
    source = corpus.copy_of(case, tmp_path)
    for file in source.rglob(files):
        edit(file, lambda root: root.update(graph=tensor))
    assert noun in reshard.merge(source, tmp_path / "out").dropped["graph"]
    assert reshard.verify(corpus.checkpoint(case), tmp_path / "out").ok
    reshard.convert(source, tmp_path / "recut", **options)
    assert contents(load(min((tmp_path / "recut").rglob(files)))["graph"]) == contents(tensor)


@pytest.mark.parametrize(
    ("case", "files", "container"),
    [
        *(
            (case, files, container)
            for case, (files, container, _) in TRAINERS.items()
            if container
        ),
        ("deepspeed-3d-pipeline-tied", "layer_02*", None),
        ("verl-fsdp2", "model_world_size*", None),
        ("hf-bin-tied", "pytorch_model-00001*.bin", None),
    ],
)
def test_no_reader_passes_over_such_a_weight(tmp_path, case, files, container):
    source = corpus.copy_of(case, tmp_path)
    for file in source.rglob(files):
        edit(file, lambda root: (root[container] if container else root).update(adjacency=SPARSE))
    with pytest.raises(reshard.CheckpointError, match="adjacency is a sparse tensor"):
        reshard.merge(source, tmp_path / "out")
    reshard.merge(source, tmp_path / "out", exclude="*adjacency")
    reshard.merge(corpus.checkpoint(case), tmp_path / "expected")
    assert_same(tmp_path / "out", stored(tmp_path / "expected"))
