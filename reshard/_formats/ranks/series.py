"""Whether the contents of a numbered series of files show ranks, where the names have no word."""

import re
from collections.abc import Sequence

from reshard._core.box import Shape
from reshard._core.checkpoint import Kind
from reshard._core.deferring import Regex
from reshard._core.graph import Node
from reshard._core.job_caches import job_cache
from reshard._formats.common.parts import is_part
from reshard._formats.common.placeholders import NORM
from reshard._formats.common.single_files import entries_of, load_tree
from reshard._formats.ranks.contents import Glance, first_values, glance_at
from reshard._formats.ranks.names import Number, RankName, without_numbers
from reshard._storage import files
from reshard._storage.reader import Reader

_PIECE = Regex(r"(?<![a-z])(part|partition|slice|piece)[-_.]?$", re.IGNORECASE)
_SAMPLED = 32


def shows_ranks(folder: str, members: Sequence[RankName]) -> bool:
    """Go by the first two files, and by the last for a piece that is shorter."""
    paths = [files.join(folder, member.path) for member in members]
    one, other = map(glance_at, paths[:2])
    if one is None or other is None:
        return False
    if one.place is not None and other.place is not None and one.place != other.place:
        return may_be_of_one_run(one, other)
    if one.placeholders or other.placeholders:
        return one.shapes.keys() == other.shapes.keys() and one.shapes != other.shapes
    is_one_save = one.has_weights and other.has_weights and one.steps == other.steps
    if not is_one_save or is_part(members[0].path):
        return False
    return _are_pieces(members[0], paths, one, other)


def _are_pieces(first: RankName, paths: Sequence[str], one: Glance, other: Glance) -> bool:
    [number] = first.numbers
    if _PIECE.search(first.path, 0, number.start):
        return True
    if one.shapes.keys() != other.shapes.keys():
        return _are_stages(one, other, number)
    last = glance_at(paths[-1]) or other
    return number.value == 0 and (_are_chunks(one, last, len(paths)) or _share_norms(*paths[:2]))


def may_be_of_one_run(one: Glance, other: Glance) -> bool:
    """Whether they state the same sizes, and no `rank` that may be a LoRA's, which is never 0."""
    if not one.stated or [s.size for s in one.stated] != [s.size for s in other.stated]:
        return not (one.stated or other.stated)
    may_be_loras = all(s.key == "rank" and s.rank for s in one.stated + other.stated)
    return not may_be_loras or (one.stated[0].size is not None and one.shapes == other.shapes)


def in_stated_order(folder: str, members: Sequence[RankName]) -> list[RankName]:
    """Number the files by the rank that each states, if those tell them all apart."""
    glances = [glance_at(files.join(folder, member.path)) for member in members]
    stated = [glance.stated for glance in glances if glance and len(glance.stated) == 1]
    ranks = [own.rank for (own,) in stated]
    if len(set(ranks)) < len(members):
        return list(members)
    return [
        member._replace(numbers=tuple(number._replace(value=rank) for number in member.numbers))
        for rank, member in sorted(zip(ranks, members, strict=True))
    ]


def _are_stages(one: Glance, other: Glance, first: Number) -> bool:
    """Whether each has layers of its own. A later phase of training has the earlier one's."""
    own, others = one.shapes.keys(), other.shapes.keys()
    if (first.axis, first.value) == ("pp", 0):
        return not (own <= others or others <= own)
    kinds = set(map(without_numbers, own)) & set(map(without_numbers, others))
    return own.isdisjoint(others) and bool(kinds) and (first.axis == "pp" or first.value == 0)


def _are_chunks(first: Glance, last: Glance, count: int) -> bool:
    """Whether the last has only shorter pieces, by no more than an uneven cut leaves."""
    pairs = [(shape, last.shapes.get(name, ())) for name, shape in first.shapes.items()]
    uneven = [_is_shorter(own, other, count) for own, other in pairs if own != other]
    return bool(uneven) and all(uneven)


def _is_shorter(first: Shape, last: Shape, count: int) -> bool:
    if len(first) != len(last):
        return False
    gaps = [own - other for own, other in zip(first, last, strict=True) if own != other]
    return len(gaps) == 1 and 0 < gaps[0] < count


@job_cache(16)
def _share_norms(first: str, second: str) -> bool:
    """Whether trained norms are the same and most matrices are not, which training seldom gives."""
    with Reader() as reader:
        one, other = _weights(first, reader), _weights(second, reader)

        def starts(name: str) -> set[bytes | None]:
            return {first_values(own[name], own[name].box, reader) for own in (one, other)}

        vectors = [name for name, tensor in one.items() if len(tensor.shape) == 1]
        is_frozen = any(name.endswith("running_mean") for name in vectors)
        norms = {name: starts(name) for name in list(filter(NORM.fullmatch, vectors))[:_SAMPLED]}
        if is_frozen or any(len(found) > 1 for found in norms.values()):
            return False
        matrices = [name for name, tensor in one.items() if len(tensor.shape) > 1][:_SAMPLED]
        is_trained = any(_varies(start, one[name]) for name, (start,) in norms.items())
        return is_trained and 2 * sum(len(starts(name)) > 1 for name in matrices) > len(matrices)


def _weights(path: str, reader: Reader) -> dict[str, Node]:
    entries = entries_of(load_tree(reader.open(path)), path)
    return {entry.name: entry.tensor for entry in entries if entry.kind is Kind.WEIGHT}


def _varies(values: bytes | None, tensor: Node) -> bool:
    size = tensor.dtype.itemsize
    return values is not None and values[size:] != values[:-size]
