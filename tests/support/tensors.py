"""Reading results with the real libraries, and comparing them bit for bit."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file


def stored(path):
    """The tensors of a safetensors file or of a Hugging Face folder."""
    path = Path(path)
    if not path.is_dir():
        return load_file(path)
    index = path / "model.safetensors.index.json"
    if not index.exists():
        return load_file(path / "model.safetensors")
    weight_map = json.loads(index.read_text())["weight_map"]
    files = {name: load_file(path / name) for name in set(weight_map.values())}
    assert sum(map(len, files.values())) == len(weight_map)
    return {key: files[name][key] for key, name in weight_map.items()}


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected):
    """Each is a dict of torch tensors, or a path for `stored`."""
    actual, expected = (
        side if isinstance(side, dict) else stored(side) for side in (actual, expected)
    )
    assert expected, "nothing to compare"
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert bits(actual[name]) == bits(tensor), name


def tree_of(folder):
    """Every file under `folder`, by its relative path, with its bytes."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def comparable(tree):
    """A tree in which tensors and the types of containers compare with ==."""
    if isinstance(tree, torch.Tensor):
        return tree.dtype, tuple(tree.shape), bits(tree)
    if isinstance(tree, dict):
        return type(tree).__name__, {key: comparable(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree).__name__, [comparable(value) for value in tree]
    return tree
