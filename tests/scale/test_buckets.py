"""A real S3 server as SRC and DST."""

import json
import os
import random
import shutil
import threading

import pytest
import torch
from safetensors.torch import save, save_file

import reshard
from reshard._storage import stores
from tests.support import buckets, corpus, dcp, trainers
from tests.support.processes import peak_mib, python, started
from tests.support.tensors import assert_same, tree_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]


@pytest.mark.parametrize(
    "options",
    [
        {"fsdp": 2},
        {"to": "hf"},
        {"to": "torch"},
        pytest.param({"to": "paddle", "fsdp": 3}, marks=pytest.mark.long),
        pytest.param({"to": "verl", "fsdp": 2}, marks=pytest.mark.long),
    ],
    ids=lambda options: options.get("to", "dcp"),
)
def test_a_bucket_gets_the_bytes_that_a_folder_gets(bucket, source, expected, options):
    reshard.convert(bucket.upload(source), bucket.url("out"), verify=True, **options)
    assert bucket.tree() == expected(**options)
    assert not bucket.uploads()
    assert reshard.verify(source, bucket.url("out")).ok


@pytest.mark.parametrize("source", ["bridge", "nemo/weights", "verl-exported"])
def test_a_trainers_folders_are_recut_in_a_bucket(bucket, tmp_path, source):
    name = source.partition("/")[0]
    bucket.upload(trainers.FOLDERS / name, name)
    reshard.convert(bucket.url(source), bucket.url("out"), tp=1)
    reshard.convert(trainers.FOLDERS / source, tmp_path, tp=1)
    assert bucket.tree() == tree_of(tmp_path)


@pytest.mark.parametrize("length", [4, 100_000])
def test_an_object_that_is_saved_again_while_it_is_open(bucket, length):
    bucket.put("m.safetensors", save({"a": torch.zeros(9000), "b": torch.zeros(length)}))
    weights = reshard.open(bucket.url("m.safetensors"))
    bucket.put("m.safetensors", save({"a": torch.ones(9000), "b": torch.ones(length)}))
    with pytest.raises(reshard.Error, match="changed while"):
        weights["b"][...]


@pytest.mark.parametrize(
    "case", corpus.sweep(corpus.cases("dcp", "paddle", "hf", "megatron", "deepspeed", "verl"))
)
def test_every_case_reads_as_from_a_folder(bucket, tmp_path, case):
    bucket.upload(corpus.checkpoint(case), "in/ckpt")
    for config in (corpus.CORPUS / case).glob("config.json"):
        bucket.put("in/config.json", config.read_bytes())
    reshard.merge(bucket.url("in/ckpt"), tmp_path / "out", names="keep")
    reshard.merge(corpus.checkpoint(case), tmp_path / "local", names="keep")
    assert tree_of(tmp_path / "out") == tree_of(tmp_path / "local")


def test_inspect_fetches_only_the_index(cli, bucket, source):
    report = cli("inspect", bucket.upload(source), "--json").json
    assert report["tensors"] == cli("inspect", source, "--json").json["tensors"]
    assert not [request for request in bucket.proxy.requests if ".distcp" in request.path]


def test_small_chunks_share_requests(bucket, tmp_path):
    weights = {f"experts.{n}.weight": torch.rand(8, 8) for n in range(2000)}
    reshard.merge(bucket.upload(dcp.save(weights, tmp_path / "in")), tmp_path / "out")
    assert_same(tmp_path / "out", weights)
    assert reshard.verify(bucket.url("in"), tmp_path / "out").ok
    assert len(bucket.proxy.requests) < 80


def test_a_part_that_ends_inside_a_row_needs_no_request_of_its_own(bucket, tmp_path):
    counts = []
    for name, shape in (("flat", [10_000 * 1001]), ("rows", [10_000, 1001])):
        (tmp_path / name).mkdir()
        save_file({"w": torch.ones(shape)}, tmp_path / name / "model.safetensors")
        source = bucket.upload(tmp_path / name, name)
        bucket.proxy.clear()
        reshard.merge(source, bucket.url(f"out-{name}"), max_memory="100MiB")  # No read-ahead.
        counts.append(sum(r.range is not None for r in bucket.proxy.requests))
    assert counts[0] == counts[1] > 4


def test_a_listing_of_more_than_one_page(bucket, source, tmp_path):
    for number in range(1100):
        bucket.put(f"in/A{number}.log", b"")
    assert reshard.verify(bucket.upload(source), source).ok
    assert any("continuation-token" in request.path for request in bucket.proxy.requests)


