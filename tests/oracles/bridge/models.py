"""Megatron-Bridge builds a job's model, and its own mappings fill it from a Hugging Face folder."""

import dataclasses
import functools
import pkgutil
import re

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion import auto_bridge
from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
from megatron.bridge.models.conversion.param_mapping import ColumnParallelMapping
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model

# What needs a GPU, and changes no tensor's name, shape or value.
_KERNELS = re.compile(r".*_fusion|persist_layer_norm|moe_shared_expert_overlap")
_LOCAL = {
    "transformer_impl": "local",
    "moe_grouped_gemm": False,
    "transformer_layer_spec": functools.partial(
        get_gpt_decoder_block_spec, use_transformer_engine=False, normalization=None
    ),
}


def _resolved(value):
    if isinstance(value, dict) and "import" in value:
        arguments = {key: _resolved(item) for key, item in value.items() if key != "import"}
        found = pkgutil.resolve_name(value["import"])
        return functools.partial(found, **arguments) if arguments else found
    return value


def provider_of(job, dtype):
    table, layout = job["judge"], job["layout"]
    settings = {**table["settings"], **table.get(job["spec"], {})}
    settings = {key: _resolved(value) for key, value in settings.items()}
    if "provider" in table:
        provider = pkgutil.resolve_name(table["provider"])(**settings)
    elif table.get("model_config"):
        provider = AutoBridge.from_hf_pretrained(job["hf"]).get_model_config()
    else:
        provider = AutoBridge.from_hf_pretrained(job["hf"]).to_megatron_provider(load_weights=False)
    fields = dataclasses.fields(getattr(provider, "transformer", provider))
    kernels = [f.name for f in fields if _KERNELS.fullmatch(f.name)]
    changes = {
        **dict.fromkeys(kernels, False),
        **dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), dtype),
        "bf16": dtype == torch.bfloat16,
        "fp16": False,
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "parallel_output": False,
        "should_pad_vocab": True,
        "make_vocab_size_divisible_by": table["vocab_multiple"],
        "tensor_model_parallel_size": layout.get("tp", 1),
        "pipeline_model_parallel_size": layout.get("pp", 1),
        "virtual_pipeline_model_parallel_size": layout.get("vpp"),
        "expert_model_parallel_size": layout.get("ep", 1),
        "expert_tensor_parallel_size": layout.get("tp", 1),
        **(_LOCAL if job["spec"] == "megatron-local" else {}),
    }
    for key, value in (changes | settings).items():
        *parts, name = key.split(".")
        setattr(functools.reduce(getattr, parts, provider), name, value)
    provider.finalize()
    return provider


def build(provider, for_training):
    """The model's chunks on this rank."""
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=True) if for_training else None
    if not hasattr(provider, "provide_distributed_model"):
        groups = ProcessGroupCollection.use_mpu_process_groups()
        options = {"ddp_config": ddp, "wrap_with_ddp": for_training}
        options["data_parallel_random_init"] = False
        return auto_bridge.build_distributed_models(provider, groups, **options)
    return provider.provide_distributed_model(ddp, wrap_with_ddp=for_training)


def tensors_of(model):
    """This rank's weights, by chunk and name."""
    return {
        (number, name): tensor
        for number, chunk in enumerate(unwrap_model(model))
        for name, tensor in chunk.state_dict(keep_vars=True).items()
        if "_extra_state" not in name and tensor is not None
    }


def spoil(tensors):
    for tensor in tensors:
        tensor.data.fill_(torch.nan if tensor.is_floating_point() else -1)


def import_weights(model, folder):
    spoil(tensors_of(model).values())
    AutoBridge.from_hf_pretrained(folder).load_hf_weights(model)
    unset = [name for (_, name), tensor in tensors_of(model).items() if tensor.isnan().any()]
    assert not unset, f"Bridge's mappings leave out {unset}"


def _lookup(self, name, real=MegatronMappingRegistry.megatron_to_hf_lookup):
    """Most of Bridge's mappings know experts only by the names that grouped GEMMs give them."""
    grouped = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
    found = real(self, name)
    if not found and (found := real(self, grouped)):
        found.megatron_param = name
    return found


def _padded(self, weights, module, real=ColumnParallelMapping.hf_to_megatron):
    """Bridge pads the vocabulary with zeros too, but not on one rank, and not before 0.6."""
    if self.megatron_param.endswith(("word_embeddings.weight", "output_layer.weight")):
        weights = torch.nn.functional.pad(
            weights, (0, 0, 0, len(module.weight) * self.tp_size - len(weights))
        )
    return real(self, weights, module)


MegatronMappingRegistry.megatron_to_hf_lookup = _lookup
ColumnParallelMapping.hf_to_megatron = _padded
