"""--quantize fp8: choosing the layers, and a config that lists the others for every loader.

A loader takes each linear layer for a quantized one, unless the config lists it.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from reshard._core import toml
from reshard._core.arithmetic.quantizing import BLOCK, Findings, in_fp8
from reshard._core.backports import StrEnum
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import some_of
from reshard._core.grouping import group_by
from reshard._edits.quantization import fp8_scales_of

_EXPERTS = Regex(r".*?\.experts(?=\.)")
_DOT = Regex(r"\.")
_IN_A_STACK = Regex(r"\.\d+\.")
_NUMBER = Regex(r"(?<=\.)\d+(?=\.|$)")


class Plain(StrEnum):
    """Why a layer is not quantized."""

    USUAL = "they are embeddings or routers, or lie outside the numbered layers"
    TOWER = "they lie beside the language model"
    SPARED = "--keep-dtype names them"
    SIZE = f"loaders get blocks wrong that are not {BLOCK} x {BLOCK}"
    NO_LAYER = "transformers has no FP8 layer for them"
    IN_SERVERS = "vLLM has no FP8 layer for them"
    PACKING = "transformers would not apply scales to them as they are stored"
    UNKNOWN = "nothing tells that they are linear layers"
    FUSED = "vLLM fuses them with a layer that stays"
    CAUGHT = "loaders take the name of a layer that stays for theirs too"


class Layer(NamedTuple):
    """A module that a loader quantizes as a whole, or not at all."""

    name: str
    """Its name in the live model."""
    weights: Mapping[str, Shape]
    """Its stored matrices, or stacks of them."""
    why_plain: Plain | None = None
    may_be_fused: bool = True

    @property
    def names(self) -> list[str]:
        """What loaders call it: transformers goes by the live name, and vLLM by the stored one."""
        return list(dict.fromkeys([*map(layer_of, self.weights), self.name]))


@cache
def known() -> dict[str, Any]:
    return toml.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def layer_of(weight: str) -> str:
    """Name the module of a weight. A block's experts are one, and a bare parameter is its own."""
    experts = _EXPERTS.match(weight)
    return experts[0] if experts else weight.removesuffix(".weight")


def plain_by_name(layer: str) -> Plain | None:
    """Say why a linear layer stays, if its name tells."""
    if _has_word(layer, "towers"):
        return Plain.TOWER
    if not _IN_A_STACK.search(layer) or _has_word(layer, "routers"):
        return Plain.USUAL
    return Plain.IN_SERVERS if _has_word(layer, "plain_in_servers") else None


def _has_word(name: str, kind: str) -> bool:
    return any(re.fullmatch(known()[kind], word) for word in name.split("."))


