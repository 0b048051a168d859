"""--base on every kind of base and class, judged by peft's merge_and_unload and by transformers."""

import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import reshard
from tests.oracles import old_adapters
from tests.support.bases import as_stated, assert_as_peft_merges, edit_json, output_of, tuned
from tests.support.corpus import REPORTS
from tests.support.hf_trainer import run_jobs
from tests.support.models import FAMILIES, build, loaded, saved
from tests.support.releases import installed, judge
from tests.support.tensors import assert_same, stored

OLD = {
    "4.51": ("transformers==4.51.3", "peft==0.15.2", "tokenizers==0.21.4"),
    "4.57": ("transformers==4.57.6", "peft==0.17.1", "tokenizers==0.22.1"),
}
ALL = {"target_modules": "all-linear"}
FUSED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def fold(folder, base=None, **options):
    report = reshard.merge(
        folder / "adapter", folder / "out", base=base or folder / "base", **options
    )
    assert not report.warnings
    return report


def assert_names_of_merge(folder, base):
    reshard.merge(base, folder / "plain")
    assert stored(folder / "out").keys() == stored(folder / "plain").keys()


def rewrite(folder, rename):
    tensors = {rename(name): own.clone() for name, own in stored(folder).items()}
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    model = tuned(build(family), tmp_path / "adapter", **ALL)
    fold(tmp_path, saved(family))
    assert_as_peft_merges(tmp_path / "out", model)
    assert_names_of_merge(tmp_path, saved(family))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe", "gpt_oss"])
@pytest.mark.parametrize("layout", ["hf", "dcp --fsdp 2 --names hf"])
def test_fused_experts(cli, tmp_path, family, layout):
    cli("convert", saved(family), tmp_path / "base", "--to", *layout.split())
    model = tuned(build(family), tmp_path / "adapter", target_modules=["q_proj"], **FUSED)
    fold(tmp_path)
    assert_as_peft_merges(tmp_path / "out", model)
    assert_names_of_merge(tmp_path, saved(family))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", "dcp --tp 2 --fsdp 2"),
        ("qwen2", "megatron --tp 2 --pp 2"),
        ("llama", "megatron-legacy --tp 2"),
        ("qwen3_moe", "megatron --ep 2"),
        ("llama", "paddle --tp 2"),
        ("qwen2", "verl --fsdp 2"),
        ("llama", "vllm --tp 2"),
        ("phi3", "vllm --tp 2"),
        ("phi3", "dcp --tp 2"),
        ("mixtral", "vllm --tp 2"),
        ("ernie4_5", "paddle --tp 2"),
        ("qwen3", "paddle"),
        ("llama", "dcp --tp 2 --names megatron"),
        ("llama", "torch --names meta"),
        ("qwen2", "deepspeed --fsdp 2 --zero 3"),
        ("llama", "deepspeed-universal"),
    ],
)
def test_each_format(cli, tmp_path, family, layout):
    cli("convert", saved(family), tmp_path / "base", "--to", *layout.split())
    model = tuned(build(family), tmp_path / "adapter", **ALL)
    fold(tmp_path, max_memory="64KiB")
    assert_as_peft_merges(tmp_path / "out", model)
    assert_names_of_merge(tmp_path, tmp_path / "base")
    cli(
        "merge",
        tmp_path / "adapter",
        tmp_path / "kept",
        "--base",
        tmp_path / "base",
        "--names=keep",
    )
    cli("convert", tmp_path / "out", tmp_path / "there", "--to", *layout.split())
    cli("merge", tmp_path / "there", tmp_path / "expected", "--names=keep")
    assert_same(tmp_path / "kept", tmp_path / "expected")


