"""merge --base. tests/libraries/test_bases.py has each kind of base, class and trainer."""

import json
import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._formats.folders.configs import folders_for_side_files
from reshard._storage import files
from tests.support import dcp, hf_trainer
from tests.support.bases import as_stated, assert_as_peft_merges, edit_json, output_of, tuned
from tests.support.corpus import CORPUS
from tests.support.models import build, loaded, saved
from tests.support.quantized import quantized_model
from tests.support.releases import RECORDED
from tests.support.tensors import assert_same, stored

BASE = CORPUS / "hf-safetensors/ckpt"
ROOT = "base_model.model."
QUERY = "model.layers.0.self_attn.q_proj"


def judged(test):
    return pytest.mark.framework(pytest.mark.xdist_group("transformers")(test))


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """`base` is a model, and `adapter` adds 1 to each element of one weight."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(BASE, "base")
    write_adapter(tmp_path / "adapter")


def write_adapter(folder, module=QUERY, whole=None, **settings):
    rows, columns = stored(BASE)[f"{QUERY}.weight"].shape
    tensors = {
        f"{module}.lora_A.weight": torch.ones(2, columns),
        f"{module}.lora_B.weight": torch.full((rows, 2), 0.25),
    } | (whole or {})
    folder.mkdir(exist_ok=True, parents=True)
    save_file({ROOT + n: own for n, own in tensors.items()}, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": "base"}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))


def expected(base=BASE):
    weights = stored(base)
    return weights | {f"{QUERY}.weight": weights[f"{QUERY}.weight"] + 1}


def fold(cli, *options, status=0, adapter="adapter", out="out", base="base"):
    return cli("merge", adapter, out, "--base", base, *options, status=status)


def follow(cli, text):
    cli(*shlex.split(re.search(r"`reshard (merge .*?)`", text)[1]))


def texts(folder):
    names = (own for own in folder.rglob("*") if own.is_file() and "safetensors" not in own.name)
    return {str(own.relative_to(folder)): own.read_text() for own in names}


def write(folder, values):
    for name, value in values.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(json.dumps(value))


@judged
def test_fused_experts_that_are_stored_singly(tmp_path):
    fused = ["experts.gate_up_proj", "experts.down_proj"]
    model = tuned(build("mixtral"), "adapter", target_modules=["q_proj"], target_parameters=fused)
    reshard.merge("adapter", "out", base=saved("mixtral"))
    assert_as_peft_merges(tmp_path / "out", model)
    assert stored("out").keys() == stored(saved("mixtral")).keys()


@judged
def test_a_reward_head_on_a_base_from_megatron(cli, tmp_path):
    import transformers

    kind = transformers.AutoModelForSequenceClassification
    start = kind.from_pretrained(saved("llama"), num_labels=1)
    model = tuned(start, "adapter", task_type="SEQ_CLS")
    cli("convert", saved("llama"), "cut", "--to", "megatron", "--tp", "2")
    assert "no part of a LlamaForSequenceClassification" in fold(cli, base="cut").stdout
    assert_as_peft_merges(tmp_path / "out", model)


@judged
def test_a_tied_head_and_added_tokens(tmp_path):
    start = build("qwen2")
    start.resize_token_embeddings(104, mean_resizing=False)
    model = tuned(start, "adapter", modules_to_save=["lm_head", "embed_tokens"])
    reshard.merge("adapter", "out", base=saved("qwen2"))
    ours = output_of(as_stated(tmp_path / "out"))
    torch.testing.assert_close(ours, output_of(model), atol=1e-4, rtol=0)


@judged
@pytest.mark.parametrize("case", ["plain-lora", "full-lora", "zero3-lora"])
def test_the_trainers_checkpoints(tmp_path, case):
    import peft

    sizes = {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 2}
    base = saved("qwen2", **sizes, num_attention_heads=2, num_key_value_heads=1)
    assert not reshard.merge(hf_trainer.RUNS / case, "out", base=base).warnings
    model = peft.PeftModel.from_pretrained(loaded(base), hf_trainer.saved(case))
    assert_as_peft_merges(tmp_path / "out", model)


@judged
@pytest.mark.parametrize("case", ["fsdp2-lora-only", "fsdp1-lora"])
def test_verls_checkpoints(tmp_path, case):
    import peft
    import transformers

    run = RECORDED / "verl" / case
    config = transformers.AutoConfig.from_pretrained(run / "huggingface")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    reshard.merge(run, "out", base="base")
    reshard.merge(run, "pefts", lora="adapter")
    assert_as_peft_merges(tmp_path / "out", peft.PeftModel.from_pretrained(loaded("base"), "pefts"))


def test_verl_with_only_the_adapter(cli, tmp_path):
    run = RECORDED / "verl/fsdp2-lora-only"
    whole = stored(RECORDED / "verl/fsdp1-lora.safetensors")
    start = f"loaded.{ROOT}"
    plain = {n.removeprefix(start).replace(".base_layer", ""): t for n, t in whole.items()}
    plain = {name: own for name, own in plain.items() if "lora_" not in name and ROOT not in name}
    plain = {name: own for name, own in plain.items() if name.startswith(("model.", "lm_head."))}
    save_file(plain, "plain.safetensors")
    fold(cli, "--names", "keep", adapter=run, base="plain.safetensors", out="out.safetensors")
    meta, parts = json.loads((run / "lora_train_meta.json").read_text()), reshard.open(run)
    for name in (name for name in parts if "lora_A" in name):
        product = parts[name.replace("lora_A", "lora_B")][...].float() @ parts[name][...].float()
        weight = name.removeprefix(ROOT).partition("lora_A")[0] + "weight"
        plain[weight] = plain[weight] + product * meta["lora_alpha"] / meta["r"]
    torch.testing.assert_close(stored("out.safetensors"), plain)


def test_single_experts_of_transformers_4(cli, tmp_path):
    base = CORPUS / "hf-safetensors-moe/ckpt"
    weights = stored(base)
    name = next(name for name in weights if ".experts.1." in name)
    rows, columns = weights[name].shape
    parts = {"lora_A": torch.ones(2, columns), "lora_B": torch.full((rows, 2), 0.25)}
    tensors = {f"{ROOT}{name[:-6]}{part}.weight": own for part, own in parts.items()}
    save_file(tensors, "adapter/adapter_model.safetensors")
    cli("convert", base, "live", "--to", "dcp", "--names", "hf")
    for number, own in enumerate((base, "live")):
        fold(cli, base=own, out=f"out{number}")
        assert_same(tmp_path / f"out{number}", weights | {name: weights[name] + 1})


@pytest.mark.parametrize(
    ("source", "moved"),
    [
        ("adapter/adapter_model.safetensors", "adapter"),
        ("run", "run/checkpoint-7"),
        ("run/other", "run/other"),
        ("base", "base"),
    ],
)
def test_where_the_adapter_may_lie(cli, tmp_path, source, moved):
    write_adapter(tmp_path / moved)
    fold(cli, adapter=source)
    assert_same(tmp_path / "out", expected())
    assert not list(tmp_path.glob("out/adapter*"))


def test_an_adapter_of_the_bare_model_in_a_bin_file(cli, tmp_path):
    write_adapter(tmp_path / "adapter", QUERY.removeprefix("model."), task_type="CAUSAL_LM")
    torch.save(stored("adapter/adapter_model.safetensors"), "adapter/adapter_model.bin")
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    fold(cli)
    assert_same(tmp_path / "out", expected())


def test_a_model_of_no_table(cli, tmp_path):
    edit_json(tmp_path / "base/config.json", model_type="own")
    fold(cli)
    assert_same(tmp_path / "out", expected())
    head = {"score.weight": torch.ones(1, 4)}
    write_adapter(tmp_path / "adapter", whole=head, task_type="SEQ_CLS")
    assert "adds the head score.weight" in fold(cli, out="reward").stderr
    assert torch.equal(stored("reward")["score.weight"].float(), head["score.weight"])
    code = {"AutoModelForSequenceClassification": "org/repo--modeling_own.OwnForScores"}
    edit_json(tmp_path / "base/config.json", auto_map=code)
    assert "adds the head" not in fold(cli, out="stated").stderr
    config = json.loads(texts(tmp_path / "stated")["config.json"])
    assert (config["architectures"], len(config["id2label"])) == (["OwnForScores"], 1)


def test_options_apply_to_the_result(cli, tmp_path):
    options = ["--include", "model.layers.0.*", "--exclude", "*.mlp.*", "--dtype", "fp16"]
    fold(cli, *options, "--keep-dtype", "*.q_proj.weight", out="part.safetensors")
    part = {n: t for n, t in expected().items() if ".0." in n and "mlp" not in n}
    part = {name: own if "q_proj" in name else own.half() for name, own in part.items()}
    assert_same(tmp_path / "part.safetensors", part)
    (tmp_path / "rules").write_text(f"{QUERY}.weight -> query")
    fold(cli, "--rules", "rules", out="ruled.safetensors")
    assert torch.equal(stored("ruled.safetensors")["query"], expected()[f"{QUERY}.weight"])


def test_names_of_another_framework(cli, tmp_path):
    fold(cli)
    cli("merge", "out", "expected", "--names", "megatron")
    fold(cli, "--names", "megatron", out="named")
    cli("convert", "base", "cut", "--to", "megatron", "--tp", "2")
    fold(cli, base="cut", out="back")
    assert_same(tmp_path / "named", tmp_path / "expected")
    assert_same(tmp_path / "back", expected())


@pytest.mark.parametrize("options", [["--lora", "adapter"], ["--state", "all"]])
def test_wrong_usage(cli, options):
    assert options[0] in fold(cli, *options, status=2).stderr
    fold(cli, "--lora", "fold", "--state", "model")


@pytest.mark.parametrize("out", ["base", "adapter", "adapter/adapter_model.safetensors"])
def test_neither_source_is_overwritten(cli, tmp_path, out):
    fold(cli, "--overwrite", out=out, status=1)
    assert_same(tmp_path / "base", BASE)
    fold(cli)
    assert_same(tmp_path / "out", expected())


@pytest.mark.parametrize(
    "job",
    [
        "merge --lora fold",
        "merge --config base",
        "merge --names hf",
        "merge --quantize fp8",
        "convert --to vllm",
        "convert --to megatron --config base",
        "convert --to hf --for vllm",
    ],
)
def test_without_a_base_the_error_has_the_command(cli, tmp_path, job):
    error = cli(*job.split(), "adapter", "OUT", status=1).stderr
    assert "trained on base" in error
    follow(cli, error)
    assert_same(tmp_path / "OUT", expected())


def test_a_plain_merge_keeps_the_adapter_and_names_its_base(cli, tmp_path):
    follow(cli, cli("merge", "adapter", "copy").stderr)
    assert_same(tmp_path / "OUT", expected())
    assert {own.name for own in (tmp_path / "copy").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    assert "--base MODEL" in cli("merge", hf_trainer.saved("zero3-lora"), "run").stderr
    assert "merge adapter OUT --base base" in cli("inspect", "adapter").stdout


@pytest.mark.parametrize(
    ("settings", "option"),
    [
        ({"base_model_name_or_path": "org/model"}, "hf://org/model`"),
        ({"base_model_name_or_path": "org/model", "revision": "v2"}, "hf://org/model@v2"),
        (
            {"base_model_name_or_path": "/gone/models--org--model/snapshots/ab1"},
            "hf://org/model@ab1",
        ),
        ({"base_model_name_or_path": "old-name"}, "hf://OWNER/old-name"),
        ({"base_model_name_or_path": "/gone/model"}, "MODEL"),
        ({"base_model_name_or_path": None}, "MODEL"),
    ],
)
def test_how_the_base_is_spelled(cli, tmp_path, settings, option):
    write_adapter(tmp_path / "adapter", **settings)
    assert f"--base {option}" in cli("merge", "adapter", "o", "--lora=fold", status=1).stderr


def test_sources_in_the_wrong_places(cli):
    assert "--base hf://org/model." in fold(cli, base="org/model", status=1).stderr
    assert "adapter goes first" in fold(cli, adapter="base", base="adapter", status=1).stderr
    assert "adapter of its own" in fold(cli, base="adapter", status=1).stderr


def test_a_weight_that_matches_nothing(cli, tmp_path):
    write_adapter(tmp_path / "adapter", QUERY.replace(".0.", ".90."))
    error = fold(cli, status=1).stderr
    assert "layers.90.self_attn.q_proj.lora_A" in error
    assert "another size" in error
    write_adapter(tmp_path / "adapter", QUERY.replace("q_proj", "k_proj"))
    assert "k_proj.weight is [" in fold(cli, status=1).stderr
    head = {"v_head.summary.weight": torch.ones(1, 4), "v_head.summary.bias": torch.ones(1)}
    write_adapter(tmp_path / "adapter", whole=head)
    glob = re.search(r"--exclude '(.*?)'", fold(cli, status=1).stderr)[1]
    fold(cli, "--exclude", glob)
    assert_same(tmp_path / "out", expected())


def test_a_task_without_its_head(cli, tmp_path):
    write_adapter(tmp_path / "adapter", task_type="SEQ_CLS")
    assert "nor base has score.weight" in fold(cli, status=1).stderr
    write_adapter(tmp_path / "adapter", task_type=None)
    fold(cli)
    assert_same(tmp_path / "out", expected())


def whole_run(folder, changes, with_state=()):
    """A checkpoint of the whole peft model, with the adapter `default` and perhaps others."""
    wrapped = {n.replace(QUERY, f"{QUERY}.base_layer"): t for n, t in stored(BASE).items()}
    adapter = stored("adapter/adapter_model.safetensors")
    model = {ROOT + name: own for name, own in (wrapped | changes).items()}
    model |= {name.replace(".weight", ".default.weight"): own for name, own in adapter.items()}
    state = {ROOT + name: {"exp_avg": torch.zeros_like(changes[name])} for name in with_state}
    dcp.save({"model": model, "optim": {"state": state}}, folder)
    shutil.copy("adapter/adapter_config.json", folder)


def test_a_runs_own_frozen_weights_give_way(cli, tmp_path):
    norm = {"model.norm.weight": stored(BASE)["model.norm.weight"] + 1}
    other = {f"{QUERY}.base_layer.weight": torch.zeros_like(stored(BASE)[f"{QUERY}.weight"])}
    whole_run(tmp_path / "run", norm | other)
    result = fold(cli, adapter="run")
    assert "Taking the frozen weights from base" in result.stdout
    assert "other values for model.norm.weight" in result.stderr
    assert_same(tmp_path / "out", expected())
    edit_json(tmp_path / "run/adapter_config.json", modules_to_save=["norm"])
    assert not fold(cli, adapter="run", out="saved").stderr
    assert_same(tmp_path / "saved", expected() | norm)
    whole_run(tmp_path / "trained", norm | other, with_state=norm)
    assert not fold(cli, adapter="trained", out="with-state").stderr
    assert_same(tmp_path / "with-state", expected() | norm)


def test_qlora_goes_into_the_wide_base(cli, tmp_path):
    codes = f"{QUERY}.base_layer.weight"
    packed = {
        codes: torch.ones(8, 1, dtype=torch.uint8),
        f"{codes}.absmax": torch.ones(1),
        f"{codes}.quant_map": torch.ones(16),
        f"{codes}.quant_state.bitsandbytes__nf4": torch.ones(4, dtype=torch.uint8),
    }
    whole_run(tmp_path / "run", packed)
    for options in (["--config", "base"], ["--lora", "fold"]):
        assert "--base" in cli("merge", "run", "out", *options, status=1).stderr
    assert ROOT + codes in fold(cli, "--json", adapter="run").json["dropped"]
    assert_same(tmp_path / "out", expected())


def test_one_of_several_adapters(cli, tmp_path):
    parts = stored("adapter/adapter_model.safetensors")
    other = {n.removeprefix(ROOT).replace(".weight", ".other.weight"): -t for n, t in parts.items()}
    whole_run(tmp_path / "run", other)
    glob = re.search(r"--exclude '(.*?)'", fold(cli, adapter="run", status=1).stderr)[1]
    fold(cli, "--exclude", glob, adapter="run")
    assert_same(tmp_path / "out", expected())


@pytest.mark.parametrize("options", [[], ["--dequantize"]])
def test_a_quantized_base(cli, tmp_path, options):
    weights = stored(BASE)
    codes = {n: (t * 8).to(torch.float8_e4m3fn) for n, t in weights.items() if "proj.w" in n}
    scales = {f"{name}_scale_inv": torch.full((1, 1), 0.125) for name in codes}
    (tmp_path / "fp8").mkdir()
    save_file(weights | codes | scales, "fp8/model.safetensors")
    shutil.copy("base/config.json", "fp8")
    write(tmp_path / "fp8", {"hf_quant_config.json": {}})
    edit_json(tmp_path / "fp8/config.json", quantization_config={"quant_method": "fp8"})
    result = fold(cli, "--dtype", "fp32", *options, base="fp8")
    assert "dequantized" in result.stdout
    assert not result.stderr
    cli("merge", "fp8", "wide", "--dequantize", "--dtype", "fp32")
    assert_same(tmp_path / "out", expected(tmp_path / "wide"))
    assert "quant" not in str(texts(tmp_path / "out"))


def test_the_adapters_tokenizer_wins_whole(cli, tmp_path):
    tokenizer = ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"]
    tokenizer += ["chat_template.jinja", "additional_chat_templates/tools.jinja"]
    rest = ["generation_config.json", "preprocessor_config.json", "LICENSE"]
    write(tmp_path / "base", {name: {"of": "base"} for name in (*tokenizer, *rest)})
    own = ["vocab.json", "merges.txt", "tokenizer_config.json"]
    write(tmp_path / "adapter", {name: {"of": "adapter"} for name in (*own, *rest[1:])})
    dropped = fold(cli, "--json").json["dropped"]
    base, adapter = texts(tmp_path / "base"), texts(tmp_path / "adapter")
    kept = {name: base[name] for name in (*rest, "config.json")}
    assert texts(tmp_path / "out") == kept | {name: adapter[name] for name in own}
    assert dropped.keys() == {*tokenizer, *(f"adapter/{n}" for n in rest[1:])} - set(own)


@pytest.mark.parametrize(
    "tokens", [{"eos_token": "<new>"}, {"added_tokens_decoder": {"7": {"content": "<new>"}}}]
)
def test_half_of_another_tokenizer_is_not_mixed_in(cli, tmp_path, tokens):
    write(tmp_path / "base", {"tokenizer.json": {}, "tokenizer_config.json": {}})
    write(tmp_path / "adapter", {"tokenizer_config.json": {"of": "adapter"} | tokens})
    assert "put its tokenizer.json there" in fold(cli).stderr
    assert texts(tmp_path / "out")["tokenizer_config.json"] == "{}"
    shutil.copy("base/tokenizer.json", "adapter")
    assert not fold(cli, out="whole").stderr
    assert "adapter" in texts(tmp_path / "whole")["tokenizer_config.json"]


@judged
@pytest.mark.parametrize("is_in_settings", [False, True])
def test_a_tokenizer_without_its_vocabulary_borrows_the_bases(cli, tmp_path, is_in_settings):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<a>": 0, "<b>": 1, "hi": 2}, "<a>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<a>", bos_token="<b>", chat_template="base"
    )
    tokenizer.save_pretrained("base")
    write(tmp_path / "base", {"special_tokens_map.json": {"pad_token": "<a>"}})
    tokenizer.pad_token, tokenizer.chat_template = "<b>", "tuned"
    tokenizer.save_pretrained("adapter")
    (tmp_path / "adapter/tokenizer.json").unlink()
    if is_in_settings:
        (tmp_path / "adapter/chat_template.jinja").unlink()
        edit_json(tmp_path / "adapter/tokenizer_config.json", chat_template="tuned")
    assert "these with the base's" in fold(cli).stderr
    ours = transformers.AutoTokenizer.from_pretrained("out")
    assert (ours.chat_template, ours.pad_token_id, ours.encode("hi")) == ("tuned", 1, [2])


def test_a_runs_tokenizer_but_no_other_models(cli, tmp_path):
    write(tmp_path / "base", {"tokenizer.json": {}})
    write(tmp_path / "run", {"tokenizer.json": {"of": "run"}})
    write_adapter(tmp_path / "run/checkpoint-7")
    fold(cli, adapter="run/checkpoint-7")
    assert "run" in texts(tmp_path / "out")["tokenizer.json"]
    shutil.copytree(BASE, "run", dirs_exist_ok=True)
    edit_json(tmp_path / "run/config.json", eos_token_id=77)
    fold(cli, adapter="run/checkpoint-7", out="other")
    assert texts(tmp_path / "other") == texts(tmp_path / "base")


def test_tokens_that_the_model_does_not_know(cli, tmp_path):
    tables = {name: own for name, own in stored(BASE).items() if re.search("embed|head", name)}
    rows = len(tables["lm_head.weight"])
    ends = {"generation_config.json": {"eos_token_id": 2}}
    write(tmp_path / "base", {"tokenizer.json": {}} | ends)
    added = {"added_tokens": [{"id": rows, "content": "<end>"}], "model": {}}
    settings = {"tokenizer.json": added, "tokenizer_config.json": {"eos_token": "<end>"}}
    write(tmp_path / "adapter", settings)
    warnings = fold(cli).stderr
    assert f"<end> beyond the {rows} rows" in warnings
    assert "stops only at [2]" in warnings
    write_adapter(tmp_path / "adapter", whole={n: torch.cat([t, t[:1]]) for n, t in tables.items()})
    write(tmp_path / "adapter", {"generation_config.json": {"eos_token_id": [2, rows]}})
    assert not fold(cli, out="resized").stderr
    parsed = {name: json.loads(text) for name, text in texts(tmp_path / "resized").items()}
    assert parsed["config.json"]["vocab_size"] == rows + 1
    assert parsed["generation_config.json"]["eos_token_id"] == [2, rows]


def test_a_config_beside_the_adapter(cli, tmp_path):
    config = json.loads((BASE / "config.json").read_text())
    labels = {"id2label": {"0": "bad", "1": "fine", "2": "good"}, "pad_token_id": 5}
    run = {"quantization_config": {"load_in_4bit": True}, "max_position_embeddings": 99999}
    head = {"score.weight": torch.ones(3, config["hidden_size"])}
    write_adapter(tmp_path / "adapter", whole=head, task_type="SEQ_CLS")
    write(tmp_path / "adapter", {"config.json": config | labels | run})
    assert "--config adapter/config.json" in fold(cli).stderr
    stated = {"architectures": ["LlamaForSequenceClassification"]} | labels
    assert json.loads(texts(tmp_path / "out")["config.json"]) == config | stated
    assert not fold(cli, "--config", "adapter/config.json", out="long").stderr
    longer = config | stated | {"max_position_embeddings": 99999}
    assert json.loads(texts(tmp_path / "long")["config.json"]) == longer


def test_the_runs_settings_for_the_text_model(cli, tmp_path):
    text = {"pad_token_id": None, "eos_token_id": 2, "max_position_embeddings": 64}
    edit_json(tmp_path / "base/config.json", model_type="own", text_config=text)
    shutil.copy("base/config.json", "adapter")
    run = text | {"pad_token_id": 5, "max_position_embeddings": 128}
    edit_json(tmp_path / "adapter/config.json", text_config=run)
    assert "another max_position_embeddings" in fold(cli).stderr
    config = json.loads(texts(tmp_path / "out")["config.json"])
    assert config["text_config"] == text | {"pad_token_id": 5}


def test_pefts_settings_as_the_config(cli, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    shutil.move("adapter/adapter_config.json", "elsewhere")
    assert not fold(cli, "--config", "elsewhere/adapter_config.json").stderr
    assert_same(tmp_path / "out", expected())
    assert texts(tmp_path / "out") == texts(tmp_path / "base")


def test_weights_that_a_run_saved_beside_its_adapter(cli, tmp_path):
    parts, norm = stored("adapter/adapter_model.safetensors"), "model.norm.weight"
    trained = stored(BASE)[norm] + 1
    torch.save({ROOT + norm: trained}, "adapter/non_lora_trainables.bin")
    torch.save(parts, "adapter/adapter_0.pt")
    torch.save({"epoch": 3}, "adapter/sampler.bin")
    torch.save({"v_head.summary.bias": torch.ones(1)}, "adapter/pytorch_model.bin")
    report = fold(cli, "--json")
    assert "adapter/pytorch_model.bin" in report.json["dropped"]
    [warning] = report.stderr.splitlines()
    assert "adapter/non_lora_trainables.bin" in warning
    assert "add them to adapter_model.safetensors" in warning
    save_file(parts | {ROOT + norm: trained}, "adapter/adapter_model.safetensors")
    assert not fold(cli, out="whole").stderr
    assert_same(tmp_path / "whole", expected() | {norm: trained})


@pytest.mark.parametrize("rest", [{}, {f"{ROOT}model.norm.weight": torch.ones(4)}])
def test_an_adapter_that_was_saved_empty(cli, tmp_path, rest):
    whole_run(tmp_path / "run", {})
    save_file(rest, "adapter/adapter_model.safetensors")
    assert "pass that run's own checkpoint" in fold(cli, status=1).stderr
    fold(cli, adapter="run")
    assert_same(tmp_path / "out", expected())


def test_a_base_without_a_config_gets_one(cli, tmp_path):
    cli("convert", "base", "meta", "--to", "dcp", "--names", "meta")
    shutil.move("meta/config.json", "given.json")
    assert "pass its --config" in fold(cli, base="meta", status=1).stderr
    fold(cli, "--config", "given.json", base="meta")
    shutil.move("given.json", "adapter/config.json")
    fold(cli, base="meta", out="lent")
    assert_same(tmp_path / "out", expected())
    assert_same(tmp_path / "lent", expected())


def test_the_modules_of_sentence_transformers(cli, tmp_path):
    for side, module in (("base", "1_Pooling"), ("adapter", "1_Other")):
        write(tmp_path / side, {"modules.json": [{"path": module}], f"{module}/config.json": side})
        fold(cli, out=f"{side}-out")
        modules = {n: t for n, t in texts(tmp_path / f"{side}-out").items() if "/" in n}
        assert modules == {f"{module}/config.json": f'"{side}"'}


def test_a_base_that_cannot_be_dequantized(cli, tmp_path):
    quantized_model(tmp_path / "gptq", "gptq")
    assert "pass the model that it was made from" in fold(cli, base="gptq", status=1).stderr


def test_a_base_with_more_layers(cli, tmp_path):
    write_adapter(tmp_path / "adapter", target_modules=["q_proj"])
    assert "also name model.layers.1.self_attn.q_proj.weight" in fold(cli).stderr
    write_adapter(tmp_path / "adapter", target_modules=["q_proj"], layers_to_transform=0)
    assert not fold(cli, out="one").stderr


def test_a_frozen_head_that_a_run_saved_with_its_adapter(cli, tmp_path):
    model = stored("adapter/adapter_model.safetensors")
    state = {name: {"exp_avg": torch.zeros_like(own)} for name, own in model.items()}
    model[f"{ROOT}lm_head.weight"] = torch.zeros_like(stored(BASE)["lm_head.weight"])
    shutil.copy(
        "adapter/adapter_config.json",
        dcp.save({"model": model, "optim": {"state": state}}, tmp_path / "run"),
    )
    assert f"{ROOT}lm_head.weight" in fold(cli, "--json", adapter="run").json["dropped"]
    assert_same(tmp_path / "out", expected())


def test_an_adapter_within_the_bases_folder(cli, tmp_path):
    write_adapter(tmp_path / "base/lora")
    fold(cli, adapter="base/lora")
    assert texts(tmp_path / "out").keys() == texts(BASE).keys()
    assert not (tmp_path / "out/lora").exists()


def test_the_adapters_config_takes_none_of_the_bases_files_away(cli, tmp_path):
    write(tmp_path / "base", {"tokenizer.json": {}, "preprocessor_config.json": {}})
    write(tmp_path / "adapter", {"vocab.json": {}})
    shutil.copy("base/config.json", "adapter")
    fold(cli, "--config", "adapter")
    assert texts(tmp_path / "out").keys() == {*texts(tmp_path / "base"), "vocab.json"} - {
        "tokenizer.json"
    }


def test_wrappers_of_a_compiled_and_sharded_run(cli, tmp_path):
    inner = ".0._fsdp_wrapped_module._checkpoint_wrapped_module."
    parts = stored("adapter/adapter_model.safetensors").items()
    save_file(
        {f"_orig_mod.{n.replace('.0.', inner)}": t for n, t in parts},
        "adapter/adapter_model.safetensors",
    )
    fold(cli)
    assert_same(tmp_path / "out", expected())


def test_the_mean_of_folded_adapters(cli, tmp_path):
    write_adapter(tmp_path / "weak", lora_alpha=2)
    write_adapter(tmp_path / "strong", lora_alpha=6)
    cli("average", "weak", "strong", "mean", "--base", "base", "--verify")
    torch.testing.assert_close(stored("mean"), expected())


def test_paddles_matrices_are_not_taken_for_torchs(cli, tmp_path):
    cli("convert", "base", "turned", "--to", "paddle")
    shutil.move("turned/config.json", "given.json")
    assert "Pass --config" in fold(cli, base="turned", status=1).stderr
    fold(cli, "--config", "given.json", base="turned")
    assert_same(tmp_path / "out", expected())


def test_no_side_file_is_looked_for_above_a_repository(monkeypatch):
    monkeypatch.setattr(files, "is_folder", lambda path: False)
    assert "hf://org" not in folders_for_side_files("hf://org/adapter", "")
    assert "hf://org/run" in folders_for_side_files("hf://org/run/checkpoint-7", "")
