"""A family with the sizes that a config gives it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from reshard._core.errors import ConversionError
from reshard._core.facts import ModelConfig
from reshard._models.families import FAMILIES, Family
from reshard._models.roles import MODULES

_MOST = 1 << 31
_MOST_REPEATS = 100_000


class Size(NamedTuple):
    length: int | None
    """None if the config does not say."""
    heads: int | None = None
    """How many heads make it up. A head is never cut."""


@dataclass(frozen=True, eq=False)
class Model:
    family: Family
    config: ModelConfig

    def __str__(self) -> str:
        return f"{self.family.title} of {self.config.path or 'the derived config'}"

    def setting(self, *names: str) -> int | None:
        """The first of its names that the config has."""
        for values in (self.config.values, self.family.defaults):
            for name in names:
                if (value := values.get(name)) is None:
                    continue
                if type(value) is not int or not 0 <= value < _MOST:
                    raise ConversionError(
                        f"{self.config.path}: {name} is {value!r:.60}, not a size."
                    )
                return value
        return None

    def required(self, name: str) -> int:
        if not (value := self.setting(name)):
            raise ConversionError(
                f"{self.config.path} lacks {name}. Pass the model's whole config with --config."
            )
        return value

    @cached_property
    def layers(self) -> int:
        return min(self.required("num_hidden_layers"), _MOST_REPEATS)

    @cached_property
    def heads(self) -> int:
        return self.required("num_attention_heads")

    @cached_property
    def kv_heads(self) -> int:
        return self.setting("num_key_value_heads") or self.heads

    @cached_property
    def experts(self) -> int:
        names = "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"
        return min(self.setting(*names) or 0, _MOST_REPEATS)

    @cached_property
    def vocab(self) -> int:
        return self.required("vocab_size")

    @property
    def is_tied(self) -> bool:
        return self._is_on("tie_word_embeddings")

    @property
    def has_query_bias(self) -> bool:
        return self._is_on("attention_bias", "use_bias") or "attention_bias" in self.family.defaults

    @property
    def has_head_norms(self) -> bool:
        return "q_norm" in self.family.modules and self._is_on("use_qk_norm")

    @property
    def is_sparse_throughout(self) -> bool:
        return "num_local_experts" in self.family.defaults

    def _is_on(self, *names: str) -> bool:
        values: Mapping[str, Any] = {**self.family.defaults, **self.config.values}
        return any(values.get(name) is True for name in names)

    @property
    def predicts_tokens(self) -> bool | None:
        """Whether it has a head over the vocabulary, if the config says."""
        named = self.config.values.get("architectures")
        return "CausalLM" in str(named) if named else None

    @property
    def scale_block(self) -> tuple[int, int] | None:
        settings = self.config.values.get("quantization_config")
        block = settings.get("weight_block_size") if isinstance(settings, dict) else None
        if (
            isinstance(block, list)
            and len(block) == 2
            and all(type(n) is int and n > 0 for n in block)
        ):
            return block[0], block[1]
        return None

    @cached_property
    def sizes(self) -> dict[str, Size]:
        hidden, heads = self.required("hidden_size"), self.heads
        head = self.setting("head_dim") or hidden // heads
        expert = self.setting("moe_intermediate_size", "intermediate_size")
        shared = self.setting("n_shared_experts", "moe_num_shared_experts")
        sizes = {
            "hidden": Size(hidden),
            "two_hidden": Size(2 * hidden),
            "vocab": Size(self.vocab),
            "head": Size(head),
            "queries": Size(heads * head, heads),
            "keys": Size(self.kv_heads * head, self.kv_heads),
            "values": Size(heads * head, heads),
            "width": Size(self.setting("intermediate_size")),
            "experts": Size(self.experts or None),
            "expert_width": Size(expert),
            "shared_width": Size(expert and shared and expert * shared),
        }
        if "kv_down" not in self.family.modules:
            return sizes
        latent, plain, rotary, value = map(
            self.required, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )
        return sizes | {
            "queries": Size(heads * (plain + rotary), heads),
            "values": Size(heads * value, heads),
            "q_latent": Size(self.setting("q_lora_rank")),
            "kv_latent": Size(latent),
            "kv_latent_and_rotary": Size(latent + rotary),
            "latent_keys_and_values": Size(heads * (plain + value), heads),
        }

    def size(self, module: str, axis: int) -> Size:
        name = MODULES[module][axis]
        return self.sizes[name] if isinstance(name, str) else Size(None)


def model_of(config: ModelConfig | None) -> Model | None:
    """None without a config, and for a family that has no description."""
    if config is None:
        return None
    kind = config.values.get("model_type")
    return next((Model(f, config) for f in FAMILIES if kind in f.model_types), None)


def why_unknown(config: ModelConfig | None) -> str:
    if config is None:
        return "there is no config.json to say what model this is"
    return (
        f"reshard has no description of the model_type {config.values.get('model_type')!r:.60} "
        f"in {config.path}"
    )
