"""Credentials for one prefix, public buckets and requester-pays ones, on a real S3 server."""

import fsspec.config
import pytest
import torch
from safetensors.torch import save, save_file

import reshard
from reshard._core.job_caches import job_scope
from reshard._storage import files, stores
from tests.support import buckets, corpus, trainers
from tests.support.processes import python, started
from tests.support.tensors import assert_same, tree_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]

DCP, MODEL = corpus.checkpoint("dcp-fsdp2-tp2"), corpus.checkpoint("hf-safetensors")


def allow(bucket, reads=(), writes=()):
    prefixes = ([f"{bucket.prefix}/{name}" for name in names] for names in (reads, writes))
    bucket.proxy.fault = buckets.policy(*prefixes)


def configure(monkeypatch, **variables):
    settings = {}
    fsspec.config.set_conf_env(settings, variables)
    monkeypatch.setitem(fsspec.config.conf, "s3", settings["s3"])


def test_only_src_and_dst_are_needed(cli, bucket, tmp_path):
    source, out = bucket.upload(MODEL, "run/model"), bucket.url("models/out")
    bucket.upload(DCP, "models/out")
    allow(bucket, ["run/model"], ["models/out"])
    assert not cli("merge", source, out, "--overwrite", "--verify").stderr
    assert not cli("inspect", out).stderr
    assert not cli("verify", source, out).stderr
    cli("merge", MODEL, tmp_path)
    assert bucket.tree("models/out") == tree_of(tmp_path)
    assert "Cannot write" in cli("merge", out, f"{source}/inner", status=1).stderr


@pytest.mark.long
@pytest.mark.parametrize(
    "folder",
    [
        *map(corpus.checkpoint, corpus.cases("dcp", "paddle", "hf", "megatron", "deepspeed")[::6]),
        *(trainers.FOLDERS / name for name in ("bridge", "nemo", "verl-exported")),
    ],
    ids=lambda folder: f"{folder.parent.name}-{folder.name}",
)
def test_each_format_gives_what_it_gives_with_all_rights(bucket, folder):
    source, outcomes = bucket.upload(folder, "run/ckpt"), []
    for name in ("free", "bound"):
        try:
            outcomes.append(reshard.convert(source, bucket.url(f"{name}/out")).files)
        except reshard.Error as error:
            outcomes.append(str(error))
        allow(bucket, ["run/ckpt"], ["bound/out"])
    assert outcomes[0] == outcomes[1]


def test_a_denied_look_above_is_reported(cli, bucket, tmp_path):
    source = bucket.upload(DCP, "run/ckpt")
    bucket.put("run/config.json", (MODEL / "config.json").read_bytes())
    allow(bucket, ["run/ckpt"])
    result = cli("merge", source, tmp_path, "--json")
    [warning] = result.json["warnings"]
    assert bucket.url("run/config.json") in warning and "--config" in warning
    assert result.stderr.count(warning) == 1
    assert "config.json" not in tree_of(tmp_path)
    assert not cli(
        "merge", source, tmp_path / "again", "--config", DCP.parent / "config.json"
    ).stderr


def test_only_a_denied_config_points_to_the_option(bucket):
    allow(bucket, ["run/ckpt"])
    with job_scope():
        files.normalized(bucket.url("run/ckpt"))
        assert not files.exists(bucket.url("run/trainer_state.json"))
        [warning] = stores.warnings()
    assert "trainer_state.json" in warning and "--config" not in warning