@pytest.mark.parametrize("fault", ["503", "reset", "short", "lost"])
def test_passing_faults_change_nothing(bucket, source, expected, fault):
    url, seen, dice = bucket.upload(source), set(), random.Random(0)

    def sometimes(request):
        is_new = request not in seen
        seen.add(request)
        return fault if is_new or dice.random() < 0.05 else None

    bucket.proxy.fault = sometimes
    reshard.convert(url, bucket.url("out"), fsdp=2)
    assert bucket.tree() == expected(fsdp=2)
    assert not bucket.uploads()


def test_a_lasting_fault_publishes_nothing_and_a_rerun_finishes(cli, bucket, source, expected):
    command = "convert", source, bucket.url("out"), "--fsdp", 2, "--workers", 1, "--json"
    bucket.proxy.fault = lambda r: "503" if "__1_0" in r.path and "partNumber=2" in r.path else None
    assert "when the store is back" in cli(*command, status=1).stderr
    assert ".metadata" not in bucket.tree()
    assert not bucket.uploads()
    bucket.proxy.clear()
    report = cli(*command).json
    assert report["bytes_written"] < 0.6 * sum(report["files"].values())
    assert bucket.tree() == expected(fsdp=2)
    writes = [r.path for r in bucket.proxy.requests if r.method in ("PUT", "POST")]
    assert [path for path in writes if "staging" not in path][-1].endswith("/.metadata")


def test_the_uploads_of_a_killed_job_are_aborted(cli, bucket, source, expected):
    reached, killed = threading.Event(), threading.Event()

    def hold(request):
        if "partNumber=2" in request.path:
            reached.set()
            killed.wait(60)
            return "reset"
        return None

    bucket.proxy.fault, command = hold, ("convert", source, bucket.url("out"), "--fsdp", 2)
    process = started(*command, **bucket.environment)
    assert reached.wait(60)
    assert "Another job" in cli(*command, status=1).stderr
    process.kill()
    process.communicate()
    killed.set()
    assert bucket.uploads()
    bucket.proxy.clear()
    cli(*command)
    assert bucket.tree() == expected(fsdp=2)
    assert not bucket.uploads()


def test_an_object_that_changes_during_the_job(cli, bucket, tmp_path):
    old, new = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    for file in (old, new):
        save_file({"weight": torch.rand(3000, 1000)}, file)
    bucket.put("model.safetensors", old.read_bytes())

    def meddle(request):
        if request.range and not request.range.startswith("bytes=0-"):
            bucket.put("model.safetensors", new.read_bytes())

    bucket.proxy.fault = meddle
    result = cli("merge", bucket.url("model.safetensors"), tmp_path / "out", status=1)
    assert "changed while it was being read" in result.stderr
    assert not (tmp_path / "out").exists()


def test_overwriting(cli, bucket, source, expected):
    bucket.put("out/notes.txt", b"mine")
    cli("convert", source, bucket.url("out"), "--fsdp", 3)
    assert "--overwrite" in cli("merge", source, bucket.url("out"), status=1).stderr
    again = cli("convert", source, bucket.url("out"), "--overwrite", status=1)
    assert "has no rename" in again.stderr
    cli("merge", source, bucket.url("out"), "--overwrite")
    assert bucket.tree() == {**expected(to="hf"), "notes.txt": b"mine"}


def test_the_memory_cap_holds(bucket, tmp_path):
    cap = 32
    save_file({"weight": torch.rand(8192, 8192)}, tmp_path / "in.safetensors")
    small = bucket.upload(corpus.checkpoint("dcp-fsdp2-adam-uneven"), "small")
    idle = peak_mib("merge", small, bucket.url("idle"), **bucket.environment)
    reshard.merge(tmp_path / "in.safetensors", bucket.url("in"))
    command = "convert", bucket.url("in"), bucket.url("out"), "--to", "dcp"
    peak = peak_mib(*command, "--max-memory", f"{cap}MiB", **bucket.environment)
    assert peak < idle + cap + 8
    assert reshard.verify(bucket.url("out"), tmp_path / "in.safetensors").ok


def test_ranks_share_only_a_bucket(bucket, source, expected):
    command = "convert", bucket.upload(source), bucket.url("out"), "--fsdp", 4, "--engine", "ranks"
    ranks = [
        started(*command, "--json", RANK=n, WORLD_SIZE=2, **bucket.environment) for n in (0, 1)
    ]
    outputs = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert all(json.loads(stdout)["bytes_written"] > 15e6 for stdout, _ in outputs)
    assert bucket.tree() == expected(fsdp=4)


