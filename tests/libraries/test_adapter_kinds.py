"""Each kind of LoRA, from each source, judged by peft's model and by its `merge_and_unload`."""

import json

import pytest
import torch

import reshard
from tests.libraries.test_bases import OLD
from tests.support.models import loaded
from tests.support.peft_runs import Kind, edit_settings, fine_tune, fold, outputs_of, train
from tests.support.releases import installed, judge
from tests.support.tensors import assert_same

ALL = {"target_modules": "all-linear"}
QV = {"target_modules": ["q_proj", "v_proj"]}
DORA = {"use_dora": True}
CONV1D = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
ENDS = ["embed_tokens", "lm_head"]
TIED = {"ensure_weight_tying": True}
EXPERTS = {"target_parameters": ["experts.down_proj", "experts.gate_up_proj"], **QV}
DOWN = {"target_parameters": ["experts.down_proj"], "target_modules": []}
CLASSIFIER = "AutoModelForSequenceClassification"
PATTERNS = {
    "rank_pattern": {"^model.layers.1.self_attn.q_proj": 2, "up_proj": 7, "proj": 9},
    "alpha_pattern": {r"layers\.[02]\.self_attn\.(v|k)_proj": 40, "up_proj|down_proj": 3.5},
}


def on(*modules):
    return {"target_modules": list(modules)}


def whole(*modules):
    return {"modules_to_save": list(modules)}


def tokens(indices):
    return {"trainable_token_indices": indices}


