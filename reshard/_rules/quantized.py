"""Whether rules do to each companion of a quantized weight what they do to its codes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError, some_of
from reshard._edits.attached import OWN, Attached
from reshard._edits.companions import or_dequantize
from reshard._edits.fp8_blocks import block_length, stated_block
from reshard._edits.quantization import QuantizedWeight, module_of, quantized_parts
from reshard._rules.flow import Flow, Link, Value
from reshard._rules.operations import Verb


def require_moved_alike(
    before: Checkpoint, after: Checkpoint, flow: Flow, evaluated: Mapping[Value, Attached]
) -> None:
    """Refuse rules that rename, repack or remove the parts of a quantized weight differently."""
    parts = quantized_parts(before)
    touched = {parts[key].name: parts[key] for key in flow.sources if key in parts}
    if not touched:
        return
    moves = _Moves(before, after, flow, evaluated)
    for weight in touched.values():
        for part in weight.companions:
            if fault := moves.how_parted(weight, part):
                raise ConversionError(
                    f"{weight}, and the rules {fault}. Give {some_of(weight.parts, 8)} the same "
                    f"rule{or_dequantize(weight)}."
                )


class _Moves:
    """What became of each part of the quantized weights."""

    def __init__(
        self, before: Checkpoint, after: Checkpoint, flow: Flow, evaluated: Mapping[Value, Attached]
    ) -> None:
        self._before, self._after = quantized_parts(before), quantized_parts(after)
        rows, columns = stated_block(before)
        self._block = rows if rows == columns else None  # Rules may have turned the blocks.
        self._shapes: dict[Value, Shape] = {}
        self._results: dict[str, list[Value]] = {}
        for value, weight in evaluated.items():
            if own := weight.elementwise.get(OWN):
                self._shapes[value] = own.tensor.shape
        for value in flow.latest.values():
            is_made = value.is_result and value in self._shapes
            for key in _sources(value) if is_made else ():
                self._results.setdefault(key, []).append(value)
        for name in self._before.keys() - flow.sources.keys():
            self._results[name] = [untouched := Value(name)]
            self._shapes[untouched] = before.entries[name].tensor.shape
        self._follows = cache(self._has_same_steps)  # All experts may be fused into one.

    def how_parted(self, weight: QuantizedWeight, part: str) -> str | None:
        made, own = (self._results.get(name, []) for name in (weight.codes, part))
        if not made or not own:
            gone, kept = (part, weight.codes) if made else (weight.codes, part)
            return f"remove {gone}, but not {kept}" if made or own else None
        for codes in made:
            beside = [value for value in own if self._is_beside(codes, value, weight, part)]
            if not beside:
                return f"move it and {part} apart, to {codes.key} and {own[0].key}"
            if not any(self._follows(codes, value) for value in beside):
                return f"do not repack it and {part} alike, between blocks that share a scale"
        return None

    def _is_beside(self, codes: Value, other: Value, weight: QuantizedWeight, part: str) -> bool:
        if owner := self._after.get(other.key):
            return codes.key in owner.parts
        # The new names are no quantizer's that reshard knows.
        are_both_moved = codes.key != weight.codes and other.key != part
        return are_both_moved and other.key.startswith(module_of(codes.key))

    def _has_same_steps(self, codes: Value, other: Value) -> bool:
        codes, other = _unrenamed(codes), _unrenamed(other)
        link, own = codes.maker, other.maker
        if own and len(own.inputs) == 1 and prod(self._shapes[own.inputs[0]]) == 1:
            return self._follows(codes, own.inputs[0])  # One number has no order.
        if link is None:
            owner = None if own else self._before.get(other.key)
            return owner is not None and owner.codes == codes.key
        if own and self._is_same_step(codes, link, other, own):
            return all(map(self._follows, link.inputs, own.inputs))
        is_shared = len(link.inputs) == 1 and self._needs_no_step(link, self._shapes[other])
        return is_shared and self._follows(link.inputs[0], other)

    def _needs_no_step(self, link: Link, shape: Shape) -> bool:
        """Whether a companion of this shape is right for the codes after the step too."""
        operation, axes = link.step.operation, len(self._shapes[link.inputs[0]])
        if prod(shape) == 1:
            return True
        if operation.verb is not Verb.REGROUP:
            return len(shape) < axes
        if len(shape) < axes:
            # It has a scale for each row, so it follows the axis of its own length.
            lengths = link.step.inputs[0].orient(self._shapes[link.inputs[0]])
            is_on_rows = operation.axis % axes == (axes - 1 if link.step.transposes else 0)
            return not is_on_rows or lengths[operation.axis] != shape[0]
        return not link.step.transposes and shape[operation.axis] == 1

    def _is_same_step(self, codes: Value, link: Link, other: Value, own: Link) -> bool:
        if _place(codes, link) != _place(other, own):
            return False
        if len(self._shapes[link.inputs[0]]) != len(self._shapes[own.inputs[0]]):
            return True  # Which axis of the codes such a companion follows is not known.
        if _action(link, self._shapes) != _action(own, self._shapes):
            return False
        return link.step.operation.verb is not Verb.REGROUP or self._keeps_blocks(link, own)

    def _keeps_blocks(self, link: Link, own: Link) -> bool:
        """Whether all parts of a concat or split but the last end where a block does."""
        (whole, *lengths), (count, *counts) = self._lengths(link), self._lengths(own)
        if all(prod(self._shapes[value]) == 1 for value in own.inputs):
            return True  # A server keeps one scale for each fused part.
        block = block_length(whole, count, self._block) or block_length(whole, count, None)
        is_stated = not self._block or block == self._block or set(counts) == {1} or whole == count
        pairs = zip(lengths[:-1], counts, strict=False)
        return is_stated and all(block and length == block * own for length, own in pairs)

    def _lengths(self, link: Link) -> list[int]:
        """Give the length of the fused tensor along the step's axis, then those of its parts."""
        step = link.step
        read, written = (
            [t.orient(self._shapes[v])[step.operation.axis] for t, v in zip(*side, strict=True)]
            for side in ((step.inputs, link.inputs), (step.outputs, link.outputs))
        )
        return read + written if len(read) == 1 else written + read


def _sources(result: Value) -> Iterator[str]:
    waiting, seen = [result], {result}
    while waiting:
        if (value := waiting.pop()).maker is None:
            yield value.key
        else:
            waiting += (own for own in value.maker.inputs if own not in seen)
            seen.update(value.maker.inputs)


def _unrenamed(value: Value) -> Value:
    while (link := value.maker) and not link.step.transposes:
        if link.step.operation.verb not in (Verb.COPY, Verb.CAST):
            break
        value = link.inputs[0]
    return value


def _place(value: Value, link: Link) -> Sequence[object]:
    return len(link.inputs), len(link.outputs), link.outputs.index(value)


def _action(link: Link, shapes: Mapping[Value, Shape]) -> Sequence[object]:
    """Describe how a step reorders elements, in terms that hold for a tensor of any size."""
    step, axes = link.step, range(len(shapes[link.inputs[0]]))
    operation, turned = step.operation, [t.name.transposed for t in (*step.inputs, *step.outputs)]
    if operation.verb is Verb.REGROUP:
        return operation._replace(axis=axes[operation.axis]), turned
    if operation.verb is Verb.RESHAPE:
        return operation.verb, turned
    order = list(axes[::-1] if turned[0] else axes)
    if operation.verb is Verb.PERMUTE:
        order = [order[axis] for axis in operation.axes_for(tuple(axes))]
    return order[::-1] if turned[1] else order