@pytest.fixture(scope="module", params=OLD)
def old(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    packages = installed(*OLD[request.param], "huggingface-hub==0.36.0")
    judge("old_adapters.py", folder, path=[packages], USE_TF="0")
    for config in (folder / "qwen2_vl").glob("*/config.json"):  # 4.57 has it in the text_config.
        edit_json(config, architectures=["Qwen2VLForConditionalGeneration"])
    return folder


@pytest.mark.parametrize("case", old_adapters.CASES)
@pytest.mark.parametrize("form", ["saved by 4", "saved by 5", "live"])
def test_adapters_of_transformers_4(old, tmp_path, case, form):
    base = old / case / "base"
    if form != "saved by 4":
        model, base = as_stated(base), tmp_path / "base"
        model.save_pretrained(base, save_original_format=form != "live")
    reshard.merge(old / case / "adapter", tmp_path / "out", base=base)
    ours, theirs = (
        as_stated(own).state_dict() for own in (tmp_path / "out", old / case / "merged")
    )
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    assert_names_of_merge(tmp_path, base)


@pytest.mark.parametrize("case", ["mixtral-all", "qwen2_moe"])
def test_what_peft_makes_of_single_experts(old, tmp_path, case):
    import peft

    folder = old / case
    model = peft.PeftModel.from_pretrained(as_stated(folder / "base"), folder / "adapter")
    model.save_pretrained(tmp_path / "adapter")
    fold(tmp_path, folder / "base")
    assert_as_peft_merges(tmp_path / "out", model)


@pytest.mark.parametrize("case", ["llava", "gemma3", "qwen2_vl", "neox", "vit"])
def test_a_new_adapter_on_an_old_base(old, tmp_path, case):
    model = tuned(as_stated(old / case / "base"), tmp_path / "adapter", **ALL)
    fold(tmp_path, old / case / "base")
    assert_as_peft_merges(tmp_path / "out", model)


@pytest.mark.parametrize("case", ["llava", "gemma3"])
@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForCausalLM"])
def test_an_adapter_of_the_text_model(old, tmp_path, case, kind):
    whole = as_stated(old / case / "base")
    text = getattr(tf, kind).from_config(whole.config.text_config)
    text.base_model.load_state_dict(whole.model.language_model.state_dict())
    task = "CAUSAL_LM" if kind != "AutoModel" else None
    model = tuned(text, tmp_path / "adapter", task_type=task, target_modules=["q_proj"])
    fold(tmp_path, old / case / "base")
    whole.model.language_model.load_state_dict(model.merge_and_unload().base_model.state_dict())
    ours = as_stated(tmp_path / "out").state_dict()
    torch.testing.assert_close(ours, whole.state_dict(), atol=1e-6, rtol=0)


TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
PRETRAINED = {
    "llama": ("AutoModelForCausalLM", "q_proj"),
    "qwen2": ("AutoModelForCausalLM", "q_proj"),
    "qwen3_moe": ("AutoModelForCausalLM", "q_proj"),
    "gpt2": ("AutoModelForCausalLM", "c_attn"),
    "bert": ("AutoModelForPreTraining", "query"),
    "roberta": ("AutoModel", "query"),
}


@pytest.mark.parametrize("family", PRETRAINED)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("labels", [1, 3])
def test_another_class(tmp_path, family, task, labels):
    kind, module = PRETRAINED[family]
    build(family, kind).save_pretrained(tmp_path / "base")
    sizes = {"num_labels": labels} if task.endswith("CLS") else {}
    start = getattr(tf, TASKS[task]).from_pretrained(tmp_path / "base", **sizes)
    if start.base_model_prefix == "transformer" and family != "gpt2":  # It has loaded nothing.
        start.base_model.load_state_dict(build(family).base_model.state_dict())
    model = tuned(start, tmp_path / "adapter", task_type=task, target_modules=[module])
    expected = output_of(model)
    fold(tmp_path)
    torch.testing.assert_close(output_of(loaded(tmp_path / "out", TASKS[task])), expected)
    assert_as_peft_merges(tmp_path / "out", model)


@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
def test_a_head_shows_the_class(tmp_path, task):
    start = tf.AutoModelForSequenceClassification.from_pretrained(saved("llama"), num_labels=1)
    model = tuned(start, tmp_path / "adapter", modules_to_save=["score"])
    edit_json(tmp_path / "adapter/adapter_config.json", task_type=task)
    if task:
        edit_json(tmp_path / "adapter/adapter_config.json", auto_mapping=None)
    fold(tmp_path, saved("llama"))
    assert_as_peft_merges(tmp_path / "out", model)


def test_a_head_for_other_labels(tmp_path):
    build("bert", TASKS["SEQ_CLS"], num_labels=5).save_pretrained(tmp_path / "base")
    start = tf.BertForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=2, ignore_mismatched_sizes=True
    )
    model = tuned(start, tmp_path / "adapter", task_type="SEQ_CLS", target_modules=["query"])
    fold(tmp_path)
    assert_as_peft_merges(tmp_path / "out", model)


