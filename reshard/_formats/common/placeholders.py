"""Telling weights from what a sharded model has in their place while it is not gathered."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reshard._core.checkpoint import Entry
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import some_of
from reshard._core.graph import Node

_FLAT_BUFFER = Regex(r"(.*\.)?(_?flat_param(_\d+)?|ds_tensor|_fsdp_shard.*)")
_LEARNED = Regex(
    r"(.*\.)?(q?weight(\d|_[gv]|_orig|_[ih]h(_l\d+)?)?|\w*(proj|fc\d|linear)_weight|\w+_proj|kernel"
    r"|w(\d+|[qkvo])|w_[a-z\d]+|\w*embed(ding)?s?|lora_\w+(\.\w+)?|A_log|soft_prompt)",
    re.IGNORECASE,
)
_MEANT_EMPTY = Regex(
    r".*(dummy|empty|placeholder|_extra_state|observer|fake_quant|activation_post_process).*"
    r"|(.*[._])?(loss\w*|criterion)\.\w+"
    r"|.*(g_idx\w*|zero_point|workspace|(min|max)_vals?|cache\w*)",
    re.IGNORECASE,
)
_BUFFER = Regex(r".*(inv_freq|position_ids|mask|running_(mean|var)|num_batches_tracked)")
_MATRIX = Regex(
    r"(.*\.)?(\w*proj(ection)?|embed_tokens|(word|tok|position)_embeddings|embed_(in|out)|w[tp]e"
    r"|lm_head|fc\d?|dense\w*|linear_?\w*|conv\d?|c_attn|c_fc|query|key|value|qkv|query_key_value"
    r"|w[123qkvo]|to_[qkv]|lora_(A|B|up|down)(\.\w+)?|shared|embeddings|conv_(in|out))\.weight"
)
NORM = Regex(r"(.*\.)?(\w*norm\w*|(\w+_)?[lbg]n(\d|_\w+)?)\.(weight|bias)", re.IGNORECASE)

_SAYS_LITTLE = Regex(r"(.*\.)?((?!\w*(emb|head|lora))\w+\.weight|\w*embed(ding)?s?)")
_LONGEST_TOY = 16
"""Toy models have short vectors under any name. No rank's share of a real matrix is as short."""

_Tensors = Mapping[str, Node]


class Placeholders(NamedTuple):
    names: list[str]
    """The tensors that are not, or may not be, what their names say."""
    finding: str
    """What they are, and the likely cause, to follow "PATH has"."""
    remedy: str
    """How the trainer saves the real ones."""
    is_sure: bool = True
    """Whether more than one name shows it. Otherwise the tensor may be really empty."""


def placeholders_among(entries: Iterable[Entry], has_config: bool = False) -> Placeholders | None:
    tensors = {entry.name: entry.tensor for entry in entries if entry.is_tensor}
    vectors = {name: tensor for name, tensor in tensors.items() if len(tensor.shape) == 1}
    buffers = list(filter(_FLAT_BUFFER.fullmatch, vectors))
    empty = _emptied(vectors, tensors)
    if buffers:
        return Placeholders(
            list(dict.fromkeys([*buffers, *empty])),
            f"flat buffers of FSDP or ZeRO in the place of weights ({some_of(buffers)}), as a "
            "local state dict does. The names and shapes of the parameters in them are lacking",
            "Load it into the same wrapped model, and save a FULL_STATE_DICT or a "
            "SHARDED_STATE_DICT.",
        )
    if shown := _pieces(vectors, has_config, has_placeholders=bool(empty)):
        # The rank's share may also begin or end within a norm or a bias.
        doubtful = [name for name, tensor in vectors.items() if tensor.dtype in CASTABLE]
        shapes = (f"{name} {list(vectors[name].shape)}" for name in dict.fromkeys(shown + empty))
        return Placeholders(
            [name for name in doubtful if not _MEANT_EMPTY.fullmatch(name)],
            f"one rank's flat pieces in the place of weights ({some_of(shapes)}). It was likely "
            "saved under FSDP or ZeRO-3 without gathering them",
            "Save again with FSDP's FULL_STATE_DICT, or with accelerator.get_state_dict(model) on "
            "all ranks.",
        )
    if not empty:
        return None
    return Placeholders(
        empty,
        f"empty placeholders of shape [0] in the place of weights ({some_of(empty)}). It was "
        "likely saved under DeepSpeed ZeRO-3, or FSDP, without gathering them",
        "The real weights may be in that run's global_stepN folder: pass that, or save again with "
        "stage3_gather_16bit_weights_on_model_save.",
        is_sure=has_config or not _may_be_really_empty(empty, tensors),
    )


