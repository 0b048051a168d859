"""DCP variants that the real torch writes here, and what the real torch makes of ours."""

import io
import pickle
import shutil
import zipfile
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

import reshard
from tests.support.corpus import cases, checkpoint, copy_of, truth
from tests.support.dcp import chunks_of, index_of, save, tensors_of, tree_in
from tests.support.tensors import assert_same, comparable, stored, tree_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

OWN_LAYOUT = [
    "dcp-fsdp2-tp2",
    "dcp-fsdp2-adam-uneven",
    "dcp-hsdp-moe",
    "dcp-mixed-dtypes",
    "dcp-torch21",
]


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return {
        "model.layers.0.weight": torch.randn(300, 200),
        "model.layers.1.weight": torch.randn(200, 300).T,
        "model.layers.2.weight": torch.randn(300, 200),
        "lm_head.weight": torch.randn(5, 3).bfloat16(),
    }


def adam_state(names):
    slots = {"step": torch.tensor(3.0), "exp_avg": torch.ones(2), "exp_avg_sq": torch.zeros(2)}
    return {
        "state": dict.fromkeys(names, slots),
        "param_groups": [{"lr": 0.1, "params": list(names)}],
    }


def kinds(cli, folder):
    return {name: t["kind"] for name, t in cli("inspect", folder, "--json").json["tensors"].items()}


@pytest.mark.parametrize(
    "options",
    [
        {"_extensions": [ZStandard()]},
        {"thread_count": 3},
        {"single_file_per_rank": False},
        {"serialization_format": SerializationFormat.SAFETENSORS, "thread_count": 2},
    ],
    ids=["zstd", "threads", "file-per-item", "safetensors"],
)
@pytest.mark.parametrize("memory", ["256MiB", "16KiB"])
def test_writer_options(tmp_path, weights, options, memory):
    if "serialization_format" in options:
        weights = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    state = {"model": weights, "step": 7, "note": ("a", 1)}
    source = save(state, tmp_path / "in", **options)
    reshard.merge(source, tmp_path / "merged", max_memory=memory)
    assert_same(tmp_path / "merged", weights)
    reshard.convert(source, tmp_path / "out", fsdp=3, max_memory=memory)
    assert comparable(tree_in(tmp_path / "out")) == comparable(state)


def test_chunks_saved_without_checksums(tmp_path, weights):
    torch.serialization.set_crc32_options(False)
    try:
        source = save(weights, tmp_path / "in")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(dict(reshard.open(source).full()), weights)


def test_an_unknown_extension_is_refused(cli, tmp_path, weights):
    source = save(weights, tmp_path / "in", _extensions=[ZStandard()])
    index = source / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"stream.zstd/1", b"stream.rot1/1"))
    assert "stream.rot1/1" in cli("merge", source, tmp_path / "out", status=1).stderr


