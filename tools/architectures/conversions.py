"""transformers' conversions between a file's names and a live model's, in both directions."""

import re

from transformers import conversion_mapping
from transformers import core_model_loading as loading

from tools.architectures.encoding import Json

_NUMBER = r"(?P<number>\\d+)\\."
_LITERAL_NUMBER = re.compile(r"(?<![A-Za-z_\d])\d|\\d(?!\+)")


def conversion_entries() -> dict[str, Json]:
    """Give the rules of each class and model type. Equal lists stand once."""
    found: dict[str, Json] = {}
    for key, transforms in conversion_mapping._build_checkpoint_conversion_mapping().items():
        rules = [_rule(transform) for transform in transforms]
        found[key] = next((other for other, own in found.items() if own == rules), rules)
    return found


def _rule(transform: loading.WeightTransform) -> Json:
    rule = {"load": _with_hints(_direction(transform))}
    # A model that was built from its config saves without undoing these.
    if not isinstance(transform, loading.PrefixChange | loading.LayerPairCollapse):
        rule["save"] = _with_hints(_direction(transform.reverse_transform()))
    return rule


def _with_hints(direction: Json) -> Json:
    """Add what lets a job skip work: a text that each match has, and whether numbers matter."""
    words = []
    for pattern in direction["from"]:
        parts = re._parser.parse(pattern)
        letters = "".join(chr(own) if kind is re._parser.LITERAL else "\0" for kind, own in parts)
        words.append(max(letters.split("\0"), key=len))
    is_literal = any(_LITERAL_NUMBER.search(pattern) for pattern in direction["from"])
    by_number = is_literal or "shift" in direction or "pairs" in direction
    return direction | {"words": words} | ({"by_number": True} if by_number else {})


def _direction(transform: loading.WeightTransform) -> Json:
    if isinstance(transform, loading.LayerPairCollapse):
        return {"from": [transform.pattern.pattern], "to": [], "pairs": _pairs(transform)}
    star = _NUMBER if isinstance(transform, loading.WeightConverter) else r".*\\."
    patterns = [_regex(pattern, star) for pattern in transform.source_patterns]
    found = {"from": patterns, "to": transform.target_patterns}
    match transform:
        case loading.WeightConverter():
            found["steps"] = [_step(step, transform) for step in transform.operations]
        case loading.GroupWeightRename():
            found["together"] = True
        case loading.Inkling2IndexOffsetWeightRename():
            found["shift"] = transform.offset
        case _ if type(transform) not in (loading.WeightRenaming, loading.PrefixChange):
            found["steps"] = [["unknown", type(transform).__name__]]
    return found


def _regex(pattern: str, star: str) -> str:
    """Give a pattern as it is searched for: `*.` becomes `star`, and its last word must end."""
    regex = re.sub(r"\*\.", star, pattern)
    return regex + r"(?!\w)" if re.search(r"[a-zA-Z0-9]$", regex) else regex


def _pairs(transform: loading.LayerPairCollapse) -> dict[str, list[str]]:
    """Ask what each module of the first two stored blocks is called in the layer they become."""
    modules = re.findall(r"\((\w+(?:\|\w+)+)\)", transform.pattern.pattern)[0].split("|")
    return {
        module: [
            re.sub(r"\d+", r"\\1", transform.rename_source_key(f"layers.{at}.{module}")[0], count=1)
            for at in range(2)
        ]
        for module in modules
    }


def _step(step: loading.ConversionOps, owner: loading.WeightConverter) -> Json:
    """Name an operation as reshard/_architectures/operations.py does."""
    match step:
        case loading.MergeModulelist():
            return ["stack", step.dim]
        case loading.SplitModulelist():
            return ["unstack", step.dim]
        case loading.Concatenate():
            return ["join", step.dim]
        case loading.Chunk():
            return ["chunk", step.dim, step.num_shards_attribute]
        case loading.Split():
            return ["split", step.dim]
        case loading.Transpose():
            return ["transpose", step.dim0, step.dim1, step.check_dims]
        case loading.Interleave():
            return ["interleave", step.dim, step.inverse]
        case loading.PermuteForRope():
            patterns = max(owner.source_patterns, owner.target_patterns, key=len)
            names = step.permute_layer_names or [""]
            turned = [any(name in pattern for name in names) for pattern in patterns]
            return ["rotary", step.subconfig_key, turned, step.inverse]
        case loading.ErnieFuseAndSplitTextVisionExperts():
            return ["deal", step.stack_dim, step.concat_dim]
        case loading.ErnieSplitAndDecoupleTextVisionExperts():
            return ["gather", step.stack_dim, step.concat_dim]
        case loading.Inkling2LoopMergeMessageQueries():
            return ["unnest" if step.inverse else "nest"]
        case loading.Inkling2UnpadVocab():
            return ["rows", "vocab_size" if step.inverse else "unpadded_vocab_size"]
        case loading.Inkling2LoopDequantizeExperts():
            return ["dequantize"]
    return ["unknown", type(step).__name__]
