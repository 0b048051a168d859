"""Laying the groups out as ZeRO does, in a flat partition for each rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard._core import ops
from reshard._core.dtypes import DType
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._core.grouping import group_by, groups_reaching
from reshard._core.optimizer import Group
from reshard._formats.deepspeed.native.experts import Experts, ep_of
from reshard._formats.deepspeed.native.jobs import DATA_FIRST, Job, dealt
from reshard._formats.deepspeed.native.ordering import has_sub_groups_by_dtype
from reshard._layout.flat import Piece, cut_buffer, cut_each


class Flat:
    """Parameters that are flattened together, and cut into `count` partitions."""

    def __init__(self, names: Sequence[str], sizes: Mapping[str, int], count: int, job: Job):
        self.names, self.count = names, count
        own = [sizes[name] for name in names]
        self.gaps = [-size % job.alignment for size in own[:-1]] + [0]
        self.length, pieces = (
            cut_each(own, count) if job.stage == 3 else cut_buffer(own, self.gaps, count, 2)
        )
        self._total = sum(own) + sum(self.gaps)
        self.pieces: list[dict[str, Piece]] = [{} for _ in range(count)]
        for name, cuts in zip(names, pieces, strict=True):
            for piece in cuts:
                self.pieces[piece.rank][name] = piece

    def padding(self, part: int) -> int:
        """Count the elements at the end of a partition of stage 1 or 2 that follow the group."""
        return min(max((part + 1) * self.length - self._total, 0), self.length)

    def partition(self, part: int, flat_of: Callable[[str], Node], length: int) -> Node:
        """Join the first `length` elements of a partition, from tensors of one axis."""
        dtype = flat_of(self.names[0]).dtype
        parts: list[Node] = []
        end = 0
        for name, (_, start, elements) in self.pieces[part].items():
            if start > end:
                parts.append(ops.zeros(dtype, (start - end,)))
            parts.append(ops.narrow(flat_of(name), 0, elements.start, len(elements)))
            end = start + len(elements)
        if length > end or not parts:
            parts.append(ops.zeros(dtype, (length - end,)))
        return ops.concat(parts, 0)


class FlatGroup(NamedTuple):
    """One flat tensor of each rank's optimizer."""

    group: int
    blocks: Sequence[Flat]
    """One for each block of experts, or else one in all."""

    def held_by(self, rank: int, job: Job) -> tuple[Flat, int]:
        """Give a rank's block, and which partition of it the rank has."""
        if job.config.get(DATA_FIRST):
            block, part = divmod(rank, self.blocks[0].count)
        else:
            part, block = divmod(rank, len(self.blocks))
        return self.blocks[block], part


def flat_groups(
    groups: Sequence[Group], sizes: Mapping[str, int], dtypes: Mapping[str, DType], job: Job
) -> Iterator[FlatGroup]:
    """`sizes` and `dtypes` are those of the trained weights."""
    experts = Experts(sizes)
    for number, group in enumerate(groups):
        members, ep = [n for n in group.parameters or () if n in sizes], ep_of(group) or 1
        if job.stage == 3:
            for names in _sub_groups(members, sizes, dtypes, job):
                yield FlatGroup(number, [Flat(names, sizes, job.ranks, job)])
            continue
        blocks, count = [experts.in_block(members, b, ep) for b in range(ep)], job.ranks // ep
        if job.uses("round_robin_gradients"):
            blocks = [dealt(names, count) for names in blocks]
        yield FlatGroup(number, [Flat(names, sizes, count, job) for names in blocks])


def _sub_groups(
    members: Sequence[str], sizes: Mapping[str, int], dtypes: Mapping[str, DType], job: Job
) -> Iterator[list[str]]:
    """Close a sub-group as soon as a rank's share of it reaches `sub_group_size`."""
    run, kinds = job.template, {"": list(members)}
    if run and run.stage == 3 and not run.config and len(run.flat_groups) > 1:
        recorded = [names for names in run.flat_groups if set(names) <= set(members)]
        if run.ranks == job.ranks and sum(map(len, recorded)) == len(members):
            yield from recorded
            return
        if len(recorded) > len({dtypes[name] for name in members}):
            raise ConversionError(
                f"{run.folder} has sub-groups, and records the path of its config in the place of "
                f"its sub_group_size. Pass --like a checkpoint that {job.ranks} ranks saved, or "
                "write --to deepspeed-universal."
            )
    if run and has_sub_groups_by_dtype(run):
        kinds = group_by(members, lambda name: dtypes[name].name)
    for _, names in sorted(kinds.items()):
        yield from groups_reaching(job.sub_group_size, names, lambda n: -(-sizes[n] // job.ranks))
