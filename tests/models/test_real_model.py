"""A real, pretrained model through five layouts."""

import pytest
import torch

from tests.support.models import loaded
from tests.support.tensors import assert_same

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("transformers")]
LAYOUTS = [
    "megatron-legacy --tp 3 --pp 3 --vpp 2",
    "megatron",
    "vllm --tp 3",
    "paddle --tp 3 --pp 2",
    "dcp --tp 3 --fsdp 2",
]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        tokens = loaded(folder).float().generate(**prompt, max_new_tokens=10, do_sample=False)
    return tokenizer.decode(tokens[0])


@pytest.fixture(scope="module")
def original():
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    return folder, answer(folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_comes_back_and_says_the_same(cli, original, tmp_path, layout):
    folder, text = original
    cli("convert", folder, tmp_path / "there", "--to", *layout.split())
    cli("merge", tmp_path / "there", tmp_path / "back")
    assert_same(tmp_path / "back", folder)
    assert "Paris" in text
    assert answer(tmp_path / "back") == text


def test_reading_from_the_hub(cli, original):
    assert "Llama, 30 layers" in cli("inspect", f"hf://{NAME}").stdout
    cli("verify", f"hf://{NAME}", original[0], "--include", "model.layers.7.*")