def test_a_look_above_that_fails_otherwise_is_an_error(cli, bucket, tmp_path):
    source = bucket.upload(DCP, "run/ckpt")
    bucket.put("run/config.json", (MODEL / "config.json").read_bytes())
    bucket.proxy.fault = lambda request: "400" if "run/config.json" in request.path else None
    assert ": 400 " in cli("merge", source, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_a_denied_look_at_what_was_named_is_an_error(cli, bucket, tmp_path):
    source = bucket.upload(DCP, "run/ckpt")
    allow(bucket, ["run/ckpt"])
    for command in (
        ("merge", source, tmp_path, "--config", bucket.url("run/config.json")),
        ("merge", source, bucket.url("out"), "--dry-run"),
        ("inspect", bucket.url("run")),
    ):
        error = cli(*command, status=1).stderr.splitlines()[-1]
        assert ": 403 " in error and "s3:ListBucket" in error
    assert "does not exist" in cli("inspect", f"{source}/nothing", status=1).stderr


def test_a_file_needs_no_listing(bucket, tmp_path):
    weights = {"a": torch.rand(4, 4)}
    bucket.put("run/m.safetensors", save(weights))
    bucket.proxy.fault = lambda r: None if r.path.endswith("/run/m.safetensors") else "403"
    reshard.merge(bucket.url("run/m.safetensors"), tmp_path)
    assert_same(tmp_path, weights)


def test_a_file_as_dst_needs_its_folder_and_is_not_overwritten(cli, bucket):
    allow(bucket, writes=["models"])
    command = "merge", MODEL, bucket.url("models/m.safetensors")
    cli(*command)
    assert list(bucket.tree("models")) == ["m.safetensors"]
    assert "already holds" in cli(*command, status=1).stderr


def test_deltas_need_only_their_prefixes(cli, bucket, tmp_path):
    for number in (0, 1):
        weights = {"weight": torch.full((50, 50), float(number))}
        bucket.put(f"run/{number}/model.safetensors", save(weights))
    allow(bucket, ["run/0", "run/1"], ["sync/stream"])
    old, new, stream = map(bucket.url, ("run/0", "run/1", "sync/stream"))
    cli("delta", "create", old, new, stream)
    allow(bucket, ["run/0", "sync/stream"])
    cli("delta", "apply", old, stream, tmp_path)
    assert_same(tmp_path, weights)


@pytest.mark.long
def test_ranks_need_only_their_prefixes(bucket, source, expected):
    url = bucket.upload(source, "run/ckpt")
    allow(bucket, ["run/ckpt"], ["models/out"])
    command = "convert", url, bucket.url("models/out"), "--fsdp", 4, "--engine", "ranks"
    ranks = [started(*command, RANK=n, WORLD_SIZE=2, **bucket.environment) for n in (0, 1)]
    outputs = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert bucket.tree("models/out") == expected(fsdp=4)


@pytest.mark.long
def test_a_rerun_needs_no_right_to_list_uploads(cli, bucket, source, expected):
    allow(bucket, writes=["out"])
    policy, command = bucket.proxy.fault, ("convert", source, bucket.url("out"), "--fsdp", 2)
    bucket.proxy.fault = lambda r: "403" if "partNumber=2" in r.path else policy(r)
    cli(*command, status=1)
    assert not bucket.uploads()
    bucket.proxy.fault = policy
    cli(*command)
    assert bucket.tree() == expected(fsdp=2)


@pytest.fixture
def public(bucket):
    """A model that the credentials, which write `out`, do not reach. Anyone without may read it."""
    url = bucket.upload(MODEL, "public")
    allow(bucket, writes=["out"])
    policy = bucket.proxy.fault
    bucket.proxy.fault = lambda r: None if "public" in r.path and not r.is_signed else policy(r)
    return url


def test_anonymous_reads_and_signed_writes_in_one_job(bucket, public, monkeypatch, tmp_path):
    configure(monkeypatch, FSSPEC_S3_ANON="true")
    reshard.merge(public, bucket.url("out"))
    assert not bucket.proxy.requests[0].is_signed
    reshard.merge(MODEL, tmp_path)
    assert bucket.tree() == tree_of(tmp_path)


@pytest.mark.parametrize("has_credentials", [True, False])
def test_a_public_bucket_needs_no_setting(cli, bucket, public, monkeypatch, has_credentials):
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", bucket.prefix[-1])  # So that it is a new connection.
    if not has_credentials:  # The rest of the search finds only empty files.
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        error = cli("merge", MODEL, bucket.url("out"), status=1).stderr
        assert "Unable to locate credentials" in error and "FSSPEC_S3_ANON" in error
    assert reshard.verify(public, MODEL).ok


def test_requester_pays(cli, bucket, monkeypatch, tmp_path):
    source = bucket.upload(MODEL)
    bucket.proxy.fault = lambda request: None if request.pays else "403"
    configure(monkeypatch, FSSPEC_S3_REQUESTER_PAYS="False")
    assert "FSSPEC_S3_REQUESTER_PAYS=true" in cli("inspect", source, status=1).stderr
    configure(monkeypatch, FSSPEC_S3_REQUESTER_PAYS="true")
    cli("merge", source, bucket.url("out"))
    cli("merge", MODEL, tmp_path)
    assert bucket.tree() == tree_of(tmp_path)


@pytest.mark.long
def test_a_later_job_takes_new_credentials(bucket, monkeypatch):
    source = bucket.upload(MODEL)
    assert reshard.verify(source).ok
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    monkeypatch.setattr(bucket.proxy, "fault", lambda r: None if r.is_signed else "403")
    if buckets.weed():  # moto checks no signature.
        with pytest.raises(reshard.StoreError, match="SignatureDoesNotMatch"):
            reshard.verify(source)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", buckets.SECRET)
    assert reshard.verify(source).ok


_COUNTING_CLIENTS = """
import multiprocessing, sys, aiobotocore.session, reshard
made, create = [], aiobotocore.session.AioSession.create_client
aiobotocore.session.AioSession.create_client = lambda *a, **k: made.append(1) or create(*a, **k)
for _ in range(2):
    assert reshard.verify(sys.argv[1]).ok
child = multiprocessing.get_context("fork").Process(target=reshard.verify, args=sys.argv[1:])
child.start()
child.join()
print(len(made), child.exitcode)
"""


@pytest.mark.long
def test_jobs_share_one_client_which_is_closed_and_a_fork_makes_its_own(bucket, tmp_path):
    save_file({f"w{n}": torch.rand(1000, 1000) for n in range(4)}, tmp_path / "model.safetensors")
    program = "-Walways::ResourceWarning", "-c", _COUNTING_CLIENTS, bucket.upload(tmp_path)
    result = python(*program, **bucket.environment)
    assert (result.stdout, result.stderr) == ("1 0\n", "")
