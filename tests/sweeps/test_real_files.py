"""Published models go to `dcp`, load into the live model, give its outputs, and come back."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import snapshot_download

import reshard
from tests.support.tensors import assert_same

TOKENS = torch.arange(100, 116)[None]
TEXT = {"input_ids": TOKENS}
BOTH = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
SPEECH = {
    "input_features": torch.linspace(-1, 1, 240_000).view(1, 80, -1),
    "decoder_input_ids": TOKENS,
}
MODELS = {
    "openai-community/gpt2": TEXT,
    "google-t5/t5-small": BOTH,
    "distilbert/distilbert-base-uncased": TEXT,
    "openai/whisper-tiny": SPEECH,
    "HuggingFaceTB/SmolLM2-135M-Instruct": TEXT,
    "dslim/bert-base-NER": TEXT,
    "facebook/dinov2-small": {"pixel_values": torch.linspace(-1, 1, 2352).view(1, 3, 28, 28)},
}


def download(name):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")


@pytest.mark.parametrize("name", MODELS)
def test_there_and_back(name, tmp_path):
    folder = download(name)
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    original = model_class.from_pretrained(folder, dtype=torch.float32)
    reshard.convert(folder, tmp_path / "dcp", to="dcp", fsdp=2)
    live = model_class(config).float().eval()
    dcp.load({"model": live.state_dict()}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    with torch.no_grad():
        assert torch.equal(live(**MODELS[name])[0], original(**MODELS[name])[0])

    reshard.merge(tmp_path / "dcp", tmp_path / "back", dtype="fp32")
    back, report = model_class.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert_same(dict(back.state_dict()), dict(original.state_dict()))
    assert reshard.verify(folder, tmp_path / "dcp").ok
    if not report["unexpected_keys"]:
        live.save_pretrained(tmp_path / "theirs")
        assert_same(tmp_path / "back", tmp_path / "theirs")


def test_a_head_that_is_not_tied_although_the_class_ties_it(tmp_path):
    folder = download("google/flan-t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    assert not torch.equal(model.lm_head.weight, model.shared.weight)
    reshard.convert(folder, tmp_path / "dcp", to="dcp")
    reshard.merge(tmp_path / "dcp", tmp_path / "back")
    back = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "back")
    assert_same(dict(back.state_dict()), dict(model.state_dict()))
