"""A pipeline's layer files: a bare state dict for each module in its list of layers."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, count

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.graph import Node
from reshard._formats.deepspeed.files import LAYER_FILES
from reshard._formats.deepspeed.model_ranks import ModelRanks
from reshard._formats.deepspeed.model_states import Gathered, Module, Sharded
from reshard._formats.deepspeed.pipeline_names import TIED, module_of
from reshard._formats.deepspeed.samples import distance, rounds_to
from reshard._formats.deepspeed.unpartitioned import trained_elements
from reshard._formats.deepspeed.values import load_dict, tensors_in

_Tied = dict[str, list[Node]]
"""The names within a tied module, each with its masters on all stages. A buffer has none."""


class LayerFiles:
    """The layer files of one tensor rank, on all stages."""

    def __init__(self, ranks: ModelRanks, tensor_rank: int) -> None:
        self.stages, self.source_files = ranks.stages(tensor_rank), ranks.first.source_files
        source = self.source_files.source
        found = list(filter(None, map(re.compile(LAYER_FILES).fullmatch, source.listing)))
        has_axis = ranks.tp > 1 or any(one[2] for one in found)
        self._ending = f"-model_{tensor_rank:02d}" if has_axis else ""
        self.layers = {n: self._read(n) for n in sorted({int(one[1]) for one in found})}
        self.warnings: list[str] = []
        self.keyless: list[str] = []
        """The weights of a tied module whose key is not saved, under its layer's number."""

    def share_out(self) -> None:
        """Give each stage the run of layers that is as large as its optimizer's state.

        Nothing else says which stage had a layer, where that state is kept by position.
        """
        modules = [self._named(number, str(number)) for number in self.layers]
        buffers = {name for states in self.stages for name in states.buffers}
        sizes = [_elements(own, buffers) for own in modules]
        ends, borders = (
            list(accumulate(sizes)),
            list(accumulate(map(trained_elements, self.stages))),
        )
        if len(self.stages) == 1 or not sizes:
            borders = ends[-1:]
        elif borders[-1] > ends[-1]:
            self.warnings.append(
                f"The optimizers in {self.source_files.source.folder} have more weights than its "
                "layer files. Either a file is missing, or stages share a tied module, which then "
                "has its layer's number for a name: ZeRO 0 does not save its key."
            )
            first = next((at for at, size in enumerate(sizes) if size), 0)
            if borders[-1] - sizes[first] == ends[-1]:  # As if the head were the embedding.
                borders[-1], self.keyless = ends[-1], list(modules[first])
                self.stages[-1].module |= modules[first]
        if ends[-1:] == borders[-1:] and set(borders) <= set(ends):
            for module, end in zip(modules, ends, strict=True):
                self.stages[sum(border < end for border in borders)].module |= module

    def without_second_use(self, first: Gathered, last: Gathered) -> Gathered:
        """Take `keyless` out of the last stage, once its equal state has shown it to be tied."""
        reader = self.source_files.source.reader
        for key in (key for key in last.slots if key[0] in self.keyless and key in first.slots):
            if distance(first.slots[key][0], last.slots[key][0], reader):
                file = self._file(max(self.layers) + 1)
                reason = (
                    f"The last stage trains a weight that is in no file. {file} may be missing."
                )
                self.source_files.damage(file, reason)
        for name in self.keyless:
            self.stages[-1].module.pop(name)
        return last._replace(
            masters={name: own for name, own in last.masters.items() if name not in self.keyless},
            slots={key: own for key, own in last.slots.items() if key[0] not in self.keyless},
        )

    def state_dict(self, gathered: Sequence[Gathered]) -> Module:
        """Name the tensors as the live module does. `gathered` has the masters of each stage."""
        masters = [(n, tensor) for own in gathered for n, (tensor, _) in own.masters.items()]
        buffers = [(name, None) for states in self.stages for name in sorted(states.buffers)]
        tied, own_layers = _sort_by_module([*masters, *buffers])
        for number in sorted(own_layers - self.layers.keys()):
            self._read(number)  # This reports that it is missing.
        found: Module = {}
        for number in self.layers:
            keys = () if number in own_layers else (k for k in tied if self._is(number, tied[k]))
            found = self._named(number, next(iter(keys), str(number))) | found
        self._warn_of_unsaved(tied.keys() - {module_of(name)[0] for name in found})
        return found

    def with_shapes(self, gathered: Gathered, module: Module) -> Gathered:
        """Give flat masters and their state the shapes of the weights."""
        shapes: dict[str, Shape] = {}
        for name, (master, _) in gathered.masters.items():
            if name in module and module[name][0].box.volume == master.box.volume:
                shapes[name] = module[name][0].shape
            else:
                self.source_files.damage("shapes", self._why_no_shapes(), name)
        return gathered._replace(
            masters={name: _shaped(own, name, shapes) for name, own in gathered.masters.items()},
            slots={key: _shaped(own, key[0], shapes) for key, own in gathered.slots.items()},
        )

    def _why_no_shapes(self) -> str:
        hole = next(number for number in count() if number not in self.layers)
        return (
            f"{self.source_files.source.folder} has the shapes of its weights only in layer files, "
            f"and some are in none. {self._file(hole)} or a later one may be missing."
        )

    def _file(self, number: int) -> str:
        return f"layer_{number:02d}{self._ending}-model_states.pt"

    def _read(self, number: int) -> dict[str, Node]:
        state = self.source_files.parsed(self._file(number), load_dict)
        self.source_files.note_unreadable(state, f"{number}.")
        return tensors_in(state)

    def _named(self, number: int, module: str) -> Module:
        file = self._file(number)
        return {f"{module}.{name}": (own, file) for name, own in self.layers[number].items()}

    def _is(self, number: int, tied: _Tied) -> bool:
        """Whether a file holds this tied module. Only names, sizes and values can tell."""
        layer, reader = self.layers[number], self.source_files.source.reader
        return tied.keys() <= layer.keys() and all(
            any(rounds_to(master, layer[name], reader) for master in masters)
            for name, masters in tied.items()
            if masters
        )

    def _warn_of_unsaved(self, modules: Iterable[str]) -> None:
        self.warnings += (
            f"No layer file holds {module}, so it has its trained weights, but no frozen ones and "
            "no buffers. DeepSpeed saves no file for a layer that has a forward_fn."
            for module in sorted(modules)
        )


def _elements(module: Module, buffers: Collection[str]) -> int:
    return sum(tensor.box.volume for name, (tensor, _) in module.items() if name not in buffers)


def _sort_by_module(named: Iterable[tuple[str, Node | None]]) -> tuple[dict[str, _Tied], set[int]]:
    """Give the tied modules, and the numbers of the other layers."""
    tied: dict[str, _Tied] = {}
    numbers = set()
    for name, master in named:
        module, inner = module_of(name)
        if module.startswith(TIED):
            copies = tied.setdefault(module, {}).setdefault(inner, [])
            copies += [master] if master else []
        elif module:
            numbers.add(int(module))
    return tied, numbers


def _shaped(flat: Sharded, name: str, shapes: Mapping[str, Shape]) -> Sharded:
    tensor, shards = flat
    shape = shapes.get(name, tensor.shape)
    return ops.reshape(tensor, shape), [shard._replace(box=Box.whole(shape)) for shard in shards]
