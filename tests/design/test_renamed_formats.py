"""A format under another name does all that it does under its own, so no code goes by the name."""

import json
import shutil

import pytest

import reshard
from reshard._formats import registry
from tests.support import corpus
from tests.support.tensors import tree_of

ALIAS = "another-name"
CASES = corpus.cases_in()
WRITTEN = [name for name in registry.FORMAT_NAMES if registry.format_named(name).write]


def rename(patch, name):
    """Register a copy that is detected in the format's place."""
    patch.setattr(registry, "_formats", dict(registry._formats))
    copy = registry.format_named(name)._replace(name=ALIAS)
    registry.register(copy, before=name)


def read(source):
    """The format's name, and every tensor's digest or the damage that prevents one."""
    with reshard.open(source, state="all", framework="numpy") as weights:
        found = weights._opened.checkpoint.source.format
    report = reshard.verify(source, quiet=True)
    return found, (report.digests, report.problems, report.warnings)


def write(source, folder, to, name, **layout):
    """What a job writes and says, with `name` in the place of the alias."""
    job, options = (reshard.convert, {"to": to, **layout}) if to else (reshard.merge, {})
    try:
        report = job(source, folder, state=None if to else "all", quiet=True, **options)
    except reshard.Error as refusal:
        return type(refusal), str(refusal).replace(ALIAS, name)
    said = repr((report.dropped, report.renamed, report.notes, report.warnings))
    written = tree_of(folder)
    shutil.rmtree(folder)
    return written, said.replace(ALIAS, name)


def check(source, out, monkeypatch):
    """Rename the source's format, and then each format that can be written."""
    own, tensors = read(source)
    assert tensors[0]
    expected = {to: write(source, out, to, own) for to in (None, *WRITTEN)}
    assert sum(isinstance(files, dict) for files, _ in expected.values()) > 0
    with monkeypatch.context() as patch:
        rename(patch, own)
        assert read(source) == (ALIAS, tensors)
        for to, outcome in expected.items():
            assert write(source, out, ALIAS if to == own else to, own) == outcome, to
    for name in set(WRITTEN) - {own}:
        with monkeypatch.context() as patch:
            rename(patch, name)
            assert write(source, out, ALIAS, name) == expected[name], name
    return own


@pytest.mark.slow
@pytest.mark.parametrize("case", corpus.sweep(CASES))
def test_each_case_of_the_corpus(case, tmp_path, monkeypatch):
    check(corpus.checkpoint(case), tmp_path / "out", monkeypatch)


@pytest.mark.parametrize("name", ["torch", "vllm", "meta"])
def test_the_formats_that_the_corpus_lacks(name, tmp_path, monkeypatch):
    model, source = corpus.checkpoint("megatron-legacy-llama-tp2pp2"), tmp_path / "source"
    reshard.merge(model, source)
    config = json.loads((source / "config.json").read_text())
    (source / "model.safetensors").unlink()
    if name == "vllm":
        reshard.convert(model, source, to=name, tp=2, overwrite=True)
    elif name == "torch":
        reshard.merge(model, source := source / "model.pt")
    else:
        reshard.merge(model, source / "consolidated.00.pth", names=name)
        sizes = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
        params = zip(
            ("dim", "n_layers", "n_heads", "n_kv_heads"), map(config.get, sizes), strict=True
        )
        (source / "params.json").write_text(json.dumps(dict(params)))
    assert check(source, tmp_path / "out", monkeypatch) == name


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("layout", [{"tp": 2}, {"fsdp": 3}, {"pp": 2, "ep": 2}], ids=str)
def test_layouts(name, layout, tmp_path, monkeypatch):
    source, out = corpus.checkpoint("hf-safetensors-moe"), tmp_path / "out"
    expected = write(source, out, name, name, **layout)
    rename(monkeypatch, name)
    assert write(source, out, ALIAS, name, **layout) == expected
