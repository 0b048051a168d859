"""What a checkpoint has beside a model's weights."""

from collections.abc import Mapping
from functools import cached_property

from reshard._architectures.architecture import Architecture
from reshard._core.deferring import Regex

_COMPUTED = Regex(r"(^|\.)(inv_freq|position_ids|cos_cached|sin_cached|masked_bias)$")
_MULTI_TOKEN = Regex(r"(.*\.\d+\.)eh_proj\.weight")
"""By this a layer after the last is a multi-token one. transformers lists them only by number."""
_OF_CACHE = Regex(r"\.(q|k|v|kv|prob)_(scale|zero_point|bmm_quantizer\.\w+)$")


def is_computed(name: str) -> bool:
    return _COMPUTED.search(name) is not None


class Extras:
    def __init__(self, architecture: Architecture, names: Mapping[str, str], prefix: str) -> None:
        """`names`: each stored name that is no weight, with the live name that it would have."""
        self._architecture = architecture
        self.stale: list[str] = []
        """Buffers that older releases saved, and that the model computes."""
        self.passed_over: list[str] = []
        """What transformers knows such a folder to have, such as multi-token layers."""
        self.foreign: dict[str, str] = {}
        self.cache_scales = {n: live for n, live in names.items() if _OF_CACHE.search(n)}
        """Those of `passed_over` that a quantizer gave the attention, with their live names."""
        multi_token = tuple(found[1] for found in map(_MULTI_TOKEN.fullmatch, names) if found)
        for name, live in names.items():
            is_expected = any(map(architecture.may_have, (live, name.removeprefix(prefix))))
            if is_computed(name) or (is_expected and self._is_mask(live)):
                self.stale.append(name)
            elif is_expected or name.startswith(multi_token) or name in self.cache_scales:
                self.passed_over.append(name)
            else:
                self.foreign[name] = live

    def _is_mask(self, name: str) -> bool:
        """Whether a "bias" hangs on a module that has only other modules, as an old mask does."""
        owner, _, last = name.rpartition(".")
        bases = "", f"{self._architecture.base_prefix}."
        return last == "bias" and any(base + owner in self._blocks for base in bases)

    @cached_property
    def _blocks(self) -> set[str]:
        return {name.rsplit(".", 2)[0] for name in self._architecture.weights}