@pytest.mark.long
def test_ray_from_bucket_to_bucket(bucket, source, expected):
    command = "convert", bucket.upload(source), bucket.url("out"), "--fsdp", 4, "--engine", "ray"
    python("-m", "reshard", *command, RAY_ADDRESS="", **bucket.environment)
    assert bucket.tree() == expected(fsdp=4)


def test_a_delta_stream_in_a_bucket(bucket, tmp_path):
    versions = [{"weight": torch.full((50, 50), float(n))} for n in range(3)]
    for number, weights in enumerate(versions):
        os.mkdir(tmp_path / str(number))
        save_file(weights, tmp_path / str(number) / "model.safetensors")
    for number in (0, 1):
        reshard.create_delta(
            tmp_path / str(number), tmp_path / str(number + 1), bucket.url("stream")
        )
    base = bucket.upload(tmp_path / "0")
    shutil.rmtree(tmp_path / "0")
    reshard.apply_delta(base, bucket.url("stream"), tmp_path / "local")
    assert_same(tmp_path / "local", versions[2])


def test_what_is_not_there(cli, bucket, source):
    assert "does not exist" in cli("inspect", bucket.url("nothing"), status=1).stderr
    assert "does not exist" in cli("inspect", "s3://no-such/ckpt", status=1).stderr


def test_credentials_are_never_printed(cli, bucket, source):
    bucket.proxy.fault = lambda request: "403"
    result = cli("merge", source, bucket.url("out"), status=1)
    assert "and the credentials" in result.stderr
    assert len(bucket.proxy.requests) < 5
    inline = cli("inspect", f"s3://{buckets.KEY}:{buckets.SECRET}@bucket/in", status=2)
    assert buckets.SECRET not in result.stderr + inline.stderr


@pytest.mark.parametrize(("url", "extra"), [("s3", "s3"), ("gs", "gcs"), ("hf", "hub")])
def test_a_missing_extra(cli, monkeypatch, url, extra):
    monkeypatch.setattr(stores, "find_spec", lambda name: None)
    assert f"pip install 'reshard[{extra}]'" in cli("inspect", f"{url}://a/b", status=2).stderr


@pytest.mark.parametrize("spelling", ["s3a://bucket/", "S3://bucket//", "s3:/bucket/"])
def test_another_spelling_of_the_source_is_still_the_source(cli, bucket, spelling):
    url = bucket.upload(corpus.checkpoint("dcp-fsdp2-tp2"))
    result = cli("merge", url, url.replace("s3://bucket/", spelling), "--overwrite", status=1)
    assert "part of the source" in result.stderr


def test_a_failed_job_has_no_claim_on_what_was_uploaded_since(cli, bucket, tmp_path):
    source, out = corpus.checkpoint("dcp-fsdp2-tp2"), bucket.url("out")
    bucket.proxy.fault = lambda r: "403" if r.method == "PUT" and "safetensors" in r.path else None
    cli("merge", source, out, status=1)
    bucket.proxy.clear()
    assert "has not finished" in cli("inspect", out, status=1).stderr
    cli("merge", corpus.checkpoint("hf-safetensors"), tmp_path)
    bucket.upload(tmp_path, "out")
    for command in (
        ("merge", source, out),
        ("convert", source, out),
        ("convert", out, out, "--to", "dcp"),
    ):
        cli(*command, status=1)
        assert tree_of(tmp_path).items() <= bucket.tree().items()


def test_quantizing_in_a_bucket_gives_the_same_bytes_and_error(bucket, tmp_path):
    torch.manual_seed(0)
    weights = {f"model.layers.{n}.mlp.up_proj.weight": torch.randn(1280, 4096) for n in range(2)}
    (tmp_path / "source").mkdir()
    save_file(weights, tmp_path / "source/model.safetensors")
    local = reshard.merge(tmp_path / "source", tmp_path / "out", quantize="fp8")
    source = bucket.upload(tmp_path / "source")
    remote = reshard.merge(source, bucket.url("out"), quantize="fp8", verify=True)
    assert bucket.tree() == tree_of(tmp_path / "out")
    assert remote.largest_error == local.largest_error is not None
    once = reshard.merge(tmp_path / "source", bucket.url("once"), quantize="fp8", workers=1)
    assert once.bytes_read < 1.2 * sum(weight.nbytes for weight in weights.values())