NAMES = ["model.layers.0.weight", "lm_head.weight"]
MODEL = dict.fromkeys(NAMES, torch.ones(2))
STATE = adam_state(NAMES)
FLAT_STATE = {f"state.{n}.{slot}": v for n in NAMES for slot, v in STATE["state"][n].items()}
NESTINGS = {
    "top": {**MODEL, "optimizer": STATE, "train_state": {"tokens": torch.tensor(9)}},
    "model": {"model": MODEL, "optim": STATE, "tokens": torch.tensor(9)},
    "app": {"app": {"model": MODEL, "optim": STATE, "rng": {"cpu": torch.ones(4)}}},
    "lightning": {"state_dict": MODEL, "optimizer_0": STATE, "loops": {"epoch": torch.tensor(1)}},
    "own name": {"policy": MODEL, "adam": STATE, "step": torch.tensor(9)},
    "train_state": {"train_state": {"model": MODEL, "optim": STATE, "step": torch.tensor(9)}},
    "teacher": {**MODEL, "optimizer": STATE, "teacher": {"model": {NAMES[0]: torch.zeros(2)}}},
    "data": {**MODEL, "optimizer": STATE, "data": {"weights": [torch.ones(3)]}},
    "in the optimizer": {"app": {"model": MODEL, **STATE}, "step": torch.tensor(9)},
    "ema": {"ema": {NAMES[0]: torch.zeros(2)}, "model": MODEL, "optimizer": STATE},
    "torchtitan": {
        **MODEL,
        "optimizer": {**FLAT_STATE, f"param_groups.{NAMES[0]}.lr": 0.1},
        "train_state": {"step": torch.tensor(9)},
    },
    "wrappers": {
        "model": {
            "_orig_mod.model.layers.0._checkpoint_wrapped_module.weight": torch.ones(2),
            "_orig_mod._fsdp_wrapped_module.lm_head.weight": torch.ones(2),
        },
        "optimizer": adam_state([f"_orig_mod.{name}" for name in NAMES]),
        "step": torch.tensor(9),
    },
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_the_ways_that_trainers_nest_keys(cli, tmp_path, nesting):
    source = save(NESTINGS[nesting], tmp_path / "in")
    found = kinds(cli, source)
    assert [name for name, kind in found.items() if kind == "weight"] == NAMES
    assert {name for name, kind in found.items() if kind == "optimizer"} == {
        f"{name}.{slot}" for name in NAMES for slot in ("step", "exp_avg", "exp_avg_sq")
    }
    assert list(found.values()).count("other") == 1
    cli("convert", source, tmp_path / "out", "--fsdp", "2")
    assert comparable(tree_in(tmp_path / "out")) == comparable(tree_in(source))


@pytest.mark.parametrize(
    "state",
    [MODEL, {"model": MODEL}, {"app": {"model": MODEL}}, {"model": MODEL, "optimizer": STATE}],
    ids=["top", "model", "app", "optimizer"],
)
def test_an_index_without_planner_data(cli, tmp_path, state):
    source = save(state, tmp_path / "in")
    index = index_of(source)
    index.planner_data = None
    (source / ".metadata").write_bytes(pickle.dumps(index))
    assert [name for name, kind in kinds(cli, source).items() if kind == "weight"] == NAMES


def test_a_wrapper_name_inside_a_segment_stays(tmp_path):
    source = save({"my_orig_mod.weight": torch.ones(2)}, tmp_path / "in")
    assert list(reshard.open(source)) == ["my_orig_mod.weight"]


def test_two_models_keep_their_containers(tmp_path):
    source = save(
        {"generator": {"fc.weight": torch.ones(2)}, "critic": {"fc.weight": torch.zeros(2)}},
        tmp_path / "in",
    )
    assert sorted(reshard.open(source)) == ["critic.fc.weight", "generator.fc.weight"]


def test_values_of_any_class_survive(tmp_path, weights):
    state = {"model": weights, "ratio": Fraction(1, 3), "pair": (torch.ones(2), torch.zeros(3))}
    reshard.convert(save(state, tmp_path / "in"), tmp_path / "out", fsdp=2)
    assert comparable(tree_in(tmp_path / "out")) == comparable(state)


def test_values_pass_between_dcp_and_a_torch_file(tmp_path, weights):
    state = {"model": weights, "ratio": Fraction(1, 3), "pair": (torch.ones(2), torch.zeros(3))}
    reshard.convert(save(state, tmp_path / "in"), tmp_path / "all.pt")
    assert comparable(torch.load(tmp_path / "all.pt", weights_only=False)) == comparable(state)
    reshard.convert(tmp_path / "all.pt", tmp_path / "back", to="dcp")
    assert comparable(tree_in(tmp_path / "back")) == comparable(state)


def test_a_value_before_the_hugging_face_writers_header(tmp_path, weights):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "in"), save_distributed=True)
    dense = {name: tensor.contiguous() for name, tensor in weights.items()}
    dcp.save({**dense, "step": 3}, storage_writer=writer, no_dist=True)
    assert next((tmp_path / "in").glob("shard-*")).read_bytes().startswith(b"PK")
    assert_same(dict(reshard.open(tmp_path / "in").full()), weights)


