"""The tensors of torch that are no strided run of known values, and so stay inert records.

A torch file can take such a record again as it was. Nothing else can be done with it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

from reshard._containers.pickles.inert import Global, Record, global_of

_DENSE = "Save it as a plain dense tensor"
_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_QUANTIZED = "_rebuild_qtensor"
_HOLDERS = frozenset((dict, list, tuple))


class Special(NamedTuple):
    noun: str
    why: str = "which reshard does not read"
    remedy: str = _DENSE
    is_part: bool = False
    """Whether it is one rank's part of a tensor, and so no value to pass on."""


_KINDS = {
    "_rebuild_sparse_tensor": Special("a sparse tensor"),
    "_rebuild_sparse_csr_tensor": Special("a sparse tensor"),
    "_rebuild_nested_tensor": Special("a nested tensor"),
    "_rebuild_meta_tensor_no_storage": Special(
        "a meta tensor", "which has no values", "Save the model once it has been loaded"
    ),
    _QUANTIZED: Special(
        "one of torch.ao's quantized tensors",
        "whose scales only torch can read",
        "Pass the model from before it was quantized",
    ),
}


def is_special(value: object) -> TypeGuard[Record]:
    return isinstance(value, Record) and value.origin.name.startswith("_rebuild_")


def is_pending(flags: Any) -> bool:
    """Whether the stored values have yet to be conjugated or negated."""
    return isinstance(flags, dict) and any(flags.values())


def described(tensor: Record) -> Special:
    name, args = tensor.origin.name, tensor.args
    if name.startswith("_rebuild_parameter") and args and is_special(args[0]):
        return _described_by(args[0].origin.name, args[0].args)
    return _described_by(name, args)


def _described_by(function: str, args: Any) -> Special:
    if function.startswith("_rebuild_from_type") and len(args) == 4:
        inner, kind = global_of(args[0]), global_of(args[1])
        if inner and (inner.name in _KINDS or inner.name in _PLAIN):
            function, args = inner.name, args[2] if type(args[2]) is tuple else ()
        elif kind:
            return _subclass(kind)
    if function not in _PLAIN:
        return _KINDS.get(function, Special(f"a tensor that torch makes with {function:.60}"))
    if any(map(is_pending, args[6:])):
        return Special("a tensor with a pending conjugation or negation")
    dtype = global_of(args[6]) if len(args) > 6 else None
    return Special(f"a tensor of {dtype!s:.60}", "a dtype that reshard does not know")


def _subclass(kind: Global) -> Special:
    noun = f"a {kind.name:.60}"
    if kind.name in ("DTensor", "ShardedTensor"):
        remedy = "Pass the folder with the files of all ranks"
        return Special(noun, "which is one rank's part", remedy, is_part=True)
    if kind.module.startswith("torchao."):
        remedy = (
            "Load the file with torchao, and save the model as safetensors, which pass through "
            "unchanged"
        )
        return Special(noun, "which only torchao can rebuild", remedy)
    return Special(noun)


def special_tensor(value: Any) -> Record | None:
    """Return the value if it is one, or else a quantized one within it.

    torch.ao's modules pack their weights into a tuple or an object.
    """
    if is_special(value):
        return value
    if type(value) is not tuple and not isinstance(value, Record):
        return None
    return next((one for _, one in within(value, "") if one.origin.name == _QUANTIZED), None)


def within(value: Any, key: str) -> Iterator[tuple[str, Record]]:
    """Yield each such tensor in a value, with its key if the value has one."""
    pending, seen = [(key, value)], set()
    while pending:
        key, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_special(value):
            yield key, value
        elif isinstance(value, Record):
            pending += ((key, part) for part in (value.args, value.state) if _may_hold(part))
        elif isinstance(value, dict):
            pending += ((_below(key, step), one) for step, one in value.items() if _may_hold(one))
        elif type(value) in _HOLDERS:
            pending += ((_below(key, at), one) for at, one in enumerate(value) if _may_hold(one))


def _may_hold(value: Any) -> bool:
    return type(value) in _HOLDERS or isinstance(value, dict | Record)


def _below(key: str, step: object) -> str:
    return f"{key}.{step}"[:1000] if key and type(step) in (str, int) else key