@pytest.mark.parametrize("task", ["FEATURE_EXTRACTION", "SEQ_2_SEQ_LM"])
def test_a_task_type_that_was_only_said(tmp_path, task):
    model = tuned(build("llama"), tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", task_type=task, auto_mapping=None)
    fold(tmp_path, saved("llama"))
    assert_as_peft_merges(tmp_path / "out", model)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_encoders_with_decoders(tmp_path, family):
    sizes = {"d_ff": 16, "d_kv": 4, "decoder_layers": 1, "decoder_attention_heads": 2}
    build(family, "AutoModelForSeq2SeqLM", **sizes).save_pretrained(tmp_path / "base")
    start = tf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base")
    model = tuned(start, tmp_path / "adapter", task_type="SEQ_2_SEQ_LM", **ALL)
    fold(tmp_path)
    assert_as_peft_merges(tmp_path / "out", model)
    assert_names_of_merge(tmp_path, tmp_path / "base")


def test_gpt2_without_its_prefix(tmp_path):
    shutil.copytree(saved("gpt2"), tmp_path / "base")
    rewrite(tmp_path / "base", lambda name: name.removeprefix("transformer."))
    model = tuned(build("gpt2"), tmp_path / "adapter", target_modules=["c_attn", "c_proj"])
    fold(tmp_path)
    assert_as_peft_merges(tmp_path / "out", model)
    assert_names_of_merge(tmp_path, tmp_path / "base")


def test_bert_with_gamma_and_beta(tmp_path):
    build("bert", "AutoModelForPreTraining").save_pretrained(tmp_path / "base")
    edit_json(tmp_path / "base/config.json", architectures=["BertForMaskedLM"])
    start = tf.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    old = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
    for new in old:
        rewrite(tmp_path / "base", lambda name, new=new: name.replace(new, old[new]))
    settings = {"target_modules": ["query"], "bias": "all", "modules_to_save": ["LayerNorm"]}
    model = tuned(start, tmp_path / "adapter", task_type="SEQ_CLS", **settings)
    fold(tmp_path)
    assert_as_peft_merges(tmp_path / "out", model)


TIED = {
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "both": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "tokens": {"trainable_token_indices": [4, 7]},
}


@pytest.mark.parametrize("case", TIED)
@pytest.mark.parametrize("added", [0, 3])
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "unknown"])
def test_a_tied_head_that_is_not_stored(tmp_path, case, added, family):
    known = "qwen2" if family == "unknown" else family
    shutil.copytree(saved(known), tmp_path / "base")
    start = loaded(tmp_path / "base")
    start.resize_token_embeddings(101 + added)
    model = tuned(start, tmp_path / "adapter", **TIED[case])
    if family == "unknown":
        edit_json(tmp_path / "base/config.json", model_type="unknown")
    reshard.merge(tmp_path / "adapter", tmp_path / "out", base=tmp_path / "base")
    edit_json(tmp_path / "out/config.json", model_type=known)
    ours = output_of(as_stated(tmp_path / "out"))
    # Folded and unfolded sums round differently, by up to 1e-4 in Gemma's large logits.
    torch.testing.assert_close(ours, output_of(model), atol=1e-3, rtol=0)


RUNS = {
    "q_proj": {"r": 3, "target_modules": ["q_proj", "down_proj"]},
    "norms": {
        "r": 3,
        "target_modules": ["v_proj", "up_proj"],
        "bias": "lora_only",
        "modules_to_save": ["input_layernorm"],
    },
    "head": {"r": 3, "target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
}
TRAINED = [
    *((mode, kind) for mode in ("plain", "zero1", "zero2", "zero3") for kind in RUNS),
    *((mode, kind) for mode in ("full", "sharded") for kind in ("q_proj", "norms")),
    ("fsdp1", "q_proj"),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    build("qwen2", num_hidden_layers=2).save_pretrained(folder / "base")
    jobs = [
        {"name": f"{mode}-{kind}", "mode": mode, "ranks": 1 if mode == "plain" else 2}
        | {"base": "base", "lora": RUNS[kind], "arguments": {"adam_epsilon": 1e-3}}
        for mode, kind in TRAINED
    ]
    run_jobs(folder, jobs)
    return folder


@pytest.mark.parametrize(("mode", "kind"), TRAINED)
def test_the_trainers_checkpoints(runs, tmp_path, mode, kind):
    """Each run takes the same steps, so the plain one's adapter is the judge of all."""
    import peft

    judged = runs / f"plain-{kind}/checkpoint-2"
    model = peft.PeftModel.from_pretrained(loaded(runs / "base"), judged)
    expected = output_of(model)
    assert not torch.allclose(expected, output_of(loaded(runs / "base")), atol=0.05)
    if mode == "sharded":  # The Trainer saves no settings there.
        shutil.copy(judged / "adapter_config.json", runs / f"{mode}-{kind}")
    report = reshard.merge(runs / f"{mode}-{kind}", tmp_path, base=runs / "base")
    assert not report.warnings
    torch.testing.assert_close(output_of(as_stated(tmp_path)), expected, atol=1e-3, rtol=0)
    assert ("lm_head.weight" in stored(tmp_path)) == (kind == "head")


def test_fewer_tokens_than_the_base_has_rows(tmp_path):
    start = build("qwen2")
    start.resize_token_embeddings(97)
    model = tuned(start, tmp_path / "adapter")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    fold(tmp_path, saved("qwen2"))
    assert_as_peft_merges(tmp_path / "out", model)


PUBLISHED = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "google-bert/bert-base-uncased": (TASKS["SEQ_CLS"], "SEQ_CLS"),
    "distilbert/distilbert-base-uncased": (TASKS["SEQ_CLS"], "SEQ_CLS"),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", "FEATURE_EXTRACTION"),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", None),
    "facebook/dinov2-small": ("AutoModelForImageClassification", None),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(tmp_path, name):
    from huggingface_hub import snapshot_download

    kind, task = PUBLISHED[name]
    base = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    heads = ["classifier"] if "Image" in kind else None
    start = getattr(tf, kind).from_pretrained(base)
    last = {n.rpartition(".")[2] for n, _ in start.named_modules()}
    modules = list(last & {"q", "q_proj", "q_lin", "query", "c_attn"})
    model = tuned(
        start, tmp_path / "adapter", task_type=task, target_modules=modules, modules_to_save=heads
    )
    fold(tmp_path, base)
    assert_as_peft_merges(tmp_path / "out", model)
    shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        *((case, ALL) for case in ("nf4-gpt2", "int4-qwen3", "int8-llama", "fp4-llama")),
        ("mxfp4-gpt-oss", {"target_modules": ["q_proj"], **FUSED}),
    ],
)
def test_quantized_bases(tmp_path, case, settings):
    """The libraries judge the dequantized weights in test_quantizers.py."""
    base = REPORTS / case / "ckpt"
    reshard.merge(base, tmp_path / "wide", dequantize=True, dtype="fp32")
    model = tuned(loaded(tmp_path / "wide"), tmp_path / "adapter", **settings)
    fold(tmp_path, base, dtype="fp32")
    assert_as_peft_merges(tmp_path / "out", model)


