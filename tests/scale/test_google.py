"""gs://, against a mock of Google's JSON API."""

import json

import fsspec.config
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import reshard
from reshard._storage.remote import outages
from tests.support import buckets, corpus, mock_stores
from tests.support.mock_stores import google_error
from tests.support.tensors import tree_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]

MODEL = corpus.checkpoint("hf-safetensors")


@pytest.fixture
def google(monkeypatch):
    with mock_stores.Google() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": mock_stores.TOKEN})
        monkeypatch.setattr(outages, "time", buckets.HurriedClock())
        server.allowed = ["own/run/in", "own/models/out", "payers/in"]
        yield server


def upload(google, folder, prefix):
    google.objects |= {f"{prefix}/{name}": content for name, content in tree_of(folder).items()}
    return f"gs://{prefix}"


def written(google, prefix="own/models/out/"):
    return {n[len(prefix) :]: held for n, held in google.objects.items() if n.startswith(prefix)}


@pytest.mark.parametrize(
    "fault",
    [
        "lost",
        pytest.param("short", marks=pytest.mark.long),
        pytest.param(google_error(503, "Busy"), marks=pytest.mark.long, id="503"),
    ],
)
def test_prefix_to_prefix_with_each_request_failing_once(google, source, expected, fault):
    seen = set()

    def at_first(request):
        what = request.method, request.path, str(request.query), str(request.headers)
        return None if what in seen else seen.add(what) or fault

    url, google.fault = upload(google, source, "own/run/in"), at_first
    reshard.convert(url, "gs://own/models/out", fsdp=2, max_memory="15MB")
    assert written(google) == expected(fsdp=2)
    assert any(request.method == "PUT" for request in google.requests)


def test_an_upload_rides_out_two_minutes(cli, google, source, expected):
    answers = iter([None, *[google_error(429, "Slow down", **{"Retry-After": "40"})] * 3])
    google.fault = lambda request: next(answers, None) if request.method == "PUT" else None
    said = cli("merge", source, "gs://own/models/out").stderr
    assert "429 Slow down. Waiting 40 s" in said
    assert written(google) == expected(to="hf")


@pytest.mark.parametrize(
    ("method", "status", "words"),
    [
        ("GET", 403, "me@example.com does not have storage.objects.list access"),
        ("GET", 401, "Invalid Credentials"),
        ("POST", 403, "me@example.com does not have storage.objects.create access"),
        ("PUT", 403, "The billing account is disabled"),
        ("PUT", 410, "The upload has expired"),
    ],
)
def test_a_lasting_error_names_its_cause_at_once(cli, google, source, method, status, words):
    google.fault = lambda r: google_error(status, f"{words}.") if r.method == method else None
    said = cli("merge", source, "gs://own/models/out", status=1).stderr
    assert f"{status} {words}." in said and "Trying again" not in said
    assert ("GOOGLE_APPLICATION_CREDENTIALS" in said) == (status != 410)
    assert "model.safetensors" not in written(google)


def test_requester_pays(cli, google, monkeypatch):
    url = upload(google, MODEL, "payers/in")
    said = cli("inspect", url, status=1).stderr
    assert "is a requester pays bucket" in said and "FSSPEC_GS_REQUESTER_PAYS" in said
    monkeypatch.setitem(fsspec.config.conf["gs"], "requester_pays", "my-project")
    assert reshard.verify(url, MODEL).ok


@pytest.fixture
def account(google, monkeypatch, tmp_path):
    """A made-up service account, whose tokens come from the mock."""
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "my-project", "private_key": key.decode()}
    account |= {"client_email": "me@example.com", "token_uri": f"{google.address}/token"}
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))


@pytest.mark.parametrize("token", [mock_stores.TOKEN, "anon"])
def test_from_a_public_bucket_to_ones_own(google, account, monkeypatch, tmp_path, token):
    monkeypatch.setitem(fsspec.config.conf["gs"], "token", token)
    reshard.merge(upload(google, MODEL, "public/model"), "gs://own/models/out")
    reshard.merge(MODEL, tmp_path / "out")
    assert written(google) == tree_of(tmp_path / "out")
    assert google.requests[0].is_signed == (token != "anon")


def test_credentials_that_were_revoked(cli, google, account, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf["gs"], "token", "google_default")
    refusal = mock_stores.Answer(400, {"error": "invalid_grant", "error_description": "Revoked"})
    google.fault = lambda request: refusal if request.path == "/token" else None
    said = cli("inspect", "gs://own/run/in", status=1).stderr
    assert "invalid_grant: Revoked" in said and "gcloud auth" in said and "Trying" not in said
