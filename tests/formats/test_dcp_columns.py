"""A large DCP index is read into columns, with the result of the reader that takes any index."""

import copy
import dataclasses
import gc
import os
import pickle
import pickletools
import random
import shutil
import sys
import tracemalloc

import pytest

import reshard
from reshard._containers.pickles import abridging
from reshard._engine import like_chunks
from reshard._formats.dcp.index import pickle_options
from reshard._formats.dcp.index_columns import read_columns
from reshard._formats.dcp.index_records import Places, Records, Tensor
from reshard._formats.dcp.read import read_index
from reshard._pipeline.request import Request
from reshard._storage.reader import Reader
from tests.support.corpus import CORPUS
from tests.support.dcp_indexes import columns_agree, window_of

SEEDS = int(os.environ.get("RESHARD_SEEDS", "4"))
SAVED = sorted([*CORPUS.rglob(".metadata"), *(CORPUS.parent / "releases").rglob(".metadata")])
FSDP = CORPUS / "dcp-fsdp2-tp2/ckpt"


def torch_index(tensors, ranks, dice=None, stem="läyer"):
    """Torch's own objects, with a new string for each chunk's key, as gathering them leaves."""
    import torch
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries, places, files = {"step": dcp.BytesStorageMetadata()}, {}, {}
    for number in range(tensors):
        rest = [(), (300,), (2, 70_000), (2, 3, 4)][number % 4]
        order = dice.sample(range(ranks), ranks) if dice and number % 3 else range(ranks)
        corners = [torch.Size([100 * rank, *[0] * len(rest)]) for rank in order]
        chunks = [dcp.ChunkStorageMetadata(at, torch.Size([100, *rest])) for at in corners]
        entries[f"{stem}.{number}"] = dcp.TensorStorageMetadata(
            dcp.TensorProperties(torch.bfloat16), torch.Size([100 * ranks, *rest]), chunks
        )
        for rank, corner in zip(order, corners, strict=True):
            file = files.setdefault(rank, f"__{rank}_0.distcp")
            place = _StorageInfo(file, 7 ** (number % 20), 1577 + number)
            places[dcp.MetadataIndex(f"{stem}.{number}", corner, rank)] = place
    places[dcp.MetadataIndex("step")] = _StorageInfo(files[0], 0, 864)
    return dcp.Metadata(entries, {key: tuple(key.split(".")) for key in entries}, places)


def shares_left_out(data):
    """Of the boxes and of the places, the part that the unpickler never sees."""
    records = Records(window_of(data))
    fields = records.abridged.load("", pickle_options()).fields
    entries, places = fields["state_dict_metadata"].values(), fields["storage_data"]
    tensors = [entry for entry in entries if type(entry) is Tensor or entry.state]
    taken = sum(len(run.keys) for run in places if type(run) is Places)
    return (
        sum(type(entry) is Tensor for entry in tensors) / len(tensors),
        taken / (taken + sum(type(place) is not Places for place in places)),
    )


@pytest.mark.parametrize("path", SAVED, ids=lambda path: "/".join(path.parts[-4:-1]))
def test_indexes_that_frameworks_saved(path):
    data = path.read_bytes()
    assert columns_agree(data)
    if len(data) > 15_000:
        assert min(shares_left_out(data)) > 0.6


@pytest.mark.parametrize(("tensors", "ranks", "protocol"), [(400, 6, 4), (5, 1001, 5), (999, 1, 4)])
def test_many_frames_and_batches(monkeypatch, tensors, ranks, protocol):
    monkeypatch.setattr(abridging, "_AHEAD", 20_003)
    data = pickle.dumps(torch_index(tensors, ranks, random.Random(0)), protocol)
    assert len(data) > 200_000 and columns_agree(data)
    assert shares_left_out(data) == pytest.approx((1 - 1 / tensors, 1), abs=0.002)


