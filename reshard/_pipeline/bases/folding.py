"""Folding an adapter into a separate base."""

import glob
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from reshard._containers.json_files import nested_items
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import ConversionError, some_of
from reshard._core.globs import GlobSet
from reshard._core.graph import Node
from reshard._edits.adapters.folding import Means, fold_adapters
from reshard._edits.adapters.names import module_of
from reshard._edits.adapters.settings import Settings
from reshard._edits.casting import Casting
from reshard._formats.common.headers import carry_header
from reshard._pipeline.bases.advice import recorded_base
from reshard._pipeline.bases.classes import Joined, join
from reshard._pipeline.bases.targets import Targets, targets_of
from reshard._pipeline.bases.wrapped import Wrapped
from reshard._pipeline.goal import Job

_LAYER, _NAMES_NUMBERS = Regex(r"(?<=\.)\d+(?=\.)"), Regex(r"\b\d")
_FROZEN = "a frozen weight of the run, for which --base has its own"


def fold_into(
    adapter: Checkpoint, settings: Settings, trained: Collection[str], job: Job
) -> Checkpoint:
    """Give the job's source, which is the base, with the adapter folded in.

    `trained`: the adapter's weights that have optimizer state.
    """
    targets = targets_of(adapter, settings, trained)
    joined = join(job.source, targets, settings.values)
    if joined.match.unmatched:
        raise _mismatch(adapter, joined, targets, settings)
    base, wrapped = joined.base.checkpoint, Wrapped(joined.base, joined.match.places)
    adapter = _without_own_base(adapter, targets, wrapped.tensors, job)
    tensors = wrapped.tensors | _supplied(targets, wrapped.tensors, base)
    folded = fold_adapters(
        adapter.with_model(config=base.config),
        settings,
        Means(_casting(job.goal.casting, wrapped), job.are_equal, job.contents, wrapped.describe),
        {name: Entry(name, Kind.WEIGHT, tensor) for name, tensor in tensors.items()},
    )
    result = _with_results(base, folded, wrapped, adapter.entries.keys())
    result = result.warn(*_unadapted(joined, targets, settings))
    header, lost = carry_header(job.source, result, has_header=True, merging=True)
    sources = (*base.source.others, adapter.source)
    return result.without(lost).with_source(others=sources, header=header or None)


def _mismatch(
    adapter: Checkpoint, joined: Joined, targets: Targets, settings: Settings
) -> ConversionError:
    names, base = joined.match.unmatched, joined.base.checkpoint
    parts = {entry.name for entry in targets.modules.values()}
    recorded = recorded_base(settings.values)
    cause = "It may be for another model, or for another size of this one"
    cause += f": {settings.path} names {recorded}." if recorded else "."
    if parts.isdisjoint(names):
        module = names[0].partition(".modules_to_save.")[0].removesuffix(".weight")
        cause = (
            "If it is a head that the result can do without, such as a value head, pass "
            f"--exclude '{module.removesuffix('.bias')}*'."
        )
    elif base.config is None:
        cause += " If the base has another framework's names, pass its --config."
    return ConversionError(
        f"{adapter.path} has {some_of(names)}, for which {base.path} has no weight. {cause}"
    )


def _unadapted(joined: Joined, targets: Targets, settings: Settings) -> Iterator[str]:
    """Find the layers that peft would have adapted too, as in a deeper model of the same width."""
    values, places = settings.values, joined.match.places
    is_narrowed = values.get("layers_to_transform") is not None or values.get("exclude_modules")
    named = f"{values.get('target_modules')} {values.get('target_parameters')}"
    if is_narrowed or not values.get("target_modules") or _NAMES_NUMBERS.search(named):
        return
    adapted = {own.live[0] for name, own in places.items() if module_of(name) in targets.modules}
    kinds = {_LAYER.sub("", name) for name in adapted}
    if rest := [n for n in joined.base.live if n not in adapted and _LAYER.sub("", n) in kinds]:
        yield (
            f"The target_modules of {settings.path} also name {some_of(rest)}, for which the "
            "adapter has nothing. It may be incomplete, or for a model with fewer layers."
        )


def _without_own_base(
    adapter: Checkpoint, targets: Targets, base: Mapping[str, Node], job: Job
) -> Checkpoint:
    """Leave out the run's frozen weights, but for those that it added or resized."""
    frozen = {name: own for name, own in targets.weights.items() if name in targets.frozen}
    alike = {n: e for n, e in frozen.items() if n in base and base[n].shape == e.tensor.shape}
    adapter = adapter.without(
        dict.fromkeys([*targets.unused, *(e.name for e in alike.values())], _FROZEN)
    )
    if not frozen:
        return adapter
    kept = [name for name in frozen if name not in alike]
    but = f", but for {some_of(kept)}, which it lacks or has in another shape" if kept else ""
    adapter = adapter.note(f"Taking the frozen weights from {job.source.path}{but}")
    return adapter.warn(*_other_values(alike, base, job))