FOLDED = {
    "plain": Kind("llama", ALL),
    "plain-neox": Kind("gpt_neox", ALL),
    "plain-t5": Kind("t5", ALL),
    "plain-gemma3": Kind("gemma3", QV),
    "rslora": Kind("llama", ALL | {"use_rslora": True}),
    "rslora-bert": Kind("bert", on("query", "value") | {"use_rslora": True}),
    "patterns": Kind("llama", ALL | PATTERNS),
    "patterns-rslora": Kind("qwen2", ALL | PATTERNS | {"use_rslora": True}),
    "some-layers": Kind("llama", QV | {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
    "conv1d": Kind("gpt2", CONV1D),
    "conv1d-and-head": Kind("gpt2", on("c_proj", "lm_head"), merges_alike=False),
    "dora": Kind("llama", ALL | DORA),
    "dora-patterns": Kind("qwen2", ALL | DORA | PATTERNS | {"use_rslora": True}),
    "dora-conv1d": Kind("gpt2", CONV1D | DORA),
    "dora-embedding": Kind("llama", on(*ENDS) | DORA),
    "dora-positions": Kind("bert", on("position_embeddings", "key") | DORA),
    "dora-conv2d": Kind("siglip", on("patch_embedding", "fc1") | DORA),
    "dora-audio": Kind("wav2vec2", on("0.conv", "1.conv", "q_proj") | DORA),
    "conv2d": Kind("siglip", on("patch_embedding") | {"lora_bias": True}),
    "audio": Kind("wav2vec2", on("0.conv", "1.conv", "out_proj")),
    "attention": Kind("siglip", on("attention", "q_proj") | {"alpha_pattern": {"attention": 5}}),
    "embedding": Kind("llama", on(*ENDS, "q_proj")),
    "embedding-neox": Kind("gpt_neox", on("embed_in", "dense")),
    "saved": Kind("llama", QV | whole("lm_head", "norm", "input_layernorm")),
    "saved-block": Kind("gpt2", on("c_attn") | whole("mlp", "ln_f") | {"bias": "all"}),
    "saved-vision": Kind("gemma3", QV | whole("multi_modal_projector")),
    "reward": Kind("llama", QV | {"task_type": "SEQ_CLS"}, task=CLASSIFIER),
    "reward-tied": Kind("qwen2", on("embed_tokens") | {"task_type": "SEQ_CLS"}, task=CLASSIFIER),
    "classifier": Kind(
        "roberta", on("query", "dense") | {"task_type": "SEQ_CLS", "bias": "all"}, task=CLASSIFIER
    ),
    "answers": Kind(
        "bert", on("key") | {"task_type": "QUESTION_ANS"}, task="AutoModelForQuestionAnswering"
    ),
    "bias-all": Kind("llama", QV | {"bias": "all"}),
    "bias-all-bert": Kind("bert", on("query") | {"bias": "all"}),
    "bias-own": Kind("qwen2", QV | {"bias": "lora_only"}),
    "bias-own-gpt2": Kind("gpt2", CONV1D | {"bias": "lora_only", "lora_bias": True}),
    "lora-bias": Kind("llama", QV | {"lora_bias": True, "use_rslora": True}),
    "tie-embedding": Kind("qwen2", on("embed_tokens"), merges_alike=False),
    "tie-head": Kind("bloom", on("lm_head", "dense"), merges_alike=False),
    "tie-both": Kind("qwen2", on(*ENDS), merges_alike=False),
    "tie-gemma3": Kind("gemma3", on("embed_tokens", "q_proj"), merges_alike=False),
    "tie-bert": Kind("bert", on("word_embeddings", "query"), merges_alike=False),
    "tie-bart": Kind("bart", on("lm_head", "q_proj"), merges_alike=False),
    "tie-t5": Kind("t5", on("lm_head", "q"), merges_alike=False),
    "tie-saved-head": Kind("qwen2", QV | whole("lm_head")),
    "tie-saved-embedding": Kind("gpt2", CONV1D | whole("wte")),
    "tie-saved-both": Kind("gemma3", QV | whole(*ENDS)),
    "tie-kept-saved": Kind("qwen2", QV | whole("embed_tokens") | TIED),
    "tie-kept": Kind("qwen2", on("embed_tokens", "q_proj") | TIED, merges_alike=False),
    "tie-kept-pattern": Kind(
        "qwen2", on(*ENDS) | TIED | {"rank_pattern": {"embed_tokens": 3}}, merges_alike=False
    ),
    "added": Kind("llama", QV | whole(*ENDS), 108),
    "added-frozen": Kind("llama", QV, 108),
    "added-adapted": Kind("llama", on(*ENDS), 108),
    "added-tied": Kind("qwen2", QV, 108),
    "added-tied-saved": Kind("qwen2", QV | whole(*ENDS), 108),
    "added-one-saved": Kind("qwen2", QV | whole("embed_tokens"), 108),
    "added-kept": Kind("qwen2", QV | whole(*ENDS) | TIED, 108),
    "added-gpt2": Kind("gpt2", CONV1D, 108),
    "added-gemma3": Kind("gemma3", QV | whole(*ENDS), 108),
    "added-bert": Kind("bert", on("query"), 108),
    "added-bart": Kind("bart", QV, 108),
    "fewer": Kind("llama", QV | whole("lm_head"), 90),
    "tokens": Kind("llama", QV | tokens([100, 4, 5, 99, 7])),
    "tokens-tied": Kind("qwen2", QV | tokens([4, 98])),
    "tokens-t5": Kind("t5", on("q") | tokens([4, 98])),
    "tokens-both": Kind("llama", QV | tokens({"embed_tokens": [4, 5], "lm_head": [9, 0]})),
    "tokens-by-name": Kind("gpt2", CONV1D | tokens({"wte": [4, 5]})),
    "tokens-apart": Kind(
        "qwen2", QV | tokens({"embed_tokens": [4, 5], "lm_head": [9]}), merges_alike=False
    ),
    "tokens-under-lora": Kind("qwen2", on("lm_head") | tokens([4, 98]), merges_alike=False),
    "tokens-added": Kind("qwen2", QV | tokens([101, 102, 103]), 104),
    "tokens-added-untied": Kind("llama", QV | tokens([102, 103]), 104),
    "experts": Kind("qwen3_moe", EXPERTS),
    "experts-mixtral": Kind(
        "mixtral",
        EXPERTS | {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"gate_up_proj": 3}},
    ),
    "experts-as-modules": Kind("qwen3_moe", on("gate_proj", "up_proj", "down_proj", "gate")),
    "experts-transposed": Kind("gpt_oss", EXPERTS | {"use_rslora": True}),
    "experts-square": Kind("gpt_oss", DOWN),
    "experts-llama4": Kind("llama4", EXPERTS),
    "experts-square-llama4": Kind("llama4", DOWN),
    "experts-biases": Kind(
        "gpt_oss",
        {
            "target_parameters": [
                "down_proj_bias",
                "down_proj",
                "gate_up_proj_bias",
                "router.weight",
            ]
        },
    ),
    "parameters": Kind("gpt2", {"target_parameters": ["c_proj.weight"], "target_modules": []}),
    "gaussian": Kind("llama", QV | {"init_lora_weights": "gaussian"}),
    "orthogonal": Kind("llama", QV | {"init_lora_weights": "orthogonal"}),
    "mica": Kind("llama", QV | {"init_lora_weights": "mica"}),
    "nora": Kind("llama", QV | {"init_lora_weights": "nora"}),
    "velora": Kind("llama", QV | {"velora_config": {"num_groups": 4}}),
    "monteclora": Kind("llama", QV | {"monteclora_config": {"num_samples": 2}}),
}
BLOCKS = {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}
REFUSED = {
    "activated LoRA": {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"},
    "block-diagonal LoRA": {"use_bdlora": BLOCKS},
    "KaSA": {"kasa_config": {"beta": 0.1}},
    "layer replication": {"layer_replication": [[0, 2], [1, 3]]},
}
SOURCES = ["whole", "saved", "trained", "trainer"]


@pytest.fixture(scope="module", params=FOLDED)
def run(request, tmp_path_factory):
    return fine_tune(tmp_path_factory.mktemp("run"), FOLDED[request.param])


def sources_of(run):
    """The trainable weights alone lack new tokens' frozen rows, MiCA's B, and others' buffers."""
    settings = run.kind.settings
    is_partial = run.kind.tokens or settings.get("init_lora_weights") == "mica"
    is_partial = is_partial or settings.keys() & {"velora_config", "monteclora_config"}
    return [source for source in SOURCES if source != "trained" or not is_partial]


def test_folding_a_whole_model(run, tmp_path):
    fold(run, "whole", tmp_path)
    run.assert_folded(tmp_path)


def test_folding_into_a_base(run, tmp_path):
    for source in sources_of(run):
        reshard.merge(run.folder / source, tmp_path / source, base=run.folder / "base")
        run.assert_folded(tmp_path / source)


def test_the_adapter_alone(run, tmp_path):
    for source in sources_of(run):
        reshard.merge(run.folder / source, tmp_path / source, lora="adapter")
        run.assert_adapter(tmp_path / source)
    for source in ("saved", "trainer"):
        assert_same(
            *(f / "adapter_model.safetensors" for f in (tmp_path / source, run.folder / "saved"))
        )


@pytest.mark.parametrize("title", REFUSED)
def test_what_is_not_folded_is_written_alone(cli, tmp_path, title):
    run = fine_tune(tmp_path, Kind("llama", QV | REFUSED[title], merges_alike=False))
    said = cli("merge", tmp_path / "saved", tmp_path / "out", "--base", tmp_path / "base", status=1)
    assert title in said.stderr and "--lora adapter" in said.stderr
    for source in ("whole", "saved", "trainer"):
        cli("merge", tmp_path / source, tmp_path / "out" / source, "--lora", "adapter")
        run.assert_adapter(tmp_path / "out" / source)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Kind("wav2vec2", on("pos_conv_embed.conv"), merges_alike=False), "--lora adapter"),
        (Kind("qwen2", on("o_proj") | {"lora_bias": True}, merges_alike=False), "has a bias"),
    ],
)
def test_what_no_weight_can_hold_is_written_alone(cli, tmp_path, kind, words):
    run = fine_tune(tmp_path, kind, ["whole"])
    arguments = ("merge", tmp_path / "whole", tmp_path / "out", "--lora")
    assert words in cli(*arguments, "fold", status=1).stderr
    cli(*arguments, "adapter")
    run.assert_adapter(tmp_path / "out")


