import itertools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._storage.remote import outages
from tests.support import buckets, dcp
from tests.support.tensors import tree_of

_NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """A DCP of 32 MB, whose tensors are of all sizes."""
    folder, random = tmp_path_factory.mktemp("source"), torch.Generator().manual_seed(0)
    rows = [3000, *range(30, 630, 40), 1]
    weights = {
        f"layers.{n}.weight": torch.rand(r, 1021, generator=random) for n, r in enumerate(rows)
    }
    yield dcp.save({"model": weights, "epoch": 3}, folder / "ckpt", thread_count=2)
    shutil.rmtree(folder)


@pytest.fixture
def expected(source, tmp_path):
    """The files that the local engine writes to a local folder."""

    def files(**options):
        reshard.convert(source, tmp_path / "expected", overwrite=True, **options)
        return tree_of(tmp_path / "expected")

    return files


@pytest.fixture(scope="package")
def fine_tunes(tmp_path_factory):
    """A Llama of 4 MB in `base`, and adapters for all its linear layers in `one` and `two`."""
    folder, random = tmp_path_factory.mktemp("fine-tunes"), torch.Generator().manual_seed(0)
    linear = {f"self_attn.{part}_proj": (384, 384) for part in "qkvo"}
    linear |= {
        "mlp.gate_proj": (1152, 384),
        "mlp.up_proj": (1152, 384),
        "mlp.down_proj": (384, 1152),
    }
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (384,))
    base = {f"model.layers.0.{name}.weight": shape for name, shape in (linear | norms).items()}
    base |= {"model.embed_tokens.weight": (64, 384), "model.norm.weight": (384,)}
    config = {"model_type": "llama", "tie_word_embeddings": True, "vocab_size": 64}
    config |= {"hidden_size": 384, "intermediate_size": 1152}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 3}
    adapter = {
        f"base_model.model.model.layers.0.{name}.lora_{side}.weight": shape
        for name, (rows, columns) in linear.items()
        for side, shape in {"A": (4, columns), "B": (rows, 4)}.items()
    }
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": list(linear)}
    for name in ("base", "one", "two"):
        prefix, shapes, values = (
            ("", base, config) if name == "base" else ("adapter_", adapter, settings)
        )
        (folder / name).mkdir()
        tensors = {
            key: torch.randn(own, generator=random).bfloat16() for key, own in shapes.items()
        }
        save_file(tensors, folder / name / f"{prefix}model.safetensors", {"format": "pt"})
        (folder / name / f"{prefix}config.json").write_text(json.dumps(values))
    return folder


class Bucket:
    """A prefix of its own. The test's own requests go past the proxy, with boto3."""

    def __init__(self, proxy):
        self.proxy, self.s3 = proxy, buckets.client(proxy.upstream)
        self.prefix, self.environment = f"test {next(_NUMBERS)}", buckets.environment(proxy.port)

    def url(self, name):
        return f"s3://bucket/{self.prefix}/{name}"

    def put(self, name, content):
        self.s3.put_object(Bucket="bucket", Key=f"{self.prefix}/{name}", Body=content)

    def upload(self, folder, name="in"):
        for path, content in tree_of(folder).items():
            self.put(f"{name}/{path}", content)
        return self.url(name)

    def tree(self, name="out"):
        start = f"{self.prefix}/{name}/"
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix=start)
        keys = [o["Key"] for page in pages for o in page.get("Contents", ()) if o["Key"][-1] != "/"]
        return {
            key.removeprefix(start): self.s3.get_object(Bucket="bucket", Key=key)["Body"].read()
            for key in keys
        }

    def uploads(self):
        found = self.s3.list_multipart_uploads(Bucket="bucket").get("Uploads", [])
        return [upload for upload in found if upload["Key"].startswith(f"{self.prefix}/")]


@pytest.fixture(scope="package")
def proxy():
    with (
        tempfile.TemporaryDirectory() as folder,
        buckets.server(Path(folder)) as port,
        buckets.Proxy(port) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in buckets.environment(proxy.port).items():
            patch.setenv(name, value)
        patch.setattr(outages, "time", buckets.HurriedClock())
        yield proxy


@pytest.fixture
def bucket(proxy):
    proxy.clear()
    return Bucket(proxy)
