"""Finding each quantized weight with its companions, without which its values mean nothing.

A module is quantized if it has codes: FP8 values, or integers in a weight's place. All its other
tensors but the biases are then companions. `quantization.toml` has what dtypes cannot tell.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from reshard._containers.json_files import nested_items
from reshard._core import toml
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE, UINT8, DType, needs_scale
from reshard._core.job_caches import job_cache

PACKED_SUFFIXES = ("qweight", "qzeros", "scales", "g_idx")
SCALES = ("weight_scale_inv", "weight_scale", "input_scale")
"""The companions that can follow a weight which is fused or split."""
SETTINGS_KEYS = ("quantization_config", "compression_config")

OF_ACTIVATIONS = Regex(
    r"(weight_)?(input|output|activation)_(scale(_ub)?|zero_point|global_scale)|scale_input"
)
"""The roles that quantize what goes through a module, and not its weight."""

_WEIGHT, _FP8 = "weight", "FP8"
_OF_CACHE = (".k_scale", ".v_scale", ".kv_scale")
_SURE_SCALE = Regex(r".*((weight|input|activation)_(global_)?scale(_inv|_2|_ub)?|\._amax)")
_SCALE_IF_QUANTIZED = Regex(
    r".*[._](scales|zero_point|(q|k|v|kv|prob|output)_scale|qscale_act|quantizer\._?scale)"
)
"""A plain model may have these too: `k_scale` is also the gain of a norm of the keys."""
_SCALE_IF_FP8 = Regex(r".*[._]scales?(_inv)?")
_OF_QUANTIZED = Regex(
    r"(?P<module>.*\.)?(qweight|qzeros|scales?|g_idx|SCB|(weight|input|activation|output)[_.].+)"
    r"|(?P<whole>.*?)_(blocks|scales|(input_|activation_|weight_)?scale(_inv|_2)?)"
)
_DOTTED_LEAF = Regex(
    r"(?:^|\.)((?:weight|(?:weight|input|output|bias)_quantizer)\..+"
    r"|\w+_weight\.(?:blocks|scales)"
    r"|\w+\.(?:absmax|quant_map|nested_\w+|quant_state\.\w+|_data(?:\._data)?|_scale|_shift))$"
)
"""A name within a module that has dots, as if the weight or its quantizer were a module too."""
_AROUND_STEM = Regex(r"_(\w+)_qdata|(\w+?)(?:_blocks|_packed|\..+)?")
_NO_CODES = Regex(
    r"bias|mask|causal|tri[lu]$|(^|_)pos(ition|_|$)|bucket|index|ids$|count|usage|label|rng|_state"
    r"|scale|zero|shape|format|g_idx"
)
_LIKE_CODES = Regex(r"(?i)weight|kernel|quant|packed|codes|(^|_)(q|wq?(\d|_|$)|u?int\d?$)")
_OF_SCALES = Regex(r"(?<!logit_)(?<!layer_)scale|zero|absmax|codebook")
_PLAIN_BIAS = Regex(r"(?<!^weight_)(?<!^q_)(?<!^quant_)bias$")
"""The others are offsets of the codes."""
_OF_CODEBOOKS = Regex(r"(.+\.)(\w*centroids|codebook\w*|meta|\w+_(?:input|output))\.")
"""A packed layer's own modules, which hold its codebooks, scales or rotations."""


class Method(NamedTuple):
    """A way to store a quantized weight."""

    title: str = "a quantizer"
    signs: Collection[str] = ()
    excluded_by: Collection[str] = ()
    """Roles that show another method with the same signs."""
    is_named_by_config: bool = False
    """Whether several methods have its roles, so that a config's `quant_method` says more."""
    fixes_dtype: bool = False
    """Whether its kernels compute in a dtype of their own, so that --dtype is refused."""
    fixes_models_dtype: bool = False
    """Whether its layers also take no input in another, so that the rest cannot be cast either."""
    unpacks_to: str | None = None
    """The one dtype in which its layers take input, whatever the model's."""
    can_be_cut: bool = False
    """Whether the same share of the codes and of each companion is a quantized weight again."""
    has_own_loader: bool = False
    """Whether its library loads it with no `quantization_config`."""


