"""The index that each release of Paddle loads, checked against the one that it saved."""

import pickletools

import pytest

import reshard
from tests.support.paddle_releases import (
    PADDLES,
    RECORDED_PADDLE,
    WITH_FLAT_RANGES,
    counting_tensors,
)
from tests.support.tensors import assert_same, stored


def words_in(folder):
    """The modules, classes, fields and keys that an index names."""
    opcodes = pickletools.genops((folder / "0.metadata").read_bytes())
    return {word for _, text, _ in opcodes if isinstance(text, str) for word in text.split()}


@pytest.mark.parametrize("version", PADDLES)
def test_a_releases_own_files_merge_to_the_truth(tmp_path, version):
    reshard.merge(RECORDED_PADDLE / version, tmp_path, state="all")
    merged = {name: tensor.float() for name, tensor in stored(tmp_path).items()}
    assert_same(merged, RECORDED_PADDLE / f"{version}.truth.safetensors")


@pytest.mark.parametrize("version", PADDLES)
def test_the_index_names_all_that_the_releases_own_does(tmp_path, version):
    own = RECORDED_PADDLE / version
    reshard.convert(RECORDED_PADDLE / "3.3.1", tmp_path / "for", for_=f"paddlepaddle=={version}")
    reshard.convert(RECORDED_PADDLE / "3.3.1", tmp_path / "like", like=own)
    assert words_in(own) <= words_in(tmp_path / "for") == words_in(tmp_path / "like")
    assert (
        reshard.verify(own, tmp_path / "for").digests.keys()
        == stored(f"{own}.truth.safetensors").keys()
    )


@pytest.mark.parametrize("version", WITH_FLAT_RANGES)
def test_the_flat_ranges_of_3_2(tmp_path, version):
    reshard.convert(RECORDED_PADDLE / f"{version}-flat", tmp_path)
    for folder in (RECORDED_PADDLE / f"{version}-flat", tmp_path):
        assert_same(dict(reshard.open(folder).full()), counting_tensors())


def test_the_summary_says_which_releases_load_it(cli, tmp_path):
    old = RECORDED_PADDLE / "3.1.1"
    usual = cli("convert", old, tmp_path / "usual")
    assert "It loads in paddlepaddle>=3.2.0" in usual.stdout and not usual.stderr
    assert "load_state_dict" in usual.stdout.splitlines()[-1]
    like = cli("convert", old, tmp_path / "like", "--like", old)
    assert "paddlepaddle>=3.0.0,<3.2.0" in like.stdout
    assert "3.3.1, the newest known release, does not load" in like.stderr


@pytest.mark.parametrize("other", ["paddlepaddle==3.2.0", "paddleformers"])
def test_no_index_serves_both_sides_of_3_2(cli, tmp_path, other):
    both = "--for", "paddlepaddle==3.1.1", "--for", other
    result = cli("convert", RECORDED_PADDLE / "3.3.1", tmp_path / "out", *both, status=1)
    assert "No one result serves" in result.stderr
    assert not (tmp_path / "out").exists()
