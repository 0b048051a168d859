"""An S3 server that is down for two minutes, most often by a faster clock."""

import signal
import socket
import threading
import time
from contextlib import ExitStack
from email.utils import formatdate

import pytest

from reshard._storage.remote import outages
from tests.support import buckets, corpus
from tests.support.processes import free_port, started

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]

SMALL = corpus.checkpoint("hf-safetensors")


def outage(clock, begins_at, fault, seconds=120):
    """A `fault` for every request from the first that has `begins_at` in its path."""
    ends = []

    def judge(request):
        if not ends and begins_at in request.path:
            ends.append(clock.monotonic() + seconds)
        return fault if ends and clock.monotonic() < ends[0] else None

    return judge


@pytest.fixture
def clock(proxy, monkeypatch):
    monkeypatch.setattr(outages, "time", fast := buckets.FastClock(100))
    return fast


@pytest.mark.parametrize(
    ("begins_at", "fault"),
    [
        ("partNumber=2", "500"),
        pytest.param("list-type", "503", marks=pytest.mark.long),
        pytest.param(".distcp", "short", marks=pytest.mark.long),
        pytest.param(".distcp", "429", marks=pytest.mark.long),
        pytest.param("?uploads", "reset", marks=pytest.mark.long),
    ],
)
def test_two_minutes_of_faults(cli, bucket, source, expected, clock, begins_at, fault):
    url, bucket.proxy.fault = bucket.upload(source), outage(clock, begins_at, fault)
    said = cli("convert", url, bucket.url("out"), "--fsdp", 2).stderr
    assert 2 <= said.count("Trying again for up to") <= 8
    assert bucket.tree() == expected(fsdp=2)


def refuse_connections(stack, upstream, begins_at, seconds):
    """Start a proxy that closes its port for `seconds`, and return the port."""
    first = buckets.Proxy(upstream, port=free_port())

    def reopen():
        first.__exit__()
        time.sleep(seconds)
        stack.enter_context(buckets.Proxy(upstream, port=first.port))

    def fault(request):
        if begins_at in request.path and once.acquire(blocking=False):
            thread.start()
        return "reset" if once.locked() else None

    once, thread, first.fault = threading.Lock(), threading.Thread(target=reopen), fault
    return first.port


@pytest.mark.long
def test_two_minutes_of_refused_connections(cli, bucket, clock, monkeypatch):
    with ExitStack() as stack:
        port = refuse_connections(stack, bucket.proxy.upstream, ".safetensors", 1.2)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        assert "Could not connect" in cli("verify", bucket.upload(SMALL), SMALL).stderr


@pytest.mark.long
def test_ranks_ride_out_two_real_minutes(bucket, source, expected):
    command = "convert", bucket.upload(source), bucket.url("out"), "--fsdp", 4, "--engine", "ranks"
    with ExitStack() as stack:
        port = refuse_connections(stack, bucket.proxy.upstream, ".start", 120)
        ranks = [
            started(*command, RANK=n, WORLD_SIZE=2, **buckets.environment(port)) for n in (0, 1)
        ]
        outputs = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert all(stderr.count("Trying again") >= 3 for _, stderr in outputs)
    assert bucket.tree() == expected(fsdp=4)


@pytest.mark.parametrize("is_date", [False, pytest.param(True, marks=pytest.mark.long)])
def test_retry_after_is_honoured(cli, bucket, is_date):
    url, answers = bucket.upload(SMALL), iter(["429"])
    bucket.proxy.fault = lambda request: next(answers, None)
    bucket.proxy.retry_after = formatdate(time.time() + 100, usegmt=True) if is_date else "100"
    before = outages.time.skipped
    assert "as the store asks" in cli("inspect", url).stderr
    assert 60 < outages.time.skipped - before < 101


def test_an_hours_retry_after_is_not_waited_for(cli, bucket):
    bucket.proxy.fault, bucket.proxy.retry_after = lambda request: "503", "3600"
    assert "a wait of 3,600 s" in cli("inspect", bucket.url("in"), status=1).stderr
    assert len(bucket.proxy.requests) == 1


def test_a_job_that_starts_during_an_outage_rides_it_out(cli, bucket, clock, monkeypatch):
    url, port = bucket.upload(SMALL), free_port()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    with ExitStack() as stack:
        back = threading.Timer(
            1, lambda: stack.enter_context(buckets.Proxy(bucket.proxy.upstream, port=port))
        )
        stack.callback(back.cancel)
        warnings = []

        def warn(text):
            if not warnings:  # The outage's 100 seconds count from here.
                back.start()
            warnings.append(text)

        monkeypatch.setattr(outages, "log_warning", warn)
        cli("inspect", url)
    assert "its address may be wrong" in warnings[0] and str(port) in warnings[0]


@pytest.mark.parametrize(
    ("reason", "seconds"),
    [(socket.EAI_NONAME, 15), pytest.param(socket.EAI_AGAIN, 150, marks=pytest.mark.long)],
)
def test_only_an_unknown_name_is_given_up_soon(cli, bucket, monkeypatch, reason, seconds):
    def resolve(*arguments, **options):
        raise socket.gaierror(reason, "No address")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{free_port()}")
    before = outages.time.skipped
    assert "was never reached" in cli("inspect", bucket.url("in"), status=1).stderr
    assert seconds / 2 < outages.time.skipped - before < seconds + 5


@pytest.mark.long
def test_a_store_that_drops_connections_from_the_start_is_waited_for(cli, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", "new")  # So that it is a new connection.
    url, answers = bucket.upload(SMALL), iter(["reset"] * 40)
    bucket.proxy.fault, before = lambda request: next(answers, None), outages.time.skipped
    cli("inspect", url)
    assert outages.time.skipped - before > 20


def test_an_outage_is_not_taken_for_a_missing_config(cli, bucket, tmp_path):
    url = bucket.upload(corpus.checkpoint("dcp-fsdp2-tp2"), "run/ckpt")
    bucket.proxy.fault = lambda request: "500" if "run/config.json" in request.path else None
    assert "when the store is back" in cli("merge", url, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_an_interrupt_ends_the_wait(bucket, source):
    bucket.proxy.fault = outage(time, "partNumber=2", "500", 1000)
    process = started("merge", source, bucket.url("out"), **bucket.environment)
    assert "Trying again" in process.stderr.readline()
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == 130