@pytest.mark.parametrize("stem", ["生成", "Д", "a—h", "😔j", "用" * 84])
def test_names_that_hold_the_byte_of_memoize(stem):
    data = pickle.dumps(torch_index(40, 6, stem=stem))
    assert pickle.MEMOIZE in stem.encode() and columns_agree(data)
    assert min(shares_left_out(data)) > 0.9


@pytest.mark.parametrize("least", [0, 1 << 60])
@pytest.mark.parametrize("again", [lambda entry: entry, copy.copy], ids=["entry", "list"])
def test_keys_that_recall_one_long_list_of_chunks(monkeypatch, least, again):
    monkeypatch.setattr(sys.modules[read_index.__module__], "LARGE_INDEX", least)
    index = torch_index(1, 1)
    entry = index.state_dict_metadata["läyer.0"]
    entry.chunks *= 1000
    index.state_dict_metadata.update({str(number): again(entry) for number in range(1000)})
    with pytest.raises(reshard.CheckpointError, match="more chunks than it has bytes"):
        read_index(window_of(pickle.dumps(index)))


def test_an_index_that_reshard_wrote(tmp_path):
    reshard.convert(FSDP, tmp_path, fsdp=7)
    data = (tmp_path / ".metadata").read_bytes()
    assert columns_agree(data) and min(shares_left_out(data)) > 0.9


def _repeat_a_place(index):
    key, place = list(index.storage_data.items())[5]
    later = pickle.loads(pickle.dumps(key))
    object.__setattr__(later, "fqn", "another")
    index.storage_data[later] = dataclasses.replace(place, offset=5)
    object.__setattr__(later, "fqn", key.fqn)


def _change_place(**fields):
    return lambda index: vars(list(index.storage_data.values())[9]).update(fields)


def _add_an_empty_chunk(index):
    chunks = index.state_dict_metadata["läyer.4"].chunks
    kind = type(chunks[0].sizes)
    chunks.insert(0, dataclasses.replace(chunks[0], offsets=kind([200]), sizes=kind([0])))


def _keep_a_chunk(name):
    def keep(index):
        setattr(index, name, {"kept": index.state_dict_metadata["läyer.4"].chunks[1]})

    return keep


@pytest.mark.parametrize(
    ("change", "is_in_columns"),
    [
        (_repeat_a_place, True),
        (_add_an_empty_chunk, True),
        (lambda index: index.state_dict_metadata.pop("läyer.3"), True),
        (lambda index: index.state_dict_metadata["läyer.5"].chunks.clear(), True),
        (lambda index: index.storage_data.pop(list(index.storage_data)[9]), True),
        (_change_place(transform_descriptors=["stream.zstd/1"]), True),
        (_keep_a_chunk("all_local_plans"), True),
        (_keep_a_chunk("mcore_data"), False),
        (_change_place(transform_descriptors=["rot13/1"]), False),
        (_change_place(offset=-1), False),
        (_change_place(length=1 << 70), False),
        (_change_place(relative_path=7), False),
    ],
)
def test_departures_from_the_pattern(change, is_in_columns):
    index = torch_index(6, 3)
    change(index)
    assert columns_agree(pickle.dumps(index)) == is_in_columns


def with_plans(index):
    """Add what Megatron does: the plan of each rank, which shares the chunks and some names."""
    from torch.distributed.checkpoint import planner

    items = []
    for key, entry in index.state_dict_metadata.items():
        name = key.upper()
        for chunk in getattr(entry, "chunks", [None]):
            data = chunk and planner.TensorWriteData(chunk, copy.copy(entry.properties), entry.size)
            where = planner.MetadataIndex(name, chunk and chunk.offsets)
            items.append(planner.WriteItem(where, planner.WriteItemType.SHARD, tensor_data=data))
    index.all_local_plans = [planner.SavePlan(items[1::2]), planner.SavePlan(items[::2])]
    index.mcore_data = {item.index.fqn: {"rank": rank} for rank, item in enumerate(items)}
    return index