def _other_values(frozen: Mapping[str, Entry], base: Mapping[str, Node], job: Job) -> Iterator[str]:
    """Compare the vectors. They are small, and what a run most often trains beside an adapter."""
    vectors = (name for name, own in frozen.items() if len(own.tensor.shape) == 1)
    if other := [name for name in vectors if _differ(frozen[name].tensor, base[name], job)]:
        yield (
            f"The run has other values for {some_of(other)} than the base, whose values the result "
            "has. If it trained these, name their modules under modules_to_save in "
            "adapter_config.json. If not, it started from another model."
        )


def _differ(one: Node, other: Node, job: Job) -> bool:
    """Compare in the narrower dtype, to which a run may have cast the model."""
    if not {one.dtype, other.dtype} <= CASTABLE:
        return not job.are_equal(one, other)
    dtypes = {own.dtype for own in (one, other)}
    narrow = [own for own in dtypes if own.itemsize == min(d.itemsize for d in dtypes)]
    pairs = ([ops.reshape(ops.cast(t, own), (1, *t.shape)) for t in (one, other)] for own in narrow)
    return not any(job.are_equal(*pair) for pair in pairs)


def _supplied(targets: Targets, held: Mapping[str, Node], base: Checkpoint) -> dict[str, Node]:
    """Let each weight of the class that the base lacks, such as a head, stand in for the base's."""
    dtypes = Counter(
        w.tensor.dtype for w in base.of_kind(Kind.WEIGHT) if w.tensor.dtype in CASTABLE
    )
    new = {name: entry.tensor for name, entry in targets.weights.items() if name not in held}
    return {
        name: ops.cast(own, dtypes.most_common(1)[0][0])
        if dtypes and own.dtype in CASTABLE
        else own
        for name, own in new.items()
    }


def _casting(casting: Casting, wrapped: Wrapped) -> Casting:
    """Spare the same weights under the adapter's spelling."""
    globs = GlobSet(casting.keep)
    spared = (n for n, own in wrapped.stored_names() if globs.match(*own) and not globs.match(n))
    return Casting(casting.dtype, (*casting.keep, *map(glob.escape, spared)))


def _changed(base: Checkpoint, folded: Checkpoint, wrapped: Wrapped) -> dict[str, Node]:
    """Give the new values. A tied name that the base does not store comes only once it is apart."""
    results = {weight.name: weight.tensor for weight in folded.of_kind(Kind.WEIGHT)}
    is_untied = _ties(folded) != _ties(base)

    def is_new(name: str, tensor: Node) -> bool:
        if name in wrapped.aliases:
            return is_untied or tensor is not results[wrapped.aliases[name]]
        return tensor is not wrapped.tensors.get(name)

    return {name: tensor for name, tensor in results.items() if is_new(name, tensor)}


def _with_results(
    base: Checkpoint, folded: Checkpoint, wrapped: Wrapped, adapters: Collection[str]
) -> Checkpoint:
    """Put what has changed in the base's own places, and join the two logs."""
    entries, made_of, log = dict(base.entries), {}, folded.log
    for name, tensor, parts in wrapped.unwrap(_changed(base, folded, wrapped)):
        origins = (own for part in parts for own in log.origins.get(part, ()) if own in adapters)
        made_of[name] = [*entries.keys() & {name}, *origins]
        old = entries.setdefault(name, Entry(name, Kind.WEIGHT, tensor))
        shards = old.shards if old.tensor.shape == tensor.shape else ()
        entries[name] = old._replace(content=tensor, shards=shards)
    result, dropped = base.derived(entries.values(), made_of), {**log.dropped, **base.log.dropped}
    dropped = {name: why for name, why in dropped.items() if name not in entries}
    notes, warnings = (*log.notes, *base.log.notes), (*log.warnings, *base.log.warnings)
    log = result.log._replace(dropped=dropped, notes=notes, warnings=warnings)
    return replace(result, log=log).with_model(config=folded.config)


def _ties(checkpoint: Checkpoint) -> list[object]:
    values = checkpoint.config.values if checkpoint.config else {}
    return [own for key, own in nested_items(values) if key == "tie_word_embeddings"]