@pytest.mark.parametrize("method", ["pissa", "pissa_niter_4", "olora"])
def test_an_initialisation_that_changes_the_base(cli, tmp_path, method):
    run = fine_tune(tmp_path, Kind("llama", QV | {"init_lora_weights": method}), ["whole"])
    fold(run, "whole", tmp_path / "from-whole")
    run.assert_folded(tmp_path / "from-whole")
    for source in ("saved", "whole"):
        arguments = ("merge", tmp_path / source, tmp_path / "out", "--base", tmp_path / "base")
        assert "changes the base's weights" in cli(*arguments, status=1).stderr

    residual = run.base()
    changed = dict(reshard.open(tmp_path / "whole").full())
    changed = {
        n[len("base_model.model.") :].replace(".base_layer", ""): changed[n] for n in changed
    }
    residual.load_state_dict({name: changed[name] for name in residual.state_dict()})
    residual.save_pretrained(tmp_path / "residual")
    edit_settings(tmp_path / "saved", init_lora_weights=True)
    cli("merge", tmp_path / "saved", tmp_path / "out", "--base", tmp_path / "residual")
    run.assert_folded(tmp_path / "out")


def test_an_adapter_that_peft_has_converted(tmp_path):
    import peft

    run = fine_tune(tmp_path, Kind("llama", QV), [])
    settings = peft.LoraConfig(r=4, init_lora_weights="pissa", **QV)
    model = peft.get_peft_model(run.base(), settings)
    settings.init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    settings.init_lora_weights = "pissa"
    outputs = outputs_of(train(model))
    start = str(tmp_path / "initial")
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=start)
    reshard.merge(tmp_path / "plain", tmp_path / "out", base=tmp_path / "base")
    torch.testing.assert_close(outputs_of(loaded(tmp_path / "out")), outputs, atol=2e-4, rtol=1e-4)