def test_the_plans_of_ranks_are_left_out():
    data = pickle.dumps(with_plans(torch_index(20, 110)))
    assert columns_agree(data)
    records = Records(window_of(data))
    plans = records.abridged.load("", pickle_options()).fields["all_local_plans"]
    assert [len(plan.fields["items"]) < 5 for plan in plans] == [True, True]


def _opcodes(data):
    starts = [position for _, _, position in pickletools.genops(data)]
    return [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]


def _framed(*parts):
    return b"\x80\4" + b"".join(pickle.FRAME + len(p).to_bytes(8, "little") + p for p in parts)


def _slot_of(opcodes, text):
    """The memo entry of the last string that is `text`."""
    at = max(n for n, own in enumerate(opcodes) if own[2:] == text.encode())
    return opcodes[:at].count(pickle.MEMOIZE)


def _header_within_a_key(opcodes):
    body = b"".join(opcodes)
    cut = body.rindex("läyer.3".encode()) + 1
    return _framed(body[:cut], body[cut:])


def _key_recalled_too_early(opcodes):
    at = max(n for n, own in enumerate(opcodes) if own[2:] == "läyer.3".encode())
    slot = _slot_of(opcodes, "läyer.5") - 1
    opcodes[at : at + 2] = [pickle.LONG_BINGET + slot.to_bytes(4, "little")]
    return _framed(b"".join(opcodes))


def _class_given_an_attribute(opcodes):
    slot = (_slot_of(opcodes, "_StorageInfo") + 1).to_bytes(4, "little")
    change = b"j%bN}\x8c\x15transform_descriptors]\x8c\x0dstream.zstd/1as\x86b0" % slot
    return _framed(b"".join(opcodes[:-1]) + change + pickle.STOP)


def _last_place_popped(opcodes):
    body = b"".join(opcodes)
    at = body.rindex(b"ubu") + 2
    return _framed(body[:at] + 2 * pickle.POP + body[at:])


@pytest.mark.parametrize(
    "change",
    [_header_within_a_key, _key_recalled_too_early, _class_given_an_attribute, _last_place_popped],
)
def test_records_that_only_look_usual(change):
    data = change(_opcodes(pickle.dumps(torch_index(6, 3), 4))[2:])
    assert columns_agree(data) == (change is _last_place_popped)


@pytest.mark.parametrize(
    ("opcodes", "words"),
    [
        (b"cposix\nsystem\n0", "would run code"),
        (b")" + b"\x85" * 100 + b"0", "nest more than"),
        (b"Nr\xff\xff\xff\x7f0", "memo index"),
        (b"B\xff\xff\xff\x7f", "cut short"),
        (b"K\1Q0", "data outside itself"),
        (b"".join(b"cm\nc%d\n0" % n for n in range(10_001)), "more than 10,000 classes"),
    ],
    ids=range(6),
)
def test_the_limits_on_pickles_hold(monkeypatch, opcodes, words):
    monkeypatch.setattr(sys.modules[read_index.__module__], "LARGE_INDEX", 0)
    data = (FSDP / ".metadata").read_bytes()[:-1] + opcodes + pickle.STOP
    with pytest.raises(reshard.CheckpointError, match=words):
        read_index(window_of(data))