def layers_by_name(shapes: Mapping[str, Shape], has_config: bool) -> list[Layer]:
    """Take the matrices with the usual names for linear layers.

    With no config to list the others in, take those too, unless they are named as embeddings are.
    """

    def is_usual(name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        if leaf != "weight" or len(shapes[name]) != 2:
            return False
        word = module.rpartition(".")[2]
        return _has_word(word, "usual_layers") if has_config else not _has_word(word, "tables")

    layers = []
    for layer, names in group_by((n for n in shapes if len(shapes[n]) > 1), layer_of).items():
        why = plain_by_name(layer) or (None if all(map(is_usual, names)) else Plain.UNKNOWN)
        layers.append(Layer(layer, {name: shapes[name] for name in names}, why))
    # A tied head is not stored, and a loader would quantize it too.
    return layers if "lm_head.weight" in shapes else [*layers, Layer("lm_head", {}, Plain.USUAL)]


def has_whole_blocks(layer: Layer) -> bool:
    """Whether every loader gets its blocks right.

    Where transformers dequantizes, it takes the blocks of a matrix to be of one size. vLLM cannot
    fuse a partial block of rows with the next part, or multiply by a partial one of columns.
    """
    return all(n and n % BLOCK == 0 for shape in _matrices(layer) for n in shape)


def has_values(layer: Layer) -> bool:
    return all(map(all, layer.weights.values()))


def has_even_blocks(layer: Layer) -> bool:
    """Whether transformers gets them right. It fuses experts along their inner side."""
    is_small = all(n and (n < BLOCK or n % BLOCK == 0) for own in _matrices(layer) for n in own)
    if not layer.name.endswith(".experts"):
        return is_small
    inner = (own[-1] for name, own in layer.weights.items() if _has_word(name, "last_of_experts"))
    return is_small and any(length % BLOCK == 0 for length in inner)


def _matrices(layer: Layer) -> Iterator[Shape]:
    return (shape[-2:] for shape in layer.weights.values())


def with_experts(layers: Iterable[Layer]) -> list[Layer]:
    """Let the experts be quantized that would stay only for transformers' sake."""
    return [
        layer._replace(why_plain=None)
        if layer.name.endswith(".experts") and layer.why_plain in (Plain.NO_LAYER, Plain.PACKING)
        else layer
        for layer in layers
    ]


def decided(
    layers: Iterable[Layer], spared: Collection[str], fits: Callable[[Layer], bool]
) -> list[Layer]:
    """Give a reason to each layer that must stay, also for the sake of another."""

    def why_plain(layer: Layer) -> Plain | None:
        if any(name in spared for name in layer.weights):
            return Plain.SPARED
        return None if fits(layer) else Plain.SIZE

    result = [layer._replace(why_plain=layer.why_plain or why_plain(layer)) for layer in layers]
    while more := _tied_to_plain(result):
        result = [own._replace(why_plain=more.get(own.name, own.why_plain)) for own in result]
    return result


def _tied_to_plain(layers: Sequence[Layer]) -> dict[str, Plain]:
    listed = plain_modules(layers)
    fused = {name for whole, parts in _fused(layers) if whole in listed for name in (whole, *parts)}
    # transformers takes an entry for a pattern of how a name starts, and for how it ends.
    starts = re.compile("|".join(rf"{re.escape(n)}(\.|$)" for n in listed) or "(?!)")
    ends, found = tuple(listed), {}
    for layer in (own for own in layers if own.why_plain is None):
        if not fused.isdisjoint(layer.names):
            found[layer.name] = Plain.FUSED
        elif starts.match(layer.name) or layer.name.endswith(ends):
            found[layer.name] = Plain.CAUGHT
    return found


def _fused(layers: Sequence[Layer]) -> Iterator[tuple[str, list[str]]]:
    """Yield the name of each layer that a server makes of several, with theirs."""
    names = {name for layer in layers if layer.may_be_fused for name in layer.names}
    for parent in sorted({name.rpartition(".")[0] for name in names}):
        for group in known()["fused"]:
            whole, *parts = (f"{parent}.{word}" for word in group)
            if len(present := [name for name in parts if name in names]) > 1:
                yield whole, present


def plain_modules(layers: Sequence[Layer]) -> dict[str, None]:
    """List the layers that stay, under each name that a loader may have for them."""
    names = {name for layer in layers for name in layer.names}
    around = {name[: dot.start()] for name in names for dot in _DOT.finditer(name)}
    # No server has a linear layer around others, and transformers would take it for all of them.
    plain = {
        name: None
        for layer in layers
        for name in (_entries_for(layer) if layer.why_plain else ())
        if name == layer.name or name not in around
    }
    return plain | {whole: None for whole, parts in _fused(layers) if plain.keys() & parts}


def _entries_for(layer: Layer) -> list[str]:
    stored = layer.names[0]
    aliases = (re.sub(pattern, new, stored) for pattern, new in known()["aliases"])
    # transformers renames the entries, and might make a weight's name of these two.
    is_renamed_parameter = stored in layer.weights and stored != layer.name
    return [*layer.names, *aliases, *([re.escape(layer.name)] if is_renamed_parameter else [])]


def quantize(checkpoint: Checkpoint, layers: Sequence[Layer]) -> Checkpoint:
    """Put the layers that have no reason to stay in FP8, and say so in the config."""
    chosen = {name for layer in layers if layer.why_plain is None for name in layer.weights}
    result = with_fp8(checkpoint, chosen)
    if (config := result.config) is not None:
        plain = list(plain_modules(layers))
        settings = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": plain,
            "ignored_layers": plain,  # SGLang and older releases of vLLM know only this key.
        }
        values = {**config.values, "quantization_config": settings}
        result = result.with_model(config=config._replace(values=values, edited=True))
    return result.note(f"Quantized {len(chosen):,} weights to FP8, in blocks of {BLOCK} x {BLOCK}")


def with_fp8(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Put codes in the place of these weights, and scales beside them."""
    findings, entries, made_of = Findings(), list[Entry](), dict[str, tuple[str]]()
    for entry in checkpoint.entries.values():
        if entry.name not in names:
            entries.append(entry)
            continue
        codes, scales = in_fp8(entry.name, entry.tensor, findings)
        beside = Entry(fp8_scales_of(entry.name)[0], Kind.WEIGHT, scales)
        made_of |= dict.fromkeys((entry.name, beside.name), (entry.name,))
        entries += entry._replace(content=codes), beside
    return checkpoint.derived(entries, made_of)


def stays_mostly_plain(layers: Iterable[Layer]) -> bool:
    """Whether the loaders' limits keep more of the layers plain than is quantized."""
    sizes = Counter[Plain | None]()
    for layer in layers:
        sizes[layer.why_plain] += sum(map(prod, layer.weights.values()))
    meant = None, Plain.USUAL, Plain.TOWER, Plain.SPARED
    return sum(size for why, size in sizes.items() if why not in meant) > sizes[None]


def notes_on_plain(layers: Iterable[Layer]) -> Iterator[str]:
    stored = (layer for layer in layers if layer.why_plain and layer.weights)
    for why, own in group_by(stored, lambda layer: layer.why_plain).items():
        patterns = dict.fromkeys(_NUMBER.sub("*", layer.names[0]) for layer in own)
        yield f"Not quantized, since {why}: {some_of(patterns, 6)}"
