"""hf://, against a mock of the Hub."""

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

import reshard
from reshard._storage.remote import outages
from tests.support import buckets, mock_stores
from tests.support.mock_stores import Answer
from tests.support.tensors import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]

URL = "hf://org/model"


@pytest.fixture
def hub(monkeypatch):
    with mock_stores.Cdn() as cdn, mock_stores.Hub(cdn) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(outages, "time", buckets.HurriedClock())
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_TOKEN", mock_stores.TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def publish(hub, count):
    weights = {f"layers.{n}.weight": torch.rand(768, 1024) for n in range(count)}
    hub.objects["model.safetensors"] = save(weights)
    return weights


def test_the_hub_is_asked_once_for_a_file(hub, tmp_path):
    weights = publish(hub, 40)
    reshard.merge(URL, tmp_path)
    assert_same(tmp_path, weights)
    assert sum("/resolve/" in request.path for request in hub.requests) == 1
    assert len(hub.requests) <= 4
    assert len(hub.cdn.requests) <= 12


def test_an_address_that_expires_is_asked_for_again(hub):
    weights, opened = publish(hub, 2), reshard.open(URL)
    hub.cdn.signature = "2"
    assert torch.equal(opened["layers.1.weight"][...], weights["layers.1.weight"])


@pytest.mark.parametrize("place", ["/api/models/org/model", "/resolve/"])
def test_the_rate_limit_is_waited_out(cli, hub, place):
    publish(hub, 1)
    answers = iter([Answer(429, b"", {"RateLimit": '"resolvers";r=0;t=200'})])
    hub.fault = lambda request: next(answers, None) if place in request.path else None
    assert "Waiting 200 s" in cli("verify", URL).stderr


def test_cut_bodies_are_fetched_again(hub, tmp_path):
    weights, answers = publish(hub, 2), iter([None, "short", "lost", Answer(502)])
    hub.cdn.fault = lambda request: next(answers, None)
    reshard.merge(URL, tmp_path)
    assert_same(tmp_path, weights)


def test_a_private_model_and_a_gated_one(cli, hub, monkeypatch):
    publish(hub, 1)
    gated = Answer(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": "It is restricted."})
    hub.fault = lambda request: gated if "/resolve/" in request.path else None
    assert "403 It is restricted. Check" in cli("inspect", URL, status=1).stderr
    monkeypatch.setenv("HF_TOKEN", "another")
    said = cli("inspect", URL, status=1).stderr
    assert "or is private" in said and "HF_TOKEN" in said