class QuantizedWeight(NamedTuple):
    name: str
    """The name that the plain weight would have. No stored tensor need have it."""
    method: Method
    codes: str
    """The name of the tensor that holds the quantized values."""
    dtype: DType
    """That of the codes."""
    companions: tuple[str, ...]
    is_packed: bool
    """False if the codes have the weight's name and shape, and only `SCALES` beside them."""
    decoder: str = ""
    """The module of `dequantizing` that makes it plain. Empty if --dequantize does not know it."""

    @property
    def parts(self) -> tuple[str, ...]:
        return self.codes, *self.companions

    @property
    def roles(self) -> list[str]:
        return [self.role_of(name) for name in self.parts]

    def role_of(self, part: str) -> str:
        """Give a part's name within its module, as if the weight were called `weight`."""
        return renamed_part(part, self.name, _WEIGHT)

    @property
    def is_plain(self) -> bool:
        """Whether it is stored as it was, with the scales by which it is yet to be quantized."""
        return self.dtype in CASTABLE and self.codes == self.name and not self.method.fixes_dtype

    @property
    def is_fp8(self) -> bool:
        """Whether its codes are FP8 values under its own name, with scales."""
        is_plain = self.codes == self.name and self.dtype.name.startswith("float8")
        return is_plain and any(name in self.companions for name in fp8_scales_of(self.name))

    def __str__(self) -> str:
        """Start a refusal."""
        title, verb = self.method.title, "packed" if self.is_packed else "quantized"
        how = {_FP8: _FP8, Method().title: "quantized"}.get(title, f"{verb} by {title}")
        return f"{self.codes} is {how}"


class _Stored(NamedTuple):
    dtype: DType
    axes: int


_Module = Mapping[str, _Stored]
"""A module's tensors, by their names within it."""


@cache
def known() -> dict[str, Any]:
    return toml.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def quantized_weights(checkpoint: Checkpoint) -> Mapping[str, QuantizedWeight]:
    """Find the quantized weights, by the names that they would have as plain ones."""
    weights = checkpoint.of_kind(Kind.WEIGHT)
    signs = (".absmax", *known()["paired_codes"], *known()["scales"])
    if all(w.tensor.dtype in CASTABLE and not w.name.endswith(signs) for w in weights):
        return {}
    stored = tuple((w.name, w.tensor.dtype, len(w.tensor.shape)) for w in weights)
    return _find(stored, stated_method(checkpoint))


def quantized_parts(checkpoint: Checkpoint) -> dict[str, QuantizedWeight]:
    """Give the quantized weight that each stored tensor is a part of, if it is one."""
    return {name: own for own in quantized_weights(checkpoint).values() for name in own.parts}


def packed_weights(checkpoint: Checkpoint) -> dict[str, QuantizedWeight]:
    """Find the weights in a quantization kernel's own packing, which can only move whole."""
    return {name: own for name, own in quantized_weights(checkpoint).items() if own.is_packed}


def scale_tensors(checkpoint: Checkpoint) -> set[str]:
    """Name the scales of a quantized model, also those that belong to no weight."""
    weights = checkpoint.of_kind(Kind.WEIGHT)
    patterns = [_SURE_SCALE]
    if any(needs_scale(entry.tensor.dtype) for entry in weights):
        patterns += _SCALE_IF_QUANTIZED, _SCALE_IF_FP8
    elif stated_method(checkpoint) is not None or quantized_weights(checkpoint):
        patterns.append(_SCALE_IF_QUANTIZED)
    return {
        name
        for name, *_ in weights
        if "scale" in name or name.endswith(("_amax", "zero_point"))
        if any(pattern.fullmatch(name) for pattern in patterns)
        or (name.endswith(_OF_CACHE) and checkpoint.entries[name].tensor.box.volume == 1)
    }


def fp8_scales_of(name: str) -> list[str]:
    """List the names that the scales of an FP8 weight may have."""
    module = name.removesuffix(_WEIGHT)
    beside = [f"{module}scale", f"{module}scale_weight"] if module != name else []
    return [f"{name}_scale_inv", f"{name}_scale", *beside]


