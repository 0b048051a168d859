"""Each refusal's advice is followed as a user would, and the result is checked."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support import models
from tests.support.corpus import CORPUS, checkpoint, truth
from tests.support.quantized import LLAMA, quantized_model
from tests.support.tensors import assert_same, stored

EXTRA = "model.layers.0.gate.weight"


def llama(edit=dict, **settings):
    def make(folder):
        folder.mkdir()
        save_file(edit(stored(truth(LLAMA))), folder / "model.safetensors")
        config = json.loads((CORPUS / LLAMA / "config.json").read_text()) | settings
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


def without_config(folder):
    (llama()(folder) / "config.json").unlink()
    return folder


def in_fp8(folder):
    quantized_model(folder, "fp8")
    return folder


def with_dst_taken(folder):
    shutil.copytree(checkpoint("hf-safetensors"), folder.with_name("dst"))
    return llama()(folder)


SOURCES = {
    "llama": llama(),
    "misfit": llama(intermediate_size=56),
    "tied": llama(tie_word_embeddings=True),
    "unknown": llama(model_type="new", architectures=[]),
    "no family": llama(model_type="helium", architectures=[]),
    "lacking": llama(lambda own: {n: t for n, t in own.items() if ".3." not in n}),
    "extra": llama(lambda own: own | {EXTRA: torch.ones(2, 2)}),
    "wrapped": llama(lambda own: {f"module.{n}": t for n, t in own.items()}),
    "renamed": llama(lambda own: {n.replace(".", "_"): t for n, t in own.items()}),
    "large": llama(lambda own: own | {"model.norm.weight": torch.full([32], 1e6)}),
    "no config": without_config,
    "fp8": in_fp8,
    "taken": with_dst_taken,
    "lora": lambda _: checkpoint("dcp-lora"),
    "adam": lambda _: checkpoint("dcp-fsdp2-adam-uneven"),
}

# The source, the refused command, its advice, and the commands that follow it. One that starts
# with + is the refused command with more options. Last comes what DST must then be:
#   llama: the corpus's Llama, under any names and layout    source: the source's own tensors
#   loads: a model that transformers loads whole             else: the merge with these options
TABLE = """
misfit | merge SRC DST | right one with --config
    + --config CONFIG | llama
misfit | convert SRC DST --to vllm | with --config
    + --config CONFIG | llama
misfit | convert SRC DST --to dcp | --names keep takes
    + --names keep | source
misfit | convert SRC DST --to dcp --tp 2 | --config
    + --config CONFIG | llama
misfit | merge SRC DST | reshard merge SRC FILE.safetensors --names keep
    merge SRC FILE --names keep | source
lacking | merge SRC DST | reshard merge SRC FILE.safetensors --names keep
    merge SRC FILE --names keep | source
renamed | merge SRC DST | reshard merge SRC FILE.safetensors --names keep
    merge SRC FILE --names keep | source
tied | convert SRC DST --to vllm | reshard merge SRC FILE.safetensors --names keep
    merge SRC FILE --names keep | source
no family | convert SRC DST --to megatron | reshard merge SRC FILE.safetensors --names keep
    merge SRC FILE --names keep | source
renamed | convert SRC DST --to dcp --tp 2 | reshard merge SRC FILE.safetensors --names keep
    merge SRC FILE --names keep | source
fp8 | convert SRC DST --to megatron | reshard merge SRC FILE.safetensors --names keep
    merge SRC FILE --names keep | source
tied | merge SRC DST | Correct the config
    + --config CONFIG | llama
tied | merge SRC DST | --exclude one of the two
    + --exclude lm_head.weight | loads
renamed | merge SRC DST | with --rules
    + --rules RULES | llama
renamed | convert SRC DST --to dcp --tp 2 --names keep | with --rules
    + --rules RULES | llama
wrapped | convert SRC DST --to torch --pp 2 --names keep | Pass --names hf
    convert SRC DST --to dcp --pp 2 --names hf | llama
extra | convert SRC DST --to megatron | with --exclude
    + --exclude model.layers.0.gate.weight | llama
no config | convert SRC DST --to megatron | Pass --config
    + --config CONFIG | llama
no config | convert SRC DST --to dcp --tp 2 | Pass --config
    + --config CONFIG | llama