def _pieces(vectors: _Tensors, has_config: bool, has_placeholders: bool) -> list[str]:
    """List the vectors that show a rank's flat share."""
    flat = _flattened(vectors, has_config)
    if has_placeholders:
        return flat or _matrices_in(vectors)
    is_any_empty = any(tensor.shape == (0,) for tensor in vectors.values())
    is_any_long = any(vectors[name].shape[0] > _LONGEST_TOY for name in flat)
    return flat if has_config or is_any_empty or is_any_long else []


def _may_be_really_empty(empty: list[str], tensors: _Tensors) -> bool:
    """Whether it is one tensor among whole ones, and neither its name nor a bias shows a layer."""
    name = empty[0]
    is_layer = _MATRIX.fullmatch(name) or f"{name.removesuffix('.weight')}.bias" in tensors
    return len(empty) == 1 < len(tensors) and not is_layer and bool(_SAYS_LITTLE.fullmatch(name))


def _emptied(vectors: _Tensors, tensors: _Tensors) -> list[str]:
    """List the tensors of shape [0], if any of them is surely a parameter.

    A bias is no proof: libraries keep an empty one for none, and ZeRO-3 empties large ones first.
    """
    empty = [name for name, tensor in vectors.items() if tensor.shape == (0,)]
    if not empty:
        return []
    has_no_width = any(len(t.shape) > 1 and 0 in t.shape for t in tensors.values())
    suspects = [
        name
        for name in empty
        if _may_be_parameter(name, tensors) and not (has_no_width and NORM.fullmatch(name))
    ]
    is_all = len(suspects) > 1 and all(map(_BUFFER.fullmatch, tensors.keys() - empty))
    return suspects if is_all or any(map(_LEARNED.fullmatch, suspects)) else []


def _may_be_parameter(name: str, tensors: _Tensors) -> bool:
    may_be_learned = tensors[name].dtype in CASTABLE or name.endswith(".weight")
    is_meant = _MEANT_EMPTY.fullmatch(name) or _is_of_empty_module(name, tensors)
    return may_be_learned and not is_meant


def _is_of_empty_module(name: str, tensors: _Tensors) -> bool:
    """Whether its module was pruned to nothing. Sharding empties no buffer, and leaves no axes."""
    module = name[: name.rfind(".") + 1]
    weight, mean = tensors.get(f"{module}weight"), tensors.get(f"{module}running_mean")
    is_empty_matrix = weight is not None and len(weight.shape) > 1 and 0 in weight.shape
    return is_empty_matrix or (mean is not None and mean.shape == (0,))


def _matrices_in(vectors: _Tensors) -> list[str]:
    return [
        name
        for name, tensor in vectors.items()
        if tensor.shape[0] and tensor.dtype in CASTABLE
        if _MATRIX.fullmatch(name) and not _may_be_norm(name, vectors)
    ]


def _may_be_norm(name: str, vectors: _Tensors) -> bool:
    """Whether it is named so, or lies in one, or has a bias of its own length."""
    module = name.removesuffix(".weight")
    bias = vectors.get(f"{module}.bias")
    if NORM.fullmatch(name) or NORM.fullmatch(f"{module.rpartition('.')[0]}.weight"):
        return True
    return bias is not None and bias.shape == vectors[name].shape != (1,)


def _flattened(vectors: _Tensors, has_config: bool) -> list[str]:
    """List the weights that cannot have one axis, if there are enough to rule out an odd name."""
    matrices = _matrices_in(vectors)
    if len(matrices) > (0 if has_config else 1):
        return matrices
    # Where a weight really has one axis, its bias has the same length, or is one number.
    biases = {
        name: bias.shape[0]
        for name, weight in vectors.items()
        if name.endswith(".weight") and weight.dtype in CASTABLE and weight.shape[0] > 1
        if (bias := vectors.get(name.removesuffix("weight") + "bias")) is not None
        if bias.shape not in (weight.shape, (1,)) and not NORM.fullmatch(name)
    }
    has_several = sum(name.endswith(".weight") for name in vectors) > 1
    is_sure = has_several or 0 in biases.values() or not biases.keys().isdisjoint(matrices)
    return list(biases) if is_sure else []
