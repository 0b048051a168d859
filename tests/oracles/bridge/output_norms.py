"""megatron-core's layer, with the norms after attention and the MLP that slime's fork adds."""

from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.transformer_layer import TransformerLayer


class Layer(TransformerLayer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        config = self.config
        for name, module in (("self_attn", self.self_attention), ("mlp", self.mlp)):
            norm = TENorm(config, config.hidden_size, eps=config.layernorm_epsilon)
            self.add_module(f"post_{name}_layernorm", norm)
            module.register_forward_hook(lambda _, __, out, norm=norm: (norm(out[0]), out[1]))
        # The order of the modules is that of the optimizer's buffers.
        for name in ("pre_mlp_layernorm", "mlp", "post_mlp_layernorm"):
            self._modules[name] = self._modules.pop(name)


def layer_spec(config):
    if config.transformer_impl == "local":
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=config.normalization)
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    spec.module = Layer
    return spec