def owner_of(name: str) -> str | None:
    """Name the weight that a tensor would belong to, going by nothing but its name."""
    found = _OF_QUANTIZED.fullmatch(name)
    return found and (found["whole"] or f"{found['module'] or ''}{_WEIGHT}")


def module_of(name: str) -> str:
    """Name the module that holds a part, with the last dot."""
    return _split(name)[0]


def renamed_part(part: str, old: str, new: str) -> str:
    """Give the name of a part of the quantized weight `old`, once that is called `new`."""
    (module, stem), (new_module, new_stem) = _split(old), _split(new)
    return new_module + part.removeprefix(module).replace(stem, new_stem, 1)


def stated_method(checkpoint: Checkpoint) -> str | None:
    """Give the config's `quant_method`, which may be empty. None if it states no quantization."""
    for settings in stated_settings(checkpoint):
        return str(settings.get("quant_method", ""))[:40] if isinstance(settings, dict) else ""
    return None


def stated_settings(checkpoint: Checkpoint) -> list[Any]:
    """List the settings of a quantizer, in any part of the config."""
    values = checkpoint.config.values if checkpoint.config else {}
    return [own for key, own in nested_items(values) if key in SETTINGS_KEYS and own]


def without_quantization(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give a config's values without the settings of a quantizer, in any of its parts."""
    return {
        key: without_quantization(own) if isinstance(own, dict) else own
        for key, own in values.items()
        if key not in (*SETTINGS_KEYS, "_pre_quantization_dtype")
    }


@job_cache(maxsize=4)
def _find(
    stored: tuple[tuple[str, DType, int], ...], stated: str | None
) -> dict[str, QuantizedWeight]:
    modules: dict[str, dict[str, _Stored]] = {}
    for name, dtype, axes in stored:
        module, leaf = _split(name)
        modules.setdefault(module, {})[leaf] = _Stored(dtype, axes)
    # Thousands of experts have the same tensors.
    describe = cache(lambda leaves, is_root: list(_weights_in(dict(leaves), is_root, stated)))
    found = {
        module + own.name: own._replace(
            name=module + own.name,
            codes=module + own.codes,
            companions=tuple(module + leaf for leaf in own.companions),
        )
        for module, leaves in modules.items()
        for own in describe(tuple(leaves.items()), not module)
    }
    for module, leaves in modules.items() if found else ():
        inner = module + _WEIGHT not in found and _OF_CODEBOOKS.fullmatch(module)
        if inner and (owner := found.get(inner[1] + _WEIGHT)) and owner.is_packed:
            more = (module + leaf for leaf in leaves)
            found[owner.name] = owner._replace(companions=(*owner.companions, *more))
    return found


def _split(name: str) -> tuple[str, str]:
    """Split a name into its module's, with the last dot, and the rest."""
    found = None if name.endswith(".weight") else _DOTTED_LEAF.search(name)
    at = found.start(1) if found else name.rfind(".") + 1
    return name[:at], name[at:]


def _weights_in(module: _Module, is_root: bool, stated: str | None) -> Iterator[QuantizedWeight]:
    """Describe the quantized weights of one module, under the names within it."""
    codes: dict[str, str] = {}
    # A listed role or a weight's name says more than the dtype of a companion.
    listed = (*known()["codes"], *known()["paired_codes"], _WEIGHT)
    for leaf in sorted(module, key=lambda own: (own not in listed, _WEIGHT not in own, own)):
        if stem := _stem_of_codes(leaf, module, is_root, stated is not None):
            codes.setdefault(stem, leaf)
    rest = [leaf for leaf in module if leaf not in codes.values() and not _PLAIN_BIAS.search(leaf)]
    for stem in sorted(codes, key=lambda own: (own == _WEIGHT, -len(own))):
        own = [leaf for leaf in rest if _belongs_to(stem, leaf, is_root)]
        rest = [leaf for leaf in rest if leaf not in own]
        if own or codes[stem] in known()["codes"]:
            yield _described(stem, codes[stem], own, module, stated)


def _stem_of_codes(leaf: str, module: _Module, is_root: bool, is_stated: bool) -> str | None:
    """Name the weight whose codes a tensor holds, if it holds any."""
    if listed := _stem_by_role(leaf, module, is_stated):
        return listed
    if not _may_be_codes(leaf, module[leaf]) or not (found := _AROUND_STEM.fullmatch(leaf)):
        return None
    stem = found[1] or found[2]
    if stem == _WEIGHT:
        return stem if leaf == _WEIGHT or _WEIGHT not in module else None
    if _has_own_scales(stem, leaf, module):
        return stem
    is_in_its_place = not is_root and _WEIGHT not in module
    return _WEIGHT if is_in_its_place and _are_unlisted_codes(leaf, module, is_stated) else None


def _stem_by_role(leaf: str, module: _Module, is_stated: bool) -> str | None:
    is_listed = leaf in known()["codes"] and module[leaf].dtype not in CASTABLE
    if is_listed or known()["paired_codes"].get(leaf) in module:
        return _WEIGHT
    has_scale = leaf == _WEIGHT and is_stated and module.keys() & known()["scales"]
    return leaf if has_scale or f"{leaf}.absmax" in module else None


def _may_be_codes(leaf: str, stored: _Stored) -> bool:
    dtype, axes = stored
    is_narrow = dtype not in CASTABLE and dtype.name.startswith(("int", "uint", "float"))
    is_binary = leaf == _WEIGHT and dtype.name == "bool"
    return axes > 0 and (is_narrow or is_binary) and not _NO_CODES.search(leaf)


def _has_own_scales(stem: str, leaf: str, module: _Module) -> bool:
    related = (other for other in module if other != leaf and _is_named_after(stem, other))
    return any(map(_OF_SCALES.search, related))


def _are_unlisted_codes(leaf: str, module: _Module, is_stated: bool) -> bool:
    """Tell codes in a module with no weight from a buffer, such as a table of positions."""
    dtype, axes = module[leaf]
    is_scaled = any(map(_OF_SCALES.search, module))
    if _LIKE_CODES.search(leaf):
        return is_stated or is_scaled or (axes > 1 and dtype.itemsize == 1)
    is_signed_byte = dtype.itemsize == 1 and dtype != UINT8
    return axes > 1 and (is_stated or is_signed_byte or (is_scaled and dtype.itemsize < 8))


def _is_named_after(stem: str, leaf: str) -> bool:
    return leaf.startswith((f"{stem}_", f"{stem}.", f"_{stem}_"))


def _belongs_to(stem: str, leaf: str, is_root: bool) -> bool:
    if stem != _WEIGHT:
        return _is_named_after(stem, leaf)
    return not is_root or _is_named_after(stem, leaf) or owner_of(leaf) == stem


def _described(
    stem: str, codes: str, companions: list[str], module: _Module, stated: str | None
) -> QuantizedWeight:
    roles = [leaf.replace(stem, _WEIGHT, 1) for leaf in (codes, *companions)]
    dtype = module[codes].dtype
    has_own_shape = dtype in CASTABLE or dtype.name.startswith(("float8", "int8"))
    is_packed = codes != stem or not has_own_shape or not set(roles[1:]) <= set(SCALES)
    listed = (Method(**own) for own in known()["methods"])
    fitting = (
        m for m in listed if set(m.signs) & set(roles) and not set(m.excluded_by) & set(roles)
    )
    title = _FP8 if dtype.name.startswith("float8") else stated or Method().title
    method = next(fitting, Method(title, can_be_cut=codes == stem and has_own_shape))
    if stated and method.is_named_by_config:
        method = method._replace(title=stated.upper())
    weight = QuantizedWeight(stem, method, codes, dtype, tuple(companions), is_packed)
    return weight._replace(decoder=_decoder_of(weight, roles, stated))


def _decoder_of(weight: QuantizedWeight, roles: list[str], stated: str | None) -> str:
    if weight.is_fp8:
        return "" if set(roles) & set(known()["not_of_fp8"]) else "fp8"
    companions = {role for role in roles[1:] if not OF_ACTIVATIONS.fullmatch(role)}
    for own in known()["decoders"]:
        is_stated = not stated or stated in own.get("quant_methods", [stated])
        has_codes = roles[0] == own["codes"] and weight.dtype.name in own["dtypes"]
        if is_stated and has_codes and companions <= set(own["companions"]):
            return str(own["module"])
    return ""
