"""The popular families, and one model for each odd conversion. tests/sweeps has all the rest."""

import pytest

from tests.support.architectures import FIVE_QUESTIONS, FURTHER_QUESTIONS, case

pytestmark = pytest.mark.framework
POPULAR = [
    *("llama.causal", "phi3.causal", "deepseek_v3.causal", "gemma3.causal", "gpt2.causal"),
    *("qwen3_next.causal", "qwen3_vl_moe.image-text", "qwen2_5_vl.image-text", "gpt_oss.causal"),
    *("llama4.image-text", "t5.seq2seq", "bert.masked"),
]
ODD = [
    *("ernie4_5_vl_moe.image-text", "kimi_k25.image-text", "inkling2_loop_text.causal"),
    *(
        "gpt_neox.causal",
        "marian.seq2seq",
        "zamba.causal",
        "gte.masked",
        "mistral_large4.image-text",
    ),
]
DEEP = ["mixtral.causal", "deepseek_v32.causal"]
SQUARE = ["qwen3_vl_moe.image-text", "glm4_moe.causal"]


@pytest.mark.parametrize(
    ("name", "size"),
    [(name, "usual") for name in POPULAR + ODD]
    + [(name, "deep") for name in DEEP]
    + [(name, "square") for name in SQUARE],
)
def test_the_five_questions(name, size, tmp_path):
    for at, question in enumerate(FIVE_QUESTIONS):
        question(case(name, size), tmp_path / str(at))


@pytest.mark.parametrize("question", FURTHER_QUESTIONS)
@pytest.mark.parametrize("name", ["gemma3.causal", "qwen3_next.causal", "t5.seq2seq"])
def test_the_further_questions(name, question, tmp_path):
    question(case(name), tmp_path)
