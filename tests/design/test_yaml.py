"""Flags are read from YAML as trainers write it, and nothing in it is constructed."""

import pytest
import torch
import yaml

import reshard
from reshard._containers.yaml_files import Document, true_keys
from tests.support import corpus

CASE = "megatron-dist-llama-tp2pp2"
FLAG = "layernorm_zero_centered_gamma"


@pytest.mark.parametrize(
    "text",
    [
        "model:\n  _target_: a.B\n  inner:\n    flag: true\n  other: false\n",
        "a: 1\r\nflag: True  # A comment.\r\n",
        "a: !!python/object/apply:os.getpid []\nb: !Unknown {c: 1}\nflag: true\n",
        "a: 1\n---\nflag: true\n...\n",
        "a: &x [*x]\nflag: true\n",
        "values: [&on true]\nflag: *on\n",
        "- {flag: !!bool yes, other: 'true', empty: }\n",
        "# other: true\nflag: true\nother:\ntrue: 1\n",
    ],
)
def test_a_true_key_is_found(text):
    assert list(true_keys(text)) == ["flag"]


def test_aliases_are_not_expanded_and_deep_nesting_is_refused():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 60)]
    assert list(true_keys("".join(["a0: &a0 [x]\n", *levels, "flag: true\n"]))) == ["flag"]
    with pytest.raises(ValueError):
        list(true_keys("[" * 1_000_000))


def saved_with(content, folder):
    source = corpus.copy_of(CASE, folder)
    [step] = source.glob("iter_*")
    (step / "run_config.yaml").write_bytes(content)
    torch.save({"iteration": 1}, step / "common.pt")
    return source


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_flag_counts_in_any_encoding(tmp_path, encoding):
    source = saved_with(f"{FLAG}: true  # café\n".encode(encoding), tmp_path)
    with pytest.raises(reshard.Error, match=f"trained with {FLAG}"):
        reshard.merge(source, tmp_path / "out", config=corpus.CORPUS / CASE)


def test_damage_that_may_hide_a_flag_forbids_only_other_names(tmp_path):
    source = saved_with(f'name: "cut\n{FLAG}: true\n'.encode(), tmp_path)
    reshard.merge(source, tmp_path / "kept", names="keep")
    for path, message in ((source, "not valid YAML"), (tmp_path / "kept", "change the meaning")):
        with pytest.raises(reshard.Error, match=message):
            reshard.merge(path, tmp_path / "out", config=corpus.CORPUS / CASE)


def test_damage_that_hides_no_flag_changes_nothing(tmp_path):
    source = saved_with(b'name: "cut\n', tmp_path)
    reshard.merge(source, tmp_path / "out", config=corpus.CORPUS / CASE)
    assert "model.embed_tokens.weight" in reshard.open(tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "place"), [("b:\tc", "line 2"), ('b: "\\UFFFFFFFF"', "it"), ("b: \0", "it")]
)
def test_damage_is_named_with_its_line_if_that_is_known(damage, place):
    with pytest.raises(ValueError, match=f"^{place} is not valid YAML"):
        list(true_keys(f"flag: true\n{damage}\n"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("m:\n  a: 1  # One.\n  z: 0\n", "m:\n  b: [5]\n  a: 2  # One.\n  z: 0\n"),
        ("m:\r\n    a:\r\n    - 1\r\n    b:\r\nn: 1", "m:\r\n    a: 2\r\n    b: [5]\r\nn: 1"),
    ],
)
def test_an_edit_leaves_the_rest_of_the_text(text, expected):
    assert Document(text).with_values({("m",): {"a": 2, "b": [5]}}) == expected


@pytest.mark.parametrize(
    "text",
    [
        "m: {a: 1, z: 0}\n",
        "m:\n  a: &x {k: 1}\n  z: *x\n",
        "k: &x 1\nm:\n  a: *x\n  z: *x\n",
    ],
)
def test_an_edit_changes_no_other_entry_that_shares_its_value(text):
    expected = yaml.safe_load(text)
    expected["m"] |= {"a": 2, "b": 3}
    assert yaml.safe_load(Document(text).with_values({("m",): {"a": 2, "b": 3}})) == expected
