"""Load a torch_dist checkpoint into a real megatron-core GPTModel on CPU and save its logits.

    pip install torch==2.13.0 && pip install megatron-core==0.16.1 psutil
    python megatron_logits.py CKPT HF_CONFIG_JSON OUT.npy

CKPT is the folder with latest_checkpointed_iteration.txt, or the one with metadata.json. The model
(llama, mistral, qwen2, qwen3, mixtral, qwen3_moe, deepseek_v3) is built from the Hugging Face config
alone, with tp=pp=ep=1 in fp32, and read by dist_checkpointing.load. OUT.npy is float32
[16, vocab_size], for token ids 0..15. Every key that the model asks for must be in the checkpoint,
as Megatron's default requires. Norms may be spelled as the local or the Transformer Engine spec
spells them. Stderr lists such respellings, keys that were not read, and `args` that Megatron-LM's
load_checkpoint would refuse. Release 0.16 needs common.pt, which 0.19 no longer writes.
"""

import contextlib
import json
import os
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
warnings.simplefilter("ignore")

import numpy
import torch
import torch.distributed as dist

# Local spec's key -> Transformer Engine spec's key, where the two differ (MoE and MLA layers).
TE_SPELLING = {
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "q_layernorm.weight": "linear_q_up_proj.layer_norm_weight",
    "kv_layernorm.weight": "linear_kv_up_proj.layer_norm_weight",
}


def cpu_patches():
    def on_cpu(fn):
        def call(*args, **kwargs):
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return fn(*args, **kwargs)

        return call

    for name in ("tensor", "empty", "zeros", "ones", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *a, **k: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.Stream = lambda *a, **k: None
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None
    multi_latent_attention.HAVE_TE = False
    CudaRNGStatesTracker.fork = lambda *a, **k: contextlib.nullcontext()
    real = DotProductAttention.__init__

    def init(
        self, *args, k_channels=None, v_channels=None, **kwargs
    ):  # MLA's values are narrower than its keys
        real(self, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = init


def build(c, **parallel_sizes):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    family, layers, heads = c["model_type"], c["num_hidden_layers"], c["num_attention_heads"]
    if family not in ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "deepseek_v3"):
        sys.exit(f"unsupported model_type {family}")
    rope = c.get("rope_parameters") or c.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        sys.exit("scaled rotary embeddings are not supported")
    theta = rope.get("rope_theta", c.get("rope_theta", 10000))
    options = {
        "num_layers": layers,
        "hidden_size": c["hidden_size"],
        "ffn_hidden_size": c["intermediate_size"],
        "num_attention_heads": heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": c["rms_norm_eps"],
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "activation_func": torch.nn.functional.silu,
        "add_qkv_bias": family == "qwen2",
        "use_cpu_initialization": True,
        "qk_layernorm": family in ("qwen3", "qwen3_moe", "deepseek_v3"),
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        **parallel_sizes,
    }
    if experts := c.get("n_routed_experts") or c.get("num_experts") or c.get("num_local_experts"):
        options.update(
            num_moe_experts=experts,
            moe_router_topk=c["num_experts_per_tok"],
            moe_ffn_hidden_size=c.get("moe_intermediate_size", c["intermediate_size"]),
            moe_router_pre_softmax=family == "qwen3_moe" and not c.get("norm_topk_prob"),
            moe_router_load_balancing_type="none",
        )
    if family == "deepseek_v3":
        config = MLATransformerConfig(
            **options,
            q_lora_rank=c["q_lora_rank"],
            kv_lora_rank=c["kv_lora_rank"],
            qk_head_dim=c["qk_nope_head_dim"],
            qk_pos_emb_head_dim=c["qk_rope_head_dim"],
            v_head_dim=c["v_head_dim"],
            rope_type="rope",
            rotary_base=theta,
            rotary_scaling_factor=1.0,
            moe_layer_freq=[int(i >= c["first_k_dense_replace"]) for i in range(layers)],
            moe_shared_expert_intermediate_size=c["n_shared_experts"] * c["moe_intermediate_size"],
            moe_router_score_function="sigmoid",
            moe_router_enable_expert_bias=True,
            moe_router_num_groups=c["n_group"],
            moe_router_group_topk=c["topk_group"],
            moe_router_topk_scaling_factor=c["routed_scaling_factor"],
        )
    else:
        config = TransformerConfig(
            **options,
            num_query_groups=c.get("num_key_value_heads") or heads,
            kv_channels=c.get("head_dim") or c["hidden_size"] // heads,
        )
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, normalization="RMSNorm"),
        c["vocab_size"],
        16,
        share_embeddings_and_output_weights=bool(c.get("tie_word_embeddings")),
        position_embedding_type="rope",
        rotary_base=theta,
    ).eval()


def main(ckpt, config_path, out):
    from megatron.core import dist_checkpointing, mpu

    cpu_patches()
    folder, tracker = Path(ckpt), Path(ckpt, "latest_checkpointed_iteration.txt")
    if tracker.exists():
        step = tracker.read_text().strip()
        folder /= step if step == "release" else f"iter_{int(step):07d}"
    if lacking := [
        name for name in (".metadata", "metadata.json", "common.pt") if not (folder / name).exists()
    ]:
        sys.exit(f"{folder} lacks {lacking}")
    with tempfile.TemporaryDirectory() as scratch:
        dist.init_process_group("gloo", f"file://{scratch}/store", timedelta(seconds=60), 1, 0)
        mpu.initialize_model_parallel()
        model = build(json.loads(Path(config_path).read_text()))
        metadata = dict(dist_checkpointing.load_content_metadata(str(folder)) or {})
        metadata["dp_cp_group"] = mpu.get_data_parallel_group(with_context_parallel=True)
        wanted = {"model": model.sharded_state_dict(metadata=metadata)}
        stored = dist_checkpointing.load_tensors_metadata(str(folder))
        for entry in wanted["model"].values():
            for local, other in TE_SPELLING.items():
                key = entry.key.replace(local, other)
                dense = "pre_mlp" in key and not model.config.num_moe_experts
                if entry.key not in stored and key in stored and not dense:
                    print(f"reading {key} for {entry.key}", file=sys.stderr)
                    entry.key = key
        state, unused, absent = dist_checkpointing.load(wanted, str(folder), strict="return_all")
        if absent:
            sys.exit(f"not in the checkpoint: {sorted(absent)}")
        if unused := sorted(
            k for k in unused if not k.startswith(("optimizer.", "chained_", "rng_state", "rerun_"))
        ):
            print(f"not read: {unused}", file=sys.stderr)
        for name in ("num_layers", "hidden_size", "num_attention_heads") if "args" in state else ():
            if getattr(state["args"], name, None) != getattr(model.config, name):
                print(
                    f"args.{name} is missing or wrong: load_checkpoint refuses it without --finetune",
                    file=sys.stderr,
                )
        model.load_state_dict(
            state["model"], strict=False
        )  # output_layer._extra_state is never stored
        tokens, mask = torch.arange(16)[None], torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
        with torch.no_grad():
            numpy.save(out, model(tokens, tokens, mask)[0].float().numpy())
        dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
