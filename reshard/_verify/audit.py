"""Everything that can be wrong with one checkpoint."""

from collections.abc import Iterator
from typing import NamedTuple

from reshard._containers.torch_save import torch_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import CheckpointError, ConversionError, some_of
from reshard._core.graph import Damaged, Node
from reshard._core.shards import Shard
from reshard._engine.local import Engine
from reshard._engine.positioned import Advance
from reshard._engine.scan import examine, remaining_checksums
from reshard._formats.common.side_tensors import side_tensors
from reshard._formats.common.trees import value_of
from reshard._verify.digests import saved_digests


class Audit(NamedTuple):
    digests: dict[str, str]
    problems: list[str]
    warnings: list[str]


def compared_entries(checkpoint: Checkpoint) -> dict[str, Entry]:
    named = [entry for entry in checkpoint.tensors() if entry.kind is not Kind.OTHER]
    return {entry.name: entry for entry in (*named, *side_tensors(checkpoint))}


def bytes_to_read(checkpoint: Checkpoint) -> int:
    readable = {e.tensor for e in checkpoint.tensors() if not isinstance(e.tensor, Damaged)}
    return sum(tensor.nbytes for tensor in readable)


def audit(checkpoint: Checkpoint, opened: Checkpoint, engine: Engine, advance: Advance) -> Audit:
    """`checkpoint` is `opened` with the options applied."""
    compared = compared_entries(checkpoint)
    if saved := saved_digests(checkpoint):
        return Audit({name: saved.by_name[name] for name in compared}, [], [])
    problems = list(opened.source.problems)
    taken = [entry for entry in opened.entries.values() if entry.name not in checkpoint.log.dropped]
    replicas = [(entry, *pair) for entry in taken for pair in _replicas(entry)]
    tensors = [
        (entry.name, entry.tensor) for entry in checkpoint.tensors() if not _is_in_pieces(entry)
    ]
    tensors += [(entry.name, shard.data) for entry, *pair in replicas for shard in pair]
    tensors += [
        (e.name, s.data) for e in checkpoint.tensors() if _is_in_pieces(e) for s in e.shards
    ]
    for entry in (entry for entry in taken if not entry.is_tensor):
        try:
            tensors += _tensors_within(entry, engine)
        except CheckpointError as error:
            problems.append(f"{entry.name}: {error}")
    findings = examine(engine, tensors, advance)
    known = [problem.partition(" Affected: ")[0] for problem in opened.source.problems]
    for name, tensor in tensors:
        problem = findings[tensor].problem
        if problem and not any(problem.endswith(reason) for reason in known):
            problems.append(problem if problem.startswith(name) else f"{name}: {problem}")
    for entry, first, copy in replicas:
        digests = {findings[shard.data].digest for shard in (first, copy)}
        if len(digests) > 1 and None not in digests:
            problems.append(
                f"{entry.name}: the replicas of {first.box} in {first.file} and {copy.file} differ."
            )
    problems += remaining_checksums(engine)
    found = {
        name: findings[entry.tensor] for name, entry in compared.items() if entry.tensor in findings
    }
    special = [name for name, finding in found.items() if finding.has_special_values]
    return Audit(
        {name: finding.digest for name, finding in found.items() if finding.digest},
        list(dict.fromkeys(problems)),
        [f"NaN or infinity in {some_of(special, 10)}."] * bool(special),
    )


def _is_in_pieces(entry: Entry) -> bool:
    """Megatron's flat buckets have gaps on purpose."""
    return isinstance(entry.tensor, Damaged) and entry.kind is Kind.OPTIMIZER


def _replicas(entry: Entry) -> Iterator[tuple[Shard, Shard]]:
    if entry.kind is not Kind.OTHER and any(shard.replica for shard in entry.shards):
        firsts = {(shard.box, shard.flat): shard for shard in entry.shards if not shard.replica}
        for shard in entry.shards:
            if shard.replica and (shard.box, shard.flat) in firsts:
                yield firsts[shard.box, shard.flat], shard


def _tensors_within(entry: Entry, engine: Engine) -> list[tuple[str, Node]]:
    """Such as an RNG state. Loading the value checks the rest of it."""
    try:
        payloads = torch_file(entry.name, value_of(entry, engine.reader)).payloads
    except ConversionError:
        return []
    return [(entry.name, payload.tensor) for payload in payloads]