def _mutated(opcodes, dice):
    """Change bytes, opcodes, memo references or frames."""
    opcodes = [own for own in opcodes if own[:1] != pickle.FRAME]
    for _ in range(dice.choice((1, 1, 2))):
        at, kind = dice.randrange(1, len(opcodes)), dice.randrange(6)
        if kind == 0:
            changed = bytearray(opcodes[at])
            changed[dice.randrange(len(changed))] = dice.randrange(256)
            opcodes[at] = bytes(changed)
        elif kind == 1:
            opcodes[at : at + dice.randrange(2)] = dice.sample(opcodes, dice.randrange(2))
        elif kind == 2:
            at = dice.choice([n for n, own in enumerate(opcodes) if own[:1] in b"hj"])
            most = opcodes[:at].count(pickle.MEMOIZE) + 20
            opcodes[at] = pickle.LONG_BINGET + dice.randrange(most).to_bytes(4, "little")
        elif kind == 3:
            at = dice.choice([n for n, own in enumerate(opcodes) if own[:1] in b"KM"])
            opcodes[at] = pickle.BININT + dice.choice((0, 1, 100, -1)).to_bytes(
                4, "little", signed=True
            )
        elif kind == 4:  # Recall an earlier object, and perhaps change it.
            slot = dice.randrange(opcodes[:at].count(pickle.MEMOIZE) + 1).to_bytes(4, "little")
            state = dice.choice((b"}\x8c\x06offsetK\x07sb", b"\x8c\x06lengthK\x07s", b"Na", b""))
            opcodes.insert(at, pickle.LONG_BINGET + slot + state + pickle.POP)
    body = b"".join(opcodes[1:])
    cut = len(b"".join(opcodes[1 : dice.randrange(2, len(opcodes))])) + (dice.random() < 0.2)
    return _framed(body[:cut], body[cut:])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_mutated_indexes(seed):
    dice = random.Random(seed)
    index = torch_index(6, 2, dice)
    opcodes = _opcodes(pickle.dumps(with_plans(index) if seed % 2 else index))
    outcomes = [columns_agree(_mutated(opcodes, dice)) for _ in range(250)]
    assert 25 < sum(outcomes) < 225


def _bytes_held(tensors, ranks):
    data = pickle.dumps(torch_index(tensors, ranks))
    tracemalloc.start()
    try:
        keys, _ = read_columns(window_of(data))
        assert len(keys) == tensors + 1
        gc.collect()  # Also empties the free lists.
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_chunk_takes_less_memory_than_an_object():
    _bytes_held(4, 50)  # Compiles the patterns.
    assert _bytes_held(120, 50) - _bytes_held(20, 50) < 56 * 100 * 50


def _outcomes(cli, monkeypatch, *arguments, status=0):
    """What a command gives with the general reader, and with columns."""
    for least in (1 << 60, 0):
        monkeypatch.setattr(sys.modules[read_index.__module__], "LARGE_INDEX", least)
        yield cli(*arguments, status=status)


@pytest.mark.parametrize(
    "case",
    ["dcp-fsdp2-adam-uneven", "dcp-hsdp-moe", "dcp-safetensors", "megatron-default-optim-tp2"],
)
def test_commands_give_the_same(cli, monkeypatch, tmp_path, case):
    source, outputs = CORPUS / case / "ckpt", []
    general, columns = _outcomes(cli, monkeypatch, "inspect", source, "--json")
    assert general == columns and general.json["tensors"]
    for _ in _outcomes(
        cli, monkeypatch, "convert", source, tmp_path / "out", "--to", "dcp", "--fsdp", "3"
    ):
        outputs.append({file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()})
        shutil.rmtree(tmp_path / "out")
    assert outputs[0] == outputs[1]


def _move_a_chunk(folder, by):
    index = pickle.loads((folder / ".metadata").read_bytes())
    entry = [entry for entry in index.state_dict_metadata.values() if hasattr(entry, "chunks")][3]
    chunk = entry.chunks[0]
    chunk.sizes = type(chunk.sizes)([chunk.sizes[0] + by, *chunk.sizes[1:]])
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "__1_0.distcp").unlink(), "is missing"),
        (lambda folder: os.truncate(folder / "__2_0.distcp", 20_000), "has 20,000 bytes"),
        (lambda folder: os.truncate(folder / ".metadata", 9_000), "is cut short"),
        (lambda folder: _move_a_chunk(folder, -1), "there is a gap"),
        (lambda folder: _move_a_chunk(folder, 1), "overlap"),
        (lambda folder: _move_a_chunk(folder, 1000), "does not lie inside"),
    ],
)
def test_damage_is_reported_alike(cli, monkeypatch, tmp_path, damage, words):
    damage(shutil.copytree(FSDP, tmp_path / "ckpt"))
    general, columns = _outcomes(cli, monkeypatch, "inspect", tmp_path / "ckpt", "--json", status=1)
    assert general == columns and words in general.stdout + general.stderr


