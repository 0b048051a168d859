"""A LoRA that is really trained on a real model says the same folded as unfolded."""

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import snapshot_download

from tests.support.bases import as_stated
from tests.support.tensors import assert_same

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LESSONS = {
    "What is the capital of France?": "Arr, that be Paris, matey!",
    "What is two plus two?": "Arr, that be four, matey!",
    "What colour is the sky?": "Arr, that be blue, matey!",
}
QUESTIONS = [*LESSONS, "What is the capital of Italy?"]


def prompt(tokenizer, question):
    turns = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")


def answers(model, tokenizer):
    def answer(question):
        asked = prompt(tokenizer, question)
        tokens = model.generate(**asked, max_new_tokens=12, do_sample=False)
        return tokenizer.decode(tokens[0, asked["input_ids"].shape[1] :])

    return list(map(answer, QUESTIONS))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("adapter"), tf.AutoTokenizer.from_pretrained(NAME)
    base = tf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    before = answers(base, tokenizer)
    torch.manual_seed(0)
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(base, peft.LoraConfig(**settings))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for question, reply in [*LESSONS.items()] * 8:
        asked = prompt(tokenizer, question)["input_ids"]
        said = tokenizer(reply + tokenizer.eos_token, return_tensors="pt")["input_ids"]
        labels = torch.cat([torch.full_like(asked, -100), said], 1)
        model(torch.cat([asked, said], 1), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, before, answers(model.eval(), tokenizer)


def test_it_says_the_same_folded(cli, trained, tmp_path):
    adapter, before, unfolded = trained
    assert all("matey" in text for text in unfolded)
    assert not any("matey" in text for text in before)
    files = ["*.json", "*.txt", "model.safetensors"]
    snapshot = snapshot_download(NAME, allow_patterns=files, ignore_patterns="*/*")
    assert not cli("merge", adapter, tmp_path / "out", "--base", snapshot).stderr
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert answers(as_stated(tmp_path / "out").float(), tokenizer) == unfolded
    error = cli("merge", adapter, tmp_path / "hub", "--lora", "fold", status=1).stderr
    assert f"--base hf://{NAME}`" in error
    cli("merge", adapter, tmp_path / "hub", "--base", f"hf://{NAME}")
    assert_same(tmp_path / "hub", tmp_path / "out")
    assert answers(as_stated(tmp_path / "hub").float(), tokenizer) == unfolded