unknown | convert SRC DST --to dcp --tp 2 | Use --fsdp
    convert SRC DST --to dcp --fsdp 2 | source
llama | convert SRC DST --fsdp 2 | --to, such as dcp
    + --to dcp | llama
llama | convert SRC DST --to dcp --tp 3 | would work: 1, 2, 4, 8
    + --tp 8 | llama
llama | convert SRC DST --to megatron --vpp 2 | --pp 2
    + --pp 2 | llama
llama | merge SRC DST --exclude .3. | try '*.3.*'
    merge SRC FILE --exclude *.3.* | --exclude *.3.*
llama | merge SRC DST --masters | Leave it out
    merge SRC DST | llama
taken | merge SRC DST | Pass --overwrite
    + --overwrite | llama
large | merge SRC DST --dtype fp16 | a wider --dtype
    + --dtype bf16 | loads
fp8 | convert SRC DST --to megatron | Pass --dequantize
    + --dequantize | --dequantize
fp8 | convert SRC DST --to deepspeed | Pass --dequantize
    + --dequantize --dtype fp32 | --dequantize --dtype fp32
fp8 | verify SRC --names megatron | --dequantize to merge
    merge SRC DST --dequantize; verify DST --names megatron | loads
lora | merge SRC DST | Pass --lora fold
    + --lora fold | loads
lora | merge SRC DST --lora fold --state all | Pass --state model
    + --state model | loads
lora | convert SRC DST --to vllm | `reshard merge` with --lora fold first
    merge SRC STEP --lora fold; convert STEP DST --to vllm | --lora fold
lora | inspect SRC --names hf | `reshard merge` with --lora fold first
    merge SRC DST --lora fold; inspect DST --names hf | loads
adam | convert SRC DST --to vllm --state all | Pass --state model
    + --state model | --state model
adam | convert SRC DST --to megatron-legacy | Pass --state model
    + --state model | --state model
"""
CASES = [
    # `make test` takes every third.
    pytest.param(*row.split(" | "), marks=pytest.mark.long if number % 3 else ())
    for number, row in enumerate(TABLE.replace("\n    ", " | ").strip().splitlines())
]


@pytest.mark.parametrize(("source", "refused", "advice", "following", "expected"), CASES)
def test_the_advice_helps(cli, tmp_path, source, refused, advice, following, expected):
    places = {word: tmp_path / word.lower() for word in ("DST", "STEP", "RULES")}
    places |= {"SRC": SOURCES[source](tmp_path / "src"), "CONFIG": CORPUS / LLAMA / "config.json"}
    places["FILE"] = tmp_path / "file.safetensors"
    names = stored(truth(LLAMA))
    places["RULES"].write_text("\n".join(f"{name.replace('.', '_')} -> {name}" for name in names))

    def run(command, status=0):
        return cli(*(places.get(word, word) for word in shlex.split(command)), status=status)

    assert advice in run(refused, 2 if "such as" in advice else 1).stderr
    for command in following.replace("+", refused, 1).split(";"):
        run(command)
    result = places["FILE" if "FILE" in following else "DST"]
    if expected == "loads":
        assert models.logits_of(models.loaded(result)).isfinite().all()
        return
    back = tmp_path / "back.safetensors"
    cli("merge", result, back, *(["--names", "keep"] if expected == "source" else []))
    if expected in ("llama", "source"):
        assert_same(back, names if expected == "llama" else places["SRC"])
    else:
        run(f"merge SRC STEP {expected} --overwrite")
        assert_same(back, places["STEP"])


def test_a_delta_points_to_merge_for_the_options_that_it_lacks(cli, tmp_path):
    old, new, merged = (tmp_path / name for name in ("old", "new", "merged"))
    llama(
        lambda own: {n: t for n, t in own.items() if n != "lm_head.weight"},
        tie_word_embeddings=True,
    )(old)
    SOURCES["tied"](new)
    said = cli("delta", "create", old, new, tmp_path / "stream", status=1).stderr
    assert "--exclude" in said and "run `reshard merge` and pass its result" in said
    cli("merge", new, merged, "--exclude", "lm_head.weight")
    cli("delta", "create", old, merged, tmp_path / "stream")
    cli("delta", "apply", old, tmp_path / "stream", tmp_path / "local")
    assert_same(tmp_path / "local", merged)
