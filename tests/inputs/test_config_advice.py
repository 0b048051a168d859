"""A job that has a config is asked for one only where that config contradicts the tensors."""

import json
import shutil

import pytest

import reshard
from tests.support import corpus

MEGATRON, PIPELINE = "megatron-dist-llama-tp2pp2", "deepspeed-3d-pipeline-tied"
SOURCES = {
    "llama": corpus.checkpoint("hf-safetensors"),
    "megatron": corpus.checkpoint(MEGATRON),
    "pipeline": corpus.checkpoint(PIPELINE),
    "sliced": corpus.checkpoint("deepspeed-3d-pipeline-tp2"),
    "nf4": corpus.REPORTS / "nf4-gpt2/ckpt",
}
# The source, the command, its exit status, and what it advises for a model that is not known.
TABLE = """
llama | merge | 0 | name that model's folder as the config
llama | merge --names hf --quantize fp8 | 0 | Write a folder.
llama | convert --to dcp --tp 2 | 1 | for --family
llama | convert --to megatron --names keep | 1 | Pass --names megatron
llama | convert --for paddleformers --to paddle --names keep | 0 | load. --names paddle gives
megatron | merge --names keep --quantize fp8 | 1 | pass --names hf.
megatron | convert --to megatron-legacy --tp 2 --names keep | 0 | a vocab_size in the config
bare | convert --to megatron --names keep --for megatron-core==0.15.3 | 1 | state them in the config
pipeline | merge | 1 | Rename the weights with --rules
pipeline | convert --names keep | 0 | A file for --family
sliced | merge | 1 | Describe the cuts with --from-layout
served | merge | 1 | Pass --family, or
nf4 | merge --dequantize | 1 | State the model_type
"""


def made(source, folder):
    if source == "served":
        reshard.convert(SOURCES["llama"], folder, to="vllm", tp=2)
    elif source == "bare":
        reshard.merge(SOURCES["megatron"], folder, names="keep")
    else:
        shutil.copytree(SOURCES[source], folder)
    return folder


@pytest.mark.parametrize("is_given", [True, False], ids=["given", "found"])
@pytest.mark.parametrize("row", TABLE.strip().splitlines())
def test_the_advice_goes_on_from_the_config(cli, tmp_path, row, is_given):
    source, command, status, advice = row.split(" | ")
    config = (tmp_path if is_given else tmp_path / "src") / "config.json"
    made(source, tmp_path / "src")
    config.write_text(json.dumps({} if source == "nf4" else {"model_type": "acme"}))
    command, *options = command.split()
    options += ["--config", config] if is_given else []
    result = tmp_path / ("out.safetensors" if "a folder." in advice else "out")
    said = cli(command, tmp_path / "src", result, *options, "--dry-run", status=int(status))
    assert advice in said.stdout + said.stderr
    assert "--config" not in said.stdout + said.stderr


@pytest.mark.parametrize(
    ("case", "options", "note"),
    [
        ("hf-safetensors", {"to": "hf", "names": "hf"}, "in the naming hf"),
        ("hf-safetensors-moe", {"to": "dcp"}, "in the naming hf"),
        ("hf-safetensors", {"to": "megatron"}, "from the naming hf to megatron"),
        (MEGATRON, {"names": "hf", "to": "torch"}, "to hf"),
    ],
)
def test_the_summary_names_two_namings_only_if_they_differ(tmp_path, case, options, note):
    notes = reshard.convert(corpus.checkpoint(case), tmp_path, dry_run=True, **options).notes
    assert [own for own in notes if "the naming" in own and own.endswith(note)], notes
