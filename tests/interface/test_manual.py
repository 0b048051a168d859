"""The manual's commands and examples, on real checkpoints under the names that it uses."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import reshard
from reshard._cli import cli
from reshard._formats.registry import FORMAT_NAMES
from tests.support import bases, corpus, dcp, models, trainers
from tests.support.processes import ENVIRONMENT

ROOT = corpus.TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CASES = {
    "zero-run": "deepspeed-zero3-tied-uneven/ckpt",
    "pipeline-run": "deepspeed-3d-pipeline-tied/ckpt",
    "verl-run": "verl-fsdp2/ckpt",
    "megatron-run": "megatron-legacy-llama-tp2pp2/ckpt",
    "default-run": "megatron-default-optim-tp2/ckpt",
    "ema-run": "reports/ema-beside-model/ckpt",
    "lora-run": "dcp-lora",
    "zero-checkpoint": "trainer/zero3/checkpoint-2",
    "fsdp-checkpoint": "trainer/full/checkpoint-2",
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(group=cli):
    for command in group.commands.values():
        yield from commands(command) if hasattr(command, "commands") else [command]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(models.saved("llama"), folder / "hf-model")
    for name, case in CASES.items():
        shutil.copytree(
            corpus.CORPUS / case, folder / name, ignore=shutil.ignore_patterns("*.safetensors")
        )
    shutil.copy(corpus.CORPUS / "deepspeed-3d-pipeline-tied/config.json", folder / "pipeline.json")
    shutil.copytree(trainers.FOLDERS / "bridge", folder / "bridge-run")
    bases.tuned(models.build("llama"), folder / "my-adapter")
    model = models.build("llama")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in (1000, 1010, 1020):
        model(models.TOKENS, labels=models.TOKENS).loss.backward()
        optimizer.step()
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        model.config.save_pretrained(dcp.save(state, folder / f"run/step-{step}"))
    shutil.copytree(corpus.REPORTS / "int4-qwen3/ckpt", folder / "int4-model")
    (folder / "fp8-model").mkdir()
    scaled = {
        "a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn),
        "a.weight_scale": torch.tensor(2.0),
    }
    save_file(scaled, folder / "fp8-model/model.safetensors")
    return folder


@pytest.mark.framework
@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "sh" in dict(blocks(page))], ids=lambda page: page.name
)
def test_the_examples_run(checkpoints, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(checkpoints, tmp_path / "work"))
    environment = {**ENVIRONMENT, "PATH": f"{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}"}
    for language, text in blocks(page):
        if language == "sh":
            result = subprocess.run(
                ["bash", "-ec", text], env=environment, capture_output=True, text=True
            )
            assert not result.returncode, text + result.stdout + result.stderr
        elif language == "python":
            exec(text, {})
        elif named := re.match(r"# (\S+\.\w+)\n", text):
            Path(named[1]).write_text(text)
    assert not doctest.testfile(str(page), module_relative=False).failed


def test_every_other_command_parses():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    found = re.findall(
        r"(?:`|^|srun |-m )reshard ((?:inspect|merge|convert|verify|delta \w+) [^`#\n]+)",
        text,
        re.M,
    )
    assert len(found) > 50
    for line in found:
        command, words = cli, shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("reshard", words)


def test_the_reference_is_complete():
    text = "".join(
        (ROOT / f"docs/{name}.md").read_text()
        for name in ("reference", "python", "deltas", "formats")
    )
    flags = {
        flag for command in commands() for p in command.params for flag in p.opts if "--" in flag
    }
    for word in (*flags, *FORMAT_NAMES, *reshard.__all__):
        assert re.search(rf"[`.]{word}\b", text), word


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        plain = (re.sub(r"[^\w -]", "", heading.lower()) for heading in headings)  # As on GitHub.
        assert anchor in [heading.replace(" ", "-") for heading in plain], anchor


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_code_that_it_names_is_there(page):
    named = re.findall(r"`([\w./]+)`", (ROOT / page).read_text())
    files = [path for top in ("reshard", "tests") for path in (ROOT / top).rglob("*")]
    paths = "\n".join(f"/{path.relative_to(ROOT).as_posix()}" for path in files) + "\n"
    code = "".join(path.read_text() for path in (ROOT / "reshard").rglob("*.py"))
    for name in (name for name in named if "NAME." not in name):
        if "/" in name or name.endswith(".py") or name.startswith("_"):
            assert f"/{name}\n" in paths, name
        elif re.fullmatch(r"([A-Z][a-z]+)+(\.\w+)?", name):
            owner, _, member = name.partition(".")
            assert re.search(rf"class {owner}\b", code), name
            assert not member or re.search(rf"^    (def )?{member}[(:]", code, re.M), name