SQUARE = ["experts", "experts-transposed", "experts-square", "experts-square-llama4", "attention"]
OLDER = {
    ("peft==0.18.1",): SQUARE,
    ("peft==0.19.0",): SQUARE,
    ("peft==0.19.1",): SQUARE,
    (*OLD["4.57"], "huggingface-hub==0.36.0"): [
        *("experts-transposed", "experts-square", "experts-llama4", "dora-conv1d"),
        *("classifier", "saved-block", "added-tied-saved", "tokens-added", "bias-all-bert"),
    ],
    ("transformers==4.40.2", "peft==0.10.0", "tokenizers==0.19.1", "huggingface-hub==0.23.5"): [
        *("dora", "conv1d", "embedding", "saved", "classifier", "reward", "added"),
        *("bias-all", "rslora"),
    ],
}


@pytest.mark.parametrize("packages", OLDER, ids=" ".join)
def test_the_adapters_of_older_releases(tmp_path, packages):
    kinds = {name: FOLDED[name] for name in OLDER[packages]}
    if "peft==0.10.0" in packages:  # Its merge leaves the adapter within a trained copy as it is.
        kinds["classifier"] = kinds["classifier"]._replace(merges_alike=False)
    judge("peft_fine_tunes.py", tmp_path, json.dumps(kinds), path=[installed(*packages)])
    for name in kinds:
        run = torch.load(tmp_path / name / "run.pt", weights_only=False)
        for source in ("whole", "saved"):
            fold(run, source, out := tmp_path / name / f"from-{source}")
            run.assert_folded(out)
