"""Each library loads what reshard makes of its folder, and gives the source's outputs."""

import json
from itertools import product

import pytest
import torch

import reshard
from tests.support.releases import installed, judge

LIBRARIES = (
    *("diffusers==0.44.0", "timm==1.0.32", "torchvision==0.28.0", "open_clip_torch==4.3.0"),
    *("sentence-transformers==6.3.0", "scipy==1.17.1", "scikit-learn==1.9.1", "joblib==1.6.0"),
    *("threadpoolctl==3.8.0", "narwhals==2.31.0", "ftfy==6.3.1", "wcwidth==0.9.6"),
    "cloudpickle==3.1.3",
)
KINDS = [
    *("vae", "vae-bin", "vae-variant-parts", "pipeline", "pipeline-variant", "pipeline-of-one"),
    *("diffusers-lora", "peft", "peft-bin", "timm", "open-clip", "mixin"),
    *("sentences", "sentences-dense", "reranker", "speech", "vision"),
    *("router", "with-adapter"),
]
JOBS = {
    "convert": (reshard.convert, {}),
    "merge": (reshard.merge, {}),
    "parts": (reshard.merge, {"max_shard_size": "10KB"}),
    "cast": (reshard.merge, {"dtype": "fp16"}),
}
# These would make hundreds of files, or are of a library that reshard cannot know to take no parts.
WHOLE = {"mixin", "router", "sentences", "reranker", "speech", "vision"}
CASES = [
    (kind, job) for kind, job in product(KINDS, JOBS) if not (job == "parts" and kind in WHOLE)
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, path = tmp_path_factory.mktemp("folders"), [installed(*LIBRARIES)]
    judge("model_folders.py", "save", folder, path=path)
    jobs = {kind: (kind, str(folder / kind)) for kind in KINDS}
    for kind, job in CASES:
        function, options = JOBS[job]
        function(folder / kind, folder / f"{kind}.{job}", **options)
        jobs[f"{kind}.{job}"] = kind, str(folder / f"{kind}.{job}")
    judge("model_folders.py", "run", json.dumps(jobs), folder / "outputs.pt", path=path)
    return folder, torch.load(folder / "outputs.pt")


@pytest.mark.parametrize(("kind", "job"), CASES)
def test_the_library_gives_the_sources_outputs(results, kind, job):
    folder, outputs = results
    source, result = outputs[kind], outputs[f"{kind}.{job}"]
    assert not isinstance(source, str), source
    assert not isinstance(result, str), result
    assert source.abs().sum() > 0
    if job == "cast":
        assert (result - source).norm() < 0.02 * source.norm()
    else:
        # A kernel may round otherwise for a weight that is mapped at another alignment.
        torch.testing.assert_close(result, source, rtol=0, atol=1e-4)
        assert reshard.verify(folder / kind, folder / f"{kind}.{job}")
