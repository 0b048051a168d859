"""Writing torch_dist. Megatron loads it at any layout, so that only decides the chunks."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reshard._containers.torch_save import torch_file
from reshard._core import ops
from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting, Place, Tree
from reshard._core.errors import some_of
from reshard._core.graph import Mosaic, Node
from reshard._core.optimizer import MASTER, MOMENTS
from reshard._core.output import OutputFile
from reshard._formats.contract import Target, Written
from reshard._formats.dcp.write import folder_files
from reshard._formats.megatron.common_state import common_state
from reshard._formats.megatron.cuts import GATE_AND_UP
from reshard._formats.megatron.detection import BACKENDS, COMMON
from reshard._formats.megatron.dist_read import REMAINDER, TRUE_SHAPE
from reshard._formats.megatron.flattening import flatten
from reshard._formats.megatron.key_styles import (
    choose_key_style,
    has_expert_optimizer,
    has_named_state,
    with_content_metadata,
)
from reshard._formats.megatron.keys import Key
from reshard._formats.megatron.optimizer_settings import add_optimizer_settings
from reshard._formats.megatron.origin import KeyStyle
from reshard._formats.megatron.plan import Plan, is_common, is_named, make_plan
from reshard._formats.megatron.ranks import Rank
from reshard._formats.megatron.split_keys import with_split_keys
from reshard._formats.megatron.stacks import Stack, extra_state_keys, make_stacks
from reshard._formats.megatron.tables import profile_table
from reshard._formats.megatron.trainer_write import (
    Dist,
    fit_to_trainer,
    in_trainer_layout,
    kept_origin,
)
from reshard._formats.megatron.traits import with_dist_traits
from reshard._layout.blocks import Block, Layout
from reshard._optimizer.slots import slots_of

_NO_STATE = Tree([None])


def write(checkpoint: Checkpoint, target: Target) -> Written:
    kept = kept_origin(checkpoint, target)
    plan = make_plan(checkpoint, target, splits_latent=False, is_dist=True)
    style = choose_key_style(plan)
    plan = fit_to_trainer(_without_rekeyed_states(plan, style), checkpoint, kept)
    plan = plan._replace(checkpoint=_warn_of_lacking_slots(plan))
    writer = _DistWriter(with_split_keys(plan), style)
    entries = list(writer.entries())
    layout = Layout(writer.ranks, lambda entry: writer.blocks[entry.name])
    common, plan = _common(plan, style)
    plan = plan._replace(checkpoint=with_dist_traits(plan, common, style))

    def files_of(folder: str, held: Sequence[Entry], shared: Mapping[Any, Any]) -> list[OutputFile]:
        keys = {entry.name for entry in held}
        true_shapes = {key: shape for key, shape in writer.true_shapes.items() if key in keys}
        attributes = {"planner_data": None, "mcore_data": true_shapes}
        backends = json.dumps(profile_table("backends")).encode()
        return [
            *folder_files(folder, held, Nesting(), layout, target.reader, attributes),
            torch_file(COMMON, shared).within(folder),
            OutputFile(BACKENDS, backends, commits=True).within(folder),
        ]

    if kept:
        return in_trainer_layout(plan, kept, Dist(entries, common, files_of), target)
    files = files_of(plan.folder, entries, common)
    return Written([*files, plan.tracker], plan.checkpoint, plan.folder)


def _common(plan: Plan, style: KeyStyle) -> tuple[dict[Any, Any], Plan]:
    args = profile_table("dist_args")
    if style.is_flattened and has_named_state(plan):
        args |= profile_table("flattened_args")
    numbers_layers = plan.language.decoder not in style.stacked_blocks
    common, plan = common_state(plan, args, numbers_layers)
    common, checkpoint = add_optimizer_settings(common, style, plan)
    return with_content_metadata(common, style, plan), plan._replace(checkpoint=checkpoint)


def _warn_of_lacking_slots(plan: Plan) -> Checkpoint:
    """Warn where a glob has left out a master or a moment of a weight that has other state."""
    checkpoint = plan.checkpoint
    left_out = {name.rpartition(".")[2] for name in checkpoint.log.dropped} & {MASTER, *MOMENTS}
    state = slots_of(checkpoint) if has_named_state(plan) else {}
    lacking = [
        f"{name}.{slot}" for name, own in state.items() for slot in sorted(left_out - own.keys())
    ]
    if not lacking:
        return checkpoint
    return checkpoint.warn(
        f"The result lacks {some_of(lacking)}, so Megatron loads it only with --no-load-optim."
    )


def _without_rekeyed_states(plan: Plan, style: KeyStyle) -> Plan:
    """Leave out the extra states of modules whose keys change, since no job would find them."""
    saved = plan.origin and plan.origin.dist
    if not saved or saved.stacks_experts == style.stacks_experts:
        return plan
    states = (name for name in plan.checkpoint.entries if "._extra_state/" in name)
    lost = dict.fromkeys(states, "its module has another key in the result")
    return plan._replace(checkpoint=plan.checkpoint.without(lost))


class _DistWriter:
    def __init__(self, plan: Plan, style: KeyStyle) -> None:
        self._plan, self._style = plan, style
        self._has_flattened_state = style.is_flattened and has_named_state(plan)
        self.ranks = plan.mesh.pp * plan.mesh.ep * plan.mesh.tp
        self.blocks: dict[str, Sequence[Block]] = {}
        self.true_shapes: dict[str, Any] = {}

    def entries(self) -> Iterator[Entry]:
        checkpoint = self._plan.checkpoint
        slots: dict[str | None, list[Entry]] = {}
        for entry in checkpoint.entries.values():
            if is_named(entry):
                slots.setdefault(entry.slot, []).append(entry)
            elif not is_common(entry):
                yield self._as_stored(entry)
        for slot, entries in slots.items():
            stacks = make_stacks(entries, self._style)
            for stack in stacks:
                yield from self._tensors(slot, stack)
            if slot is None:
                is_borrowed = self._plan.cuts.is_borrowed
                own = [stack for stack in stacks if not is_borrowed(stack.first_key.to_name())]
                extra = extra_state_keys(own, self._plan.cuts.users_linears)
                for key in dict.fromkeys((*self._style.empty_states, *extra)):
                    if key not in checkpoint.entries:
                        yield Entry(key, Kind.OTHER, _NO_STATE, place=Place(key))

    def _tensors(self, slot: str | None, stack: Stack) -> Iterator[Entry]:
        key = self._state_prefix(slot, stack) + stack.key if slot else stack.key
        tensor, first, depth = stack.tensor(), stack.first_key, len(stack.counts)
        if slot and self._style.is_flattened:
            self.true_shapes[key] = {TRUE_SHAPE: tensor.shape}
            flat, cells = flatten(stack, self._plan)
            blocks = [Block(c.box, self._holders(c.key, c.rank, c.ranks)) for c in cells]
            yield self._entry(key, flat, blocks)
        elif not self._style.stacks_experts and self._plan.cut_of(first)[0] == GATE_AND_UP:
            halves = ops.unweave(tensor, [tensor.shape[depth] // 2] * 2, depth, 1)
            for suffix, half in zip(("_w", "_v"), halves, strict=True):
                yield self._entry(key + suffix, half, [Block(half.box, self._holders(first, 0, 1))])
        else:
            yield self._entry(key, tensor, list(self._rank_blocks(stack)))

    def _rank_blocks(self, stack: Stack) -> Iterator[Block]:
        """Yield each tensor-parallel rank's part of each member."""
        for at, (key, entry) in stack.members.items():
            cut, ranks = self._plan.cut_of(key)
            is_like_weight = entry.tensor.shape == self._plan.shapes[key.to_name()]
            ranks = cut.shares(ranks) if is_like_weight else 1
            for rank in range(ranks):
                holders, whole = self._holders(key, rank, ranks), entry.tensor.box
                for offset, shape in cut.boxes(whole.shape, ranks, rank) if ranks > 1 else [whole]:
                    yield Block(Box(at + offset, (1,) * len(at) + shape), holders)

    def _state_prefix(self, slot: str, stack: Stack) -> str:
        own = self._style.master if slot in (MASTER, REMAINDER) else slot
        if self._style.is_chained and has_expert_optimizer(self._plan):
            # Older releases number the optimizers of dense weights and of experts in the keys.
            return f"chained_{1 if stack.first_key.experts else 0}.optimizer.state.{own}."
        return f"optimizer.state.{own}."

    def _holders(self, key: Key, position: int, ranks: int) -> tuple[int, ...]:
        plan, mesh = self._plan, self._plan.mesh
        stage, own = plan.chunk_of(key) % mesh.pp, plan.expert_rank(key)
        holders = tuple(
            Rank(stage, expert, tensor).number(mesh)
            for expert in (range(mesh.ep) if own is None else [own])
            for tensor in range(position, mesh.tp, ranks)
        )
        # A float32 job loads a weight and its flattened master into one buffer, file by file. So
        # that the master wins, it is never in a file before its weight's.
        return holders[:1] if self._has_flattened_state else holders

    def _as_stored(self, entry: Entry) -> Entry:
        """Keep the chunks of a flat bucket, and so the gaps between them."""
        if not entry.is_tensor:
            return entry
        shards = [shard for shard in entry.shards if not shard.replica]
        boxes, old = tuple(shard.box for shard in shards), entry.tensor
        tensor = Mosaic(old.dtype, old.shape, boxes, [shard.data for shard in shards])
        return self._entry(entry.name, tensor, [Block(box, range(self.ranks)) for box in boxes])

    def _entry(self, key: str, tensor: Node, blocks: Sequence[Block]) -> Entry:
        self.blocks[key] = blocks
        return Entry(key, Kind.WEIGHT, tensor, place=Place(key))