@pytest.fixture(scope="module")
def qlora(tmp_path_factory):
    folder, packages = tmp_path_factory.mktemp("qlora"), installed("bitsandbytes==0.51.0")
    model = build("llama", hidden_size=64, intermediate_size=128)
    model.bfloat16().save_pretrained(folder / "base")
    judge("qlora.py", folder, path=[packages], TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1")
    return folder


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("source", ["adapter", "whole"])
def test_qlora(qlora, tmp_path, kind, source):
    import peft

    run = qlora / kind
    assert not reshard.merge(run / source, tmp_path / "wide", base=qlora / "base").warnings
    model = peft.PeftModel.from_pretrained(loaded(qlora / "base"), run / "adapter")
    assert_as_peft_merges(tmp_path / "wide", model)
    assert not reshard.merge(run / source, tmp_path / "out", base=run / "quantized").warnings
    ours = as_stated(tmp_path / "out").state_dict()
    torch.testing.assert_close(ours, torch.load(run / "merged.pt"))


def test_folding_and_quantizing_in_one_pass(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 8}
    tuned(build("llama", **sizes), tmp_path / "adapter", **ALL)
    fold(tmp_path, saved("llama", **sizes), quantize="fp8", verify=True)
    reshard.merge(tmp_path / "adapter", tmp_path / "wide", base=saved("llama", **sizes))
    reshard.merge(tmp_path / "wide", tmp_path / "expected", quantize="fp8")
    assert_same(tmp_path / "out", tmp_path / "expected")


def test_a_head_that_several_classes_have(cli, tmp_path):
    build("bert", "AutoModelForPreTraining").save_pretrained(tmp_path / "base")
    start = tf.BertForTokenClassification.from_pretrained(tmp_path / "base")
    model = tuned(start, tmp_path / "adapter", task_type="TOKEN_CLS", target_modules=["query"])
    edit_json(tmp_path / "adapter/adapter_config.json", task_type=None)
    with pytest.raises(reshard.Error, match="Set the task_type"):
        fold(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", task_type="TOKEN_CLS")
    fold(tmp_path)
    assert_as_peft_merges(tmp_path / "out", model)


def test_names_that_two_parts_have(tmp_path):
    sizes = {"decoder_layers": 4, "decoder_attention_heads": 2}
    whole = build("bart", "AutoModelForSeq2SeqLM", **sizes)
    whole.save_pretrained(tmp_path / "base")
    model = tuned(whole.model.encoder, tmp_path / "adapter", target_modules=["q_proj"])
    settings = tmp_path / "adapter/adapter_config.json"
    edit_json(settings, auto_mapping=None)
    with pytest.raises(reshard.Error, match='"base_model_class": "BartEncoder"'):
        fold(tmp_path)
    edit_json(settings, auto_mapping={"base_model_class": "BartEncoder"})
    fold(tmp_path)
    model.merge_and_unload()
    torch.testing.assert_close(as_stated(tmp_path / "out").state_dict(), whole.state_dict())
