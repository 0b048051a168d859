"""Large chunks share their requests, within the memory cap."""

import random
import re
import threading

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._storage.remote.read_ahead import Need, ReadAhead
from tests.support import corpus, dcp
from tests.support.processes import peak_mib
from tests.support.tensors import assert_same, tree_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]


def test_120_mib_in_40_chunks(bucket, tmp_path):
    weights = {f"layers.{n}.weight": torch.rand(768, 1024) for n in range(40)}
    url = bucket.upload(dcp.save(weights, tmp_path / "in", thread_count=4))
    report = reshard.merge(url, tmp_path / "out")
    assert len(bucket.proxy.requests) < 20
    assert report.bytes_read < 121 << 20
    assert_same(tmp_path / "out", weights)


def test_a_bucket_as_dst_costs_few_requests_beside_the_data(bucket, tmp_path):
    weights = {f"layers.{n}.weight": torch.rand(8, 8) for n in range(40)}
    reshard.merge(
        bucket.upload(dcp.save(weights, tmp_path / "in", thread_count=4)), bucket.url("out")
    )
    # Only a slow job renews its lease.
    paths = [r.path for r in bucket.proxy.requests if not r.range and ".holds" not in r.path]
    assert len(paths) <= 22
    assert list(bucket.tree()) == ["model.safetensors"]
    assert reshard.verify(tmp_path / "in", bucket.url("out")).ok


def test_a_damaged_chunk_is_told_from_those_in_its_request(bucket, tmp_path):
    weights = {name: torch.rand(512, 512) for name in ("first", "second", "third")}
    file = dcp.save(weights, tmp_path / "in") / "__0_0.distcp"
    content = bytearray(file.read_bytes())
    content[content.index(weights["second"].numpy().tobytes()) + 1000] ^= 1
    file.write_bytes(content)
    [problem] = reshard.verify(bucket.upload(tmp_path / "in")).problems
    assert "second" in problem and "CRC-32" in problem


@pytest.mark.long
@pytest.mark.parametrize("is_to_bucket", [False, True])
@pytest.mark.parametrize("options", [{"to": "hf"}, {"to": "dcp", "fsdp": 3}, {"to": "paddle"}])
def test_no_byte_is_fetched_twice(bucket, tmp_path, options, is_to_bucket):
    rows = [9000, 1, 700, 700, 3, 4000, 20, 1500, 5000, 300] * 2
    weights = {f"layers.{n}.weight": torch.rand(count, 1021) for n, count in enumerate(rows)}
    url = bucket.upload(dcp.save(weights, tmp_path / "in", thread_count=3))
    out = bucket.url("out") if is_to_bucket else tmp_path / "out"
    reshard.convert(url, out, max_memory="128MiB", **options)
    ranges = [re.findall(r"\d+", r.range) for r in bucket.proxy.requests if "/in/" in r.path]
    fetched = sum(int(last) - int(first) for first, last in ranges)
    assert fetched < 1.02 * sum(weight.nbytes for weight in weights.values())
    reshard.convert(tmp_path / "in", tmp_path / "local", **options)
    assert (bucket.tree() if is_to_bucket else tree_of(out)) == tree_of(tmp_path / "local")


@pytest.mark.long
def test_the_memory_cap_holds_while_reading_ahead(bucket, tmp_path):
    save_file({"weight": torch.rand(16384, 8192)}, tmp_path / "in.safetensors")
    small = bucket.upload(corpus.checkpoint("dcp-fsdp2-adam-uneven"), "small")
    idle = peak_mib("merge", small, bucket.url("idle"), **bucket.environment)
    reshard.merge(tmp_path / "in.safetensors", bucket.url("in"))
    command = "convert", bucket.url("in"), bucket.url("out"), "--to", "dcp"
    assert peak_mib(*command, "--max-memory", "128MiB", **bucket.environment) < idle + 128 + 8


@pytest.mark.parametrize("seed", range(20))
def test_a_wrong_forecast_costs_only_requests(seed):
    dice, room, fetched = random.Random(seed), 8000, []
    objects = {name: dice.randbytes(30_000) for name in "ab"}
    needs = [Need(url, at, at + 300, 300) for at in range(0, 30_000, 300) for url in objects]
    reads = [need for need in needs if dice.random() > seed / 50]
    for _ in range(seed):
        reads.insert(dice.randrange(len(reads)), dice.choice(needs))

    def fetch(url, start, buffer):
        fetched.append(len(buffer))
        buffer[:] = objects[url][start : start + len(buffer)]

    ahead, served = ReadAhead(needs, room, 0, fetch), 0
    for url, start, _, _ in reads:
        buffer = bytearray(300)
        served += (done := ahead.read_into(url, start, memoryview(buffer)))
        assert buffer[:done] == objects[url][start : start + done]
        assert sum(extent.size for extent in ahead._held) <= room
    ahead.close()
    assert sum(fetched) <= 60_000
    assert served == 60_000 if seed == 0 else served > 0


@pytest.mark.long
def test_a_large_index_and_scattered_small_chunks_are_fetched_side_by_side(bucket, tmp_path):
    weights = {f"experts.{n}.weight": torch.rand(2, 2) for n in range(15_000)}
    url = bucket.upload(dcp.save(weights, tmp_path / "in"))
    assert (tmp_path / "in/.metadata").stat().st_size > 2 << 20
    waiting = threading.Barrier(4, timeout=60)

    def only_together(request):
        if ".distcp" in request.path and request.range:
            waiting.wait()

    bucket.proxy.fault, chosen = only_together, [f"experts.{n}000.weight" for n in (1, 3, 5, 7)]
    reshard.merge(url, tmp_path / "out", include=chosen)
    assert_same(tmp_path / "out", {name: weights[name] for name in chosen})
    assert sum(".metadata" in request.path for request in bucket.proxy.requests) <= 3