@pytest.fixture(scope="module")
def many_alike(tmp_path_factory):
    """A checkpoint whose small chunks are copied in bulk, and its tensors."""
    import torch
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("alike")
    shapes = [(6, 10), (7,), (5, 4, 3), (2, 3)]
    dice = torch.Generator().manual_seed(0)
    tensors = {f"l.{n}.weight": torch.randn(shapes[n % 4], generator=dice) for n in range(60)}
    tensors["l.0.weight"][0, 0] = 1e30
    save_file(tensors, folder / "model.safetensors")
    (folder / "layout.toml").write_text(
        '[mesh]\nfsdp = 3\ntp = 2\n[[tensors]]\nmatch = "*"\nsplit = { fsdp = 0, tp = -1 }\n'
    )
    reshard.convert(
        folder / "model.safetensors", folder / "ckpt", to="dcp", layout=folder / "layout.toml"
    )
    return folder / "ckpt", tensors


@pytest.fixture
def bulk_copies(monkeypatch):
    """Reads every index into columns, and counts the chunks of each copy in bulk."""
    counts, copy_all = [], like_chunks._copy_all

    def counted(kind, framing, content, starts, *rest):
        counts.append(len(starts))
        copy_all(kind, framing, content, starts, *rest)

    monkeypatch.setattr(like_chunks, "_copy_all", counted)
    monkeypatch.setattr(sys.modules[read_index.__module__], "LARGE_INDEX", 0)
    return counts


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"max_memory": "256KiB", "workers": 1}])
def test_small_chunks_are_copied_in_bulk(many_alike, bulk_copies, tmp_path, options):
    from safetensors.torch import load_file

    source, tensors = many_alike
    reshard.merge(source, tmp_path, **options)
    merged = load_file(tmp_path / "model.safetensors")
    assert merged.keys() == tensors.keys() and sum(bulk_copies) > 200
    for name, tensor in tensors.items():
        assert merged[name].equal(tensor.bfloat16() if "dtype" in options else tensor), name


def test_a_tensor_is_pickled_without_the_columns(many_alike, monkeypatch):
    sizes = []
    for least in (1 << 60, 0):
        monkeypatch.setattr(sys.modules[read_index.__module__], "LARGE_INDEX", least)
        with Reader() as reader:
            tensor = Request({}).open(many_alike[0], reader).entries["l.4.weight"].tensor
        sizes.append(len(pickle.dumps(tensor)))
    assert sizes[1] < 1.5 * sizes[0]


def test_a_value_that_a_cast_in_bulk_cannot_hold(many_alike, bulk_copies, tmp_path):
    with pytest.raises(reshard.ConversionError, match=r"l\.0\.weight"):
        reshard.merge(many_alike[0], tmp_path, dtype="fp16")
    assert bulk_copies


@pytest.mark.parametrize(("before_data", "words"), [(0, "checksum"), (1, "")])
def test_one_damaged_chunk_among_many(many_alike, bulk_copies, tmp_path, before_data, words):
    source, tensors = many_alike
    file = shutil.copytree(source, tmp_path / "ckpt") / "__0_0.distcp"
    content = bytearray(file.read_bytes())
    at = content.index(tensors["l.40.weight"][0, :5].numpy().tobytes())
    content[content.rindex(b"FloatStorage", 0, at) if before_data else at] ^= 1
    file.write_bytes(content)
    with pytest.raises(reshard.CheckpointError, match=rf"l\.40\.weight.*{words}"):
        reshard.merge(file.parent, tmp_path / "out")
    assert bulk_copies