@pytest.mark.parametrize("lost", ["shard-00003-*", "shard-00003-model-00002-*", "shard-00002-*"])
def test_lost_files_of_the_hugging_face_writer_are_noticed(cli, tmp_path, lost):
    source = copy_of("dcp-hf-writer", tmp_path)
    for path in source.glob(lost):
        path.unlink()
    assert "missing" in cli("merge", source, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize("case", cases("dcp"))
def test_torch_loads_another_world_size(tmp_path, case):
    reshard.convert(checkpoint(case), tmp_path, fsdp=7)
    for index in tmp_path.rglob(".metadata"):
        loaded = tensors_of(index.parent)
        if case in ("dcp-safetensors", "dcp-hf-writer"):  # torch cannot load these as they are.
            assert_same({k.removeprefix("model."): v for k, v in loaded.items()}, truth(case))
        else:
            assert_same(loaded, tensors_of(checkpoint(case) / index.parent.relative_to(tmp_path)))
    assert len(list(tmp_path.rglob("__6_0.distcp"))) == (2 if case == "dcp-accelerate" else 1)


def test_fsdp_cuts_as_torch_chunk_does(tmp_path):
    reshard.convert(checkpoint("dcp-fsdp2-tp2"), tmp_path, fsdp=7)
    for name, tensor in stored(truth("dcp-fsdp2-tp2")).items():
        assert [(shape, file) for _, shape, file in chunks_of(tmp_path)[name]] == [
            (tuple(part.shape), f"__{rank}_0.distcp") for rank, part in enumerate(tensor.chunk(7))
        ]


@pytest.mark.parametrize("case", OWN_LAYOUT)
def test_with_no_layout_the_sources_own_stays(tmp_path, case):
    reshard.convert(checkpoint(case), tmp_path)
    assert chunks_of(tmp_path) == chunks_of(checkpoint(case))
    assert comparable(tree_in(tmp_path)) == comparable(tree_in(checkpoint(case)))


def test_every_item_has_true_checksums(tmp_path):
    reshard.convert(checkpoint("dcp-mixed-dtypes"), tmp_path, fsdp=3, max_memory=512)
    for info in index_of(tmp_path).storage_data.values():
        item = (tmp_path / info.relative_path).read_bytes()[info.offset :][: info.length]
        assert zipfile.ZipFile(io.BytesIO(item)).testzip() is None


def test_like_takes_containers_dtypes_and_shards_and_reads_no_values(tmp_path):
    case = "dcp-fsdp2-adam-uneven"
    template = copy_of(case, tmp_path)
    for path in template.glob("*.distcp"):
        path.unlink()
    reshard.merge(checkpoint(case), tmp_path / "half.safetensors", dtype="bf16", names="keep")
    reshard.convert(tmp_path / "half.safetensors", tmp_path / "out", like=template, state="model")
    expected = {f"model.{k}": v.bfloat16().float() for k, v in stored(truth(case)).items()}
    assert_same(tensors_of(tmp_path / "out"), expected)
    assert chunks_of(tmp_path / "out").items() <= chunks_of(checkpoint(case)).items()


def test_like_refuses_what_does_not_fit(cli, tmp_path):
    template = save({"a.weight": torch.ones(2, 3)}, tmp_path / "template")
    for state, words in (
        ({"a.weigth": torch.ones(2, 3)}, "Did you mean a.weigth"),
        ({"a.weight": torch.ones(3, 2)}, "[3, 2], but [2, 3]"),
        ({"a.weight": torch.ones(2, 3).int()}, "int32, but float32"),
    ):
        torch.save(state, tmp_path / "in.pt")
        result = cli("convert", tmp_path / "in.pt", tmp_path / "out", "--like", template, status=1)
        assert words in result.stderr


def test_replicated_tensors_balance_the_files(tmp_path):
    buffers = {f"table{n}": torch.ones(1000 * n) for n in range(1, 13)}
    source = save({"model": {"w": torch.ones(1, 20_000)}, "buffers": buffers}, tmp_path / "in")
    sizes = [
        s
        for name, s in reshard.convert(source, tmp_path / "out", fsdp=4).files.items()
        if "distcp" in name
    ]
    assert len(sizes) == 4
    assert max(sizes) < 1.1 * min(sizes)


def test_side_files_survive_and_other_checkpoints_stay_behind(tmp_path):
    source = copy_of("dcp-accelerate", tmp_path)
    (source / "logs").mkdir()
    sides = {"scheduler.bin": b"schedule", "random_states_0.pkl": b"", "logs/run.txt": b"text"}
    for name, content in sides.items():
        (source / name).write_bytes(content)
    shutil.copytree(checkpoint("hf-safetensors"), source / "export")
    report = reshard.convert(source, source / "converted", fsdp=1)
    assert tree_of(source / "converted").items() >= sides.items()
    assert not (source / "converted" / "export").exists()
    assert list(report.dropped) == ["export/"]
