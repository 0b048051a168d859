"""More layouts and models for make_deepspeed_3d.py: python make_deepspeed_3d_variants.py OUT [CASE ...]

A case with a `version` is made only by that release of DeepSpeed.
"""

import copy

from make_deepspeed_3d import (
    BF16,
    CUT_SIZES,
    SIZES,
    Across,
    Block,
    Experts,
    F,
    LayerSpec,
    MoE,
    PipelineModule,
    TiedLayerSpec,
    causal_lm,
    deepspeed,
    llama,
    loss,
    main,
    nn,
    sliced_pipeline,
    tf,
    tied_pipeline,
    torch,
    with_sums,
)
from transformers.models.phi3.modeling_phi3 import Phi3DecoderLayer, Phi3RotaryEmbedding

SMALL = SIZES | {
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
FP32_SUMS = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
WHOLE_ACTIVATIONS = {"pipeline": {"pipe_partitioned": False, "grad_partitioned": False}}
UNTRAINED = "none: DeepSpeed does not load these files"


FUSED_MLP = {
    "partition_config": {
        "use_default_specs": False,
        "layer_specs": [
            {
                "patterns": [r".*gate_up_proj\.weight$"],
                "partition_type": "column",
                "shape": [2, -1],
                "partition_dim": 0,
            },
            {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
        ],
    }
}


def llama_names(layers, first=1, embedding="0", head=True):
    names = {
        embedding: "model.embed_tokens",
        **{str(first + n): f"model.layers.{n}" for n in range(layers)},
        str(first + layers): "model.norm",
    }
    return names | ({str(first + layers + 1): "lm_head"} if head else {})


def plain_pipeline(case):
    c = case["hf"]
    layers = [
        LayerSpec(nn.Embedding, c.vocab_size, c.hidden_size),
        *[LayerSpec(Block, c) for _ in range(c.num_hidden_layers)],
        LayerSpec(llama.LlamaRMSNorm, c.hidden_size, c.rms_norm_eps),
        LayerSpec(nn.Linear, c.hidden_size, c.vocab_size, bias=False),
    ]
    return PipelineModule(layers, num_stages=case["pp"], loss_fn=loss, partition_method="uniform")


class Table(nn.Embedding):
    """A tied module with a buffer and a frozen weight, which only its layer file has."""

    def __init__(self):
        super().__init__(53, 8)
        self.gain = nn.Parameter(torch.ones(8), requires_grad=False)
        self.register_buffer("shift", torch.zeros(8))

    def forward(self, x):
        return super().forward(x) * self.gain + self.shift.to(self.gain.dtype)


class Shifted(nn.Linear):
    def __init__(self, frozen=()):
        super().__init__(8, 8)
        self.register_buffer("shift", torch.zeros(8))
        for name in frozen:
            getattr(self, name).requires_grad_(False)

    def forward(self, x):
        return super().forward(x) + self.shift.to(x.dtype)


def odd_pipeline(case):
    """Two tied modules, and a frozen layer with the names and shapes of one of them."""
    frozen = nn.Linear(8, 8, bias=False).requires_grad_(False)
    mixer = lambda: TiedLayerSpec("mixer", nn.Linear, 8, 8, bias=False)  # noqa: E731
    layers = [
        TiedLayerSpec("table", Table),
        frozen,
        mixer(),
        LayerSpec(Shifted, ["weight"]),
        nn.GELU(),
        LayerSpec(Shifted),
        mixer(),
        TiedLayerSpec("table", Table, forward_fn=lambda table, x: F.linear(x, table.weight)),
    ]
    return PipelineModule(layers, num_stages=case["pp"], loss_fn=loss, partition_method="uniform")


class Routed(MoE):
    def __init__(self, ep):
        super().__init__(
            8,
            nn.Sequential(nn.Linear(8, 5), nn.GELU(), nn.Linear(5, 8)),
            4,
            ep_size=ep,
            k=2,
            min_capacity=40,
        )

    def forward(self, x):
        return x + super().forward(x)[0]


def expert_pipeline(case):
    layers = [
        LayerSpec(nn.Embedding, 53, 8),
        LayerSpec(Routed, case["ep"]),
        LayerSpec(Routed, case["ep"]),
        LayerSpec(nn.Linear, 8, 53, bias=False),
    ]
    return PipelineModule(layers, num_stages=case["pp"], loss_fn=loss, partition_method="uniform")


class FusedBlock(Phi3DecoderLayer):
    def __init__(self, config):
        config._attn_implementation = "sdpa"
        super().__init__(config, 0)
        self.rotary = Phi3RotaryEmbedding(config)

    def forward(self, x):
        return super().forward(
            x, position_embeddings=self.rotary(x, torch.arange(x.shape[1])[None])
        )


class Rows(nn.Module):
    """A rank's rows of the vocabulary, which is padded to a multiple of the ranks."""

    def __init__(self, config, tp):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(-(-config.vocab_size // tp), config.hidden_size))

    def whole(self):
        rows, rank = len(self.weight), self.group.rank()
        placed = F.pad(self.weight, (0, 0, rank * rows, (self.group.size() - rank - 1) * rows))
        return Across.apply(placed, self.group, True)

    def forward(self, x):
        return F.embedding(x, self.whole())


def fused_pipeline(case):
    c, tp = case["hf"], case["tp"]
    local = type(c)(**c.to_dict() | {key: getattr(c, key) // tp for key in CUT_SIZES})
    layers = [
        TiedLayerSpec("embed", Rows, c, tp),
        *[LayerSpec(FusedBlock, local) for _ in range(c.num_hidden_layers)],
        LayerSpec(llama.LlamaRMSNorm, c.hidden_size, c.rms_norm_eps),
        TiedLayerSpec("embed", Rows, c, tp, forward_fn=lambda rows, x: F.linear(x, rows.whole())),
    ]
    model = with_sums(layers, case)
    model.tied_modules["embed"].group = model._grid.get_slice_parallel_group()
    return model


def partly_frozen(case):
    model = causal_lm(case)
    model.model.layers[0].mlp.requires_grad_(False)
    return model


def planless(case):
    """AutoTP then finds the fused weights by their names. It refuses this model's own plan."""
    type(case["hf"]).base_model_tp_plan = None
    model = causal_lm(case)
    type(model)._tp_plan = model._tp_plan = model.model._tp_plan = {}
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(count_own_heads)
    return model


def count_own_heads(attention, _):
    """Its forward takes the query's rows from the config, which AutoTP leaves as it is."""
    attention.config = copy.copy(attention.config)
    attention.config.num_attention_heads = heads = (
        attention.o_proj.weight.shape[1] // attention.head_dim
    )
    attention.num_key_value_heads = heads // attention.num_key_value_groups


def cut_by_call(model):
    """Before 0.18, the config alone cuts nothing."""
    if deepspeed.__version__ < "0.18":
        return deepspeed.tp_model_init(model, tp_size=2, dtype=torch.bfloat16)
    return model


def phi3(**sizes):
    return tf.Phi3Config(
        **SIZES | {"num_hidden_layers": 1, "original_max_position_embeddings": 32} | sizes
    )


def case(about, model, world, zero, config=BF16, **rest):
    return dict(about=about, model=model, world=world, zero=zero, config=config, **rest)


def older(version):
    name = version.replace(".", "")
    return {
        f"autotp-{name}-phi3": case(
            "Fused weights under an older AutoTP.",
            planless,
            2,
            1,
            tp=2,
            hf=phi3(),
            version=version,
            shard=cut_by_call,
        ),
        f"autotp-{name}-qwen2": case(
            "Biases and tied ends under an older AutoTP.",
            causal_lm,
            4,
            2,
            tp=2,
            version=version,
            hf=tf.Qwen2Config(**SIZES, tie_word_embeddings=True),
            shard=cut_by_call,
        ),
        f"pipeline-{name}-bf16-zero0": case(
            "An older BF16_Optimizer.",
            tied_pipeline,
            4,
            0,
            pp=2,
            version=version,
            resume_check=UNTRAINED,
            hf=tf.LlamaConfig(**SMALL, tie_word_embeddings=True),
            hf_names=llama_names(2, 2, "tied_modules.embed", head=False),
        ),
        f"pipeline-{name}-tp2": case(
            "Layers that cut themselves, with no sizes recorded.",
            sliced_pipeline,
            4,
            1,
            BF16 | WHOLE_ACTIVATIONS,
            pp=2,
            tp=2,
            cut="_proj",
            version=version,
            hf=tf.LlamaConfig(**SIZES),
            hf_names=llama_names(2),
        ),
    }


CASES = {
    "pipeline-twelve-layers": case(
        "Layer numbers of two digits, three stages, and BF16_Optimizer at ZeRO 1.",
        plain_pipeline,
        3,
        1,
        FP32_SUMS,
        pp=3,
        hf=tf.LlamaConfig(**SMALL | {"num_hidden_layers": 12}),
        hf_names=llama_names(12),
    ),
    "pipeline-one-stage": case(
        "A pipeline of one stage, in fp32.",
        tied_pipeline,
        3,
        1,
        {},
        pp=1,
        hf=tf.LlamaConfig(**SMALL, tie_word_embeddings=True),
        hf_names=llama_names(2, 2, "tied_modules.embed", head=False),
    ),
    "pipeline-fp32-zero0": case(
        "State by position, for each stage.",
        plain_pipeline,
        2,
        0,
        {},
        pp=2,
        hf=tf.LlamaConfig(**SMALL),
        hf_names=llama_names(2),
    ),
    "tied-fp32-zero0": case(
        "A tied module whose key is in no file.",
        tied_pipeline,
        2,
        0,
        {},
        pp=2,
        hf=tf.LlamaConfig(**SMALL, tie_word_embeddings=True),
        hf_names=llama_names(2, 2, "tied_modules.embed", head=False),
    ),
    "pipeline-frozen": case(
        "Frozen weights, buffers and two tied modules.",
        odd_pipeline,
        4,
        1,
        pp=2,
        resume_check="none: DeepSpeed does not restore the last stage's frozen copy",
    ),
    "pipeline-frozen-bf16-zero0": case(
        "The same with no param_shapes.", odd_pipeline, 4, 0, pp=2, resume_check=UNTRAINED
    ),
    "pipeline-tp2-bf16-zero0": case(
        "Layers that cut themselves, with no param_shapes.",
        sliced_pipeline,
        4,
        0,
        BF16 | WHOLE_ACTIVATIONS,
        pp=1,
        tp=2,
        cut="_proj",
        hf=tf.LlamaConfig(**SIZES),
        hf_names=llama_names(2),
        resume_check=UNTRAINED,
    ),
    "pipeline-tp2-fused": case(
        "Layers that cut their fused weights, and a tied vocabulary.",
        fused_pipeline,
        4,
        1,
        BF16 | WHOLE_ACTIVATIONS,
        pp=2,
        tp=2,
        cut="_proj|embed",
        hf=phi3(
            vocab_size=54,
            hidden_size=16,
            head_dim=2,
            num_attention_heads=8,
            num_key_value_heads=4,
            intermediate_size=8,
            num_hidden_layers=2,
            tie_word_embeddings=True,
        ),
        hf_names=llama_names(2, 1, "tied_modules.embed", head=False),
    ),
    "pipeline-moe": case(
        "Experts in a pipeline, which then writes no layer files.",
        expert_pipeline,
        4,
        1,
        pp=2,
        ep=2,
    ),
    "autotp-phi3": case("Fused weights.", planless, 4, 1, tp=2, hf=phi3()),
    "autotp-sub-parameters": case(
        "Fused weights, as sub-parameters in the config.",
        causal_lm,
        2,
        2,
        tp=2,
        hf=phi3(),
        autotp=FUSED_MLP,
    ),
    "autotp-phi3-uneven": case(
        "Fused weights, with 3 key heads for 2 ranks.",
        planless,
        2,
        2,
        tp=2,
        hf=phi3(num_attention_heads=6, num_key_value_heads=3, intermediate_size=35),
    ),
    "autotp-uneven-tied": case(
        "Three ranks, which no size suits, and tied ends.",
        causal_lm,
        3,
        1,
        tp=3,
        hf=tf.LlamaConfig(**SIZES | {"num_key_value_heads": 4}, tie_word_embeddings=True),
    ),
    "autotp-zero3": case(
        "ZeRO 3 cuts each rank's slices.", causal_lm, 4, 3, {}, tp=2, hf=tf.Qwen2Config(**SIZES)
    ),
    "autotp-zero3-frozen": case(
        "Frozen slices, in fragments.", partly_frozen, 4, 3, {}, tp=2, hf=tf.LlamaConfig(**SIZES)
    ),
    "autotp-zero0": case(
        "State by position, for each rank's slices.",
        causal_lm,
        2,
        0,
        {},
        tp=2,
        hf=tf.LlamaConfig(**SIZES),
    ),
    "moe-data-first": case(
        "The other order of ranks.",
        Experts,
        4,
        1,
        BF16 | {"use_data_before_expert_parallelism": True},
        ep=2,
    ),
    "moe-bf16-optimizer": case("Experts under BF16_Optimizer.", Experts, 4, 1, FP32_SUMS, ep=2),
    "moe-zero0": case(
        "State by position, in a file for each expert rank.", Experts, 2, 0, {}, ep=2
    ),
    **older("0.16.9"),
    **older("0.19.2"),
}

if __name__ == "__main__":
    main(CASES)
