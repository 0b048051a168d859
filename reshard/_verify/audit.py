"""Everything that can be wrong with one checkpoint."""

from collections.abc import Iterator, Set
from typing import NamedTuple

from reshard._containers.torch_save import torch_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import CheckpointError, ConversionError, some_of
from reshard._core.graph import Damaged, Node
from reshard._core.shards import Shard
from reshard._edits.quantization import packed_weights
from reshard._engine.local import Engine
from reshard._engine.scan import Finding, check_remaining_crcs, scan
from reshard._engine.threads import Advance
from reshard._formats.common.side_tensors import side_tensors
from reshard._formats.common.trees import value_of
from reshard._optimizer.checks import unnamed_state
from reshard._verify.digests import SavedDigests

_Replica = tuple[str, Shard, Shard]
"""A tensor's name, one of its shards, and a further copy of that."""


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


def audit(checkpoint: Checkpoint, source: Checkpoint, engine: Engine, advance: Advance) -> Audit:
    """Read all of `checkpoint`, which is `source` with the options applied, and list its faults."""
    compared = compared_entries(checkpoint)
    if saved := checkpoint.native(SavedDigests):
        stored = {name: checkpoint.log.origins.get(name, (name,))[0] for name in compared}
        return Audit({name: saved.by_name[own] for name, own in stored.items()}, [], [])
    problems, known = list(source.source.problems), set(source.source.problems)
    taken = [entry for entry in source.entries.values() if entry.name not in checkpoint.log.dropped]
    replicas = [replica for entry in taken for replica in _replicas(entry)]
    tensors = _tensors_to_read(checkpoint, replicas)
    for entry in taken:
        try:
            tensors += _tensors_within(entry, engine)
        except CheckpointError as error:
            problems.append(error.problem.about(entry.name))
    findings = scan(engine, tensors, advance)
    for name, tensor in tensors:
        if (problem := findings[tensor].problem) and problem not in known:
            problems.append(problem.about(name))
    texts = [*map(str, problems), *_differing(replicas, findings), *check_remaining_crcs(engine)]
    digests, warnings = _digests_and_warnings(
        compared, findings, _with_any_bits(checkpoint, source)
    )
    return Audit(digests, list(dict.fromkeys(texts)), warnings)


def _tensors_to_read(checkpoint: Checkpoint, replicas: list[_Replica]) -> list[tuple[str, Node]]:
    entries = checkpoint.tensors()
    return [
        *((entry.name, entry.tensor) for entry in entries if not _is_in_pieces(entry)),
        *((name, shard.data) for name, *pair in replicas for shard in pair),
        *((e.name, shard.data) for e in filter(_is_in_pieces, entries) for shard in e.shards),
    ]


def _differing(replicas: list[_Replica], findings: dict[Node, Finding]) -> Iterator[str]:
    for name, first, copy in replicas:
        digests = {findings[shard.data].digest for shard in (first, copy)}
        if len(digests) > 1 and None not in digests:
            yield f"{name}: the replicas of {first.box} in {first.file} and {copy.file} differ."


def _with_any_bits(checkpoint: Checkpoint, source: Checkpoint) -> set[str]:
    """Name the tensors in which a NaN means nothing: packed codes, and state with gaps."""
    gappy = unnamed_state(checkpoint, source) if source.source.why_unnamed else ()
    codes = (weight.codes for weight in packed_weights(checkpoint).values())
    return {*codes, *(entry.name for entry in gappy)}


def _digests_and_warnings(
    entries: dict[str, Entry], findings: dict[Node, Finding], any_bits: Set[str]
) -> tuple[dict[str, str], list[str]]:
    """`any_bits` names what holds more than numbers: packed codes, and flat buffers with gaps."""
    found = {name: findings.get(entry.tensor, Finding()) for name, entry in entries.items()}
    digests = {name: finding.digest for name, finding in found.items() if finding.digest}
    special = [n for n, one in found.items() if one.has_special_values and n not in any_bits]
    return digests, [f"NaN or infinity in {some_of(special, 10)}."] if special else []


def _is_in_pieces(entry: Entry) -> bool:
    """Whether only its shards can be read: Megatron's flat buckets have gaps on purpose."""
    return isinstance(entry.tensor, Damaged) and entry.kind is Kind.OPTIMIZER


def _replicas(entry: Entry) -> Iterator[_Replica]:
    if entry.kind is not Kind.OTHER and any(shard.replica for shard in entry.shards):
        firsts = {(shard.box, shard.flat): shard for shard in entry.shards if not shard.replica}
        for shard in entry.shards:
            if shard.replica and (shard.box, shard.flat) in firsts:
                yield entry.name, firsts[shard.box, shard.flat], shard


def _tensors_within(entry: Entry, engine: Engine) -> list[tuple[str, Node]]:
    """Find the tensors in a value such as an RNG state. Loading it checks the rest of it."""
    if entry.is_tensor:
        return []
    try:
        payloads = torch_file(entry.name, value_of(entry, engine.reader)).payloads
    except ConversionError:
        return []
    return [(entry.name, payload.tensor) for payload in payloads]
