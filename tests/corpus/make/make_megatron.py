"""Write the megatron-* corpus cases with Megatron-LM's own training code, on CPU over gloo.

    pip install torch==2.13.0 transformers==5.27.1 safetensors psutil pyyaml six einops
    PYTHONPATH=<Megatron-LM checkout> python make_megatron.py OUT [CASE ...]

The PyPI wheel lacks megatron.training (argument parser, save_checkpoint), hence the checkout. A run
writes the cases that belong to the checkout's version: commit 55ac708251 (0.16.1, the same core
as the wheel) for most, branch core_r0.12.0 for the *-v012 case, core_r0.19.0 for the *-v019 case.

Each case is saved by one job. A second job reads it with load_checkpoint and runs it in fp32; its
logits must equal those of the transformers model that holds weights.safetensors.
To run Megatron without a GPU, reuse `cpu_patches()` (before importing megatron),
`no_transformer_engine_patches()` (after) and the last lines of `start()`.
"""

import contextlib
import functools
import importlib.machinery
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
import typing
import zlib
from datetime import timedelta
from pathlib import Path
from unittest.mock import MagicMock

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",
    HF_HUB_OFFLINE="1",
    CUDA_DEVICE_MAX_CONNECTIONS="1",
    NO_VCS_VERSION="1",
)

import numpy
import torch
import torch.distributed as dist
from safetensors.torch import save_file

FORK = multiprocessing.get_context("fork")
BASE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 4,
    "vocab_size": 101,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
SMALL = {"num_hidden_layers": 2, "intermediate_size": 24, "vocab_size": 53}


def hf(model_type, name, **changes):
    return {"architectures": [f"{name}ForCausalLM"], "model_type": model_type, **BASE, **changes}


CASES = {
    "megatron-dist-llama-tp2pp2": {
        "config": hf("llama", "Llama"),
        "world": 4,
        "tp": 2,
        "pp": 2,
        "flags": "--no-save-optim",
        "about": "layers stacked on axis 0, QKV packed per query group, gate above up, vocab 101 padded to 112",
    },
    "megatron-dist-qwen3moe-ep2": {
        "config": hf(
            "qwen3_moe",
            "Qwen3Moe",
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=12,
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=12,
            norm_topk_prob=True,
        ),
        "world": 2,
        "ep": 2,
        "flags": "--no-save-optim",
        "about": "experts stacked as [layer, expert, out, in]; q/k norms; head_dim is not hidden/heads",
    },
    "megatron-dist-optim-reshardable": {
        "config": hf("llama", "Llama", **SMALL, tie_word_embeddings=True),
        "world": 4,
        "tp": 2,
        "optimizer_truth": True,
        "flags": "--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable --no-save-rng",
        "about": "fully_reshardable optimizer: fp32 state shaped like the weights; tied, so no output_layer key",
    },
    "megatron-dist-optim-v012": {
        "version": "0.12",
        "config": hf("llama", "Llama", **SMALL, tie_word_embeddings=True),
        "world": 4,
        "tp": 2,
        "optimizer_truth": True,
        "flags": "--use-distributed-optimizer --no-save-rng",
        "patched": "; two calls adapted to newer NumPy and torch",
        "about": "fully_sharded_model_space optimizer: flattened N-D state, mcore_data, megatron classes in .metadata",
    },
    "megatron-dist-qwen3-v019": {
        "version": "0.19",
        "config": hf("qwen3", "Qwen3", **SMALL),
        "world": 2,
        "flags": "--use-distributed-optimizer",
        "about": "no common.pt (args are in common_state/shard_0_1); default dp_reshardable optimizer of flat buckets",
    },
    "megatron-legacy-llama-tp2pp2": {
        "config": hf("llama", "Llama"),
        "world": 4,
        "tp": 2,
        "pp": 2,
        "flags": "--ckpt-format torch --use-distributed-optimizer --no-save-optim",
        "about": "layers count from 0 on each stage; [gate; up] per TP rank; padded vocab; weights are views of one storage",
    },
    "megatron-legacy-qwen2-vpp-tied": {
        "config": hf(
            "qwen2", "Qwen2", num_hidden_layers=8, intermediate_size=24, tie_word_embeddings=True
        ),
        "world": 2,
        "pp": 2,
        "flags": "--ckpt-format torch --no-save-optim --num-layers-per-virtual-pipeline-stage 2",
        "about": "model0/model1 chunks interleave across stages; last stage repeats the embedding; packed QKV bias",
    },
}


def cpu_patches():
    """Send every CUDA request to the CPU. Nothing here touches sharding or serialization."""
    cuda = torch.cuda

    def on_cpu(fn):
        @functools.wraps(fn)
        def call(*args, **kwargs):
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            kwargs.pop("pin_memory", None)
            return fn(*args, **kwargs)

        return call

    importlib.import_module(
        "torch._dynamo"
    )  # inspects the factories, so it goes before they are wrapped
    for name in ("tensor", "empty", "zeros", "ones", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *a, **k: self
    torch.nn.Module.cuda = lambda self, *a, **k: self
    cuda.current_device = lambda: "cpu"
    cuda.synchronize = cuda.set_device = lambda *a, **k: None
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = lambda *a, **k: (
        MagicMock()
    )
    cuda.stream = lambda *a, **k: contextlib.nullcontext()
    cuda.get_device_properties = lambda *a: MagicMock(major=8, minor=0)
    cuda.get_device_capability = lambda *a: (8, 0)
    # A CUDA generator's state is 16 bytes: seed and offset.
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *a, **k: torch.zeros(
        16, dtype=torch.uint8
    )
    cuda.set_rng_state = lambda *a, **k: None
    # The optimizers tell half from float by comparing tensor.type() with "torch.cuda.*".
    real_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *a, **k: (
        real_type(self, *a, **k) if a or k else real_type(self).replace("torch.", "torch.cuda.")
    )
    # The MoE dispatcher turns its split sizes into lists only when they come from a GPU.
    real_exchange = dist.all_to_all_single
    dist.all_to_all_single = lambda *a, **k: real_exchange(
        *a,
        **{key: value.tolist() if hasattr(value, "tolist") else value for key, value in k.items()},
    )
    # Kernel modules import triton unconditionally; none of their kernels is run.
    for name in ("triton", "triton.language", "triton.language.extra"):
        sys.modules[name] = MagicMock(
            __version__="3.4.0", __spec__=importlib.machinery.ModuleSpec(name, None)
        )
    if not hasattr(typing, "override"):  # 0.17 and later expect Python 3.12
        typing.override = lambda fn: fn


def no_transformer_engine_patches(version):
    """Mend the code paths that assume Transformer Engine; call this after importing megatron."""
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None
    multi_latent_attention.HAVE_TE = False
    real_init = DotProductAttention.__init__

    def init(
        self, *args, k_channels=None, v_channels=None, **kwargs
    ):  # MLA's values are narrower than its keys
        real_init(self, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = init
    if version.startswith(
        "0.12"
    ):  # also predates NumPy 2 and torch's serialization_format argument
        from megatron.core.dist_checkpointing.strategies import filesystem_async
        from megatron.core.optimizer import distrib_optimizer
        from megatron.training import checkpointing
        from torch.distributed.checkpoint.filesystem import SerializationFormat, _write_item

        numpy.product = numpy.prod
        filesystem_async._write_item = functools.partial(
            _write_item, serialization_format=SerializationFormat.TORCH_SAVE
        )
        distrib_optimizer.quantize_param_shard = lambda *a: None
        checkpointing.fix_fp8_params_lose_precision_when_loading_dist_ckpt = lambda *a: None


def command_line(case):
    """The pretrain_gpt.py flags for a Hugging Face config and a layout."""
    c = case["config"]
    line = f"""--num-layers {c["num_hidden_layers"]} --hidden-size {c["hidden_size"]}
        --ffn-hidden-size {c["intermediate_size"]} --num-attention-heads {c["num_attention_heads"]}
        --max-position-embeddings {c["max_position_embeddings"]} --seq-length {c["vocab_size"]}
        --position-embedding-type rope --rotary-base {c["rope_theta"]} --swiglu --disable-bias-linear
        --normalization RMSNorm --norm-epsilon {c["rms_norm_eps"]} --attention-dropout 0 --hidden-dropout 0
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer --make-vocab-size-divisible-by 8
        --tensor-model-parallel-size {case.get("tp", 1)} --pipeline-model-parallel-size {case.get("pp", 1)}
        --expert-model-parallel-size {case.get("ep", 1)} --micro-batch-size 1 --global-batch-size 4
        --train-iters 100 --lr 1e-2 --clip-grad 0 --save ckpt --save-interval 1 --seed 1234
        --transformer-impl local --use-cpu-initialization --distributed-backend gloo --no-persist-layer-norm
        --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion --no-bias-swiglu-fusion
        --no-bias-dropout-fusion --no-one-logger {case["flags"]}"""
    if "kv_lora_rank" not in c:
        line += f" --group-query-attention --num-query-groups {c['num_key_value_heads']} --kv-channels {c['head_dim']}"
    if not c["tie_word_embeddings"]:
        line += " --untie-embeddings-and-output-weights"
    if c["model_type"] == "qwen2":
        line += " --add-qkv-bias"
    if c["model_type"].startswith("qwen3"):
        line += " --qk-layernorm"
    if "num_experts_per_tok" in c:
        experts = c.get("num_experts") or c.get("num_local_experts") or c["n_routed_experts"]
        line += f""" --num-experts {experts} --moe-router-topk {c["num_experts_per_tok"]}
            --moe-ffn-hidden-size {c.get("moe_intermediate_size", c["intermediate_size"])}
            --moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none"""
    return line.split()


def start(case, rank, scratch, flags):
    """What initialize_megatron does, without CUDA kernels and tokenizer files."""
    from megatron.core import mpu, tensor_parallel
    from megatron.training import arguments, global_vars

    case.get("prepare", lambda: None)()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(case["world"]))
    sys.argv = ["pretrain_gpt.py", *command_line(case), *flags]
    args = arguments.parse_args()
    arguments.validate_args(args)
    global_vars.set_global_variables(args, build_tokenizer=False)
    unit = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
    args.padded_vocab_size = -(-case["config"]["vocab_size"] // unit) * unit
    dist.init_process_group(
        "gloo", f"file://{scratch}/store{flags[0]}", timedelta(seconds=120), case["world"], rank
    )
    mpu.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    tensor_parallel.random._set_cuda_rng_state = lambda *a, **k: None
    tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
    torch.manual_seed(args.seed)
    return args


def provide_model(pre_process=True, post_process=True, vp_stage=None, **_):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.training import arguments, get_args

    args = get_args()
    config = arguments.core_transformer_config_from_args(args)
    stage = {} if vp_stage is None else {"vp_stage": vp_stage}
    if args.num_experts:
        spec = specs.get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", **stage)
    else:
        spec = specs.get_gpt_layer_local_spec(
            qk_layernorm=args.qk_layernorm, normalization="RMSNorm"
        )
    if args.mtp_num_layers:
        stage["mtp_block_spec"] = specs.get_gpt_mtp_block_spec(config, spec, False, **stage)
    return GPTModel(
        config,
        spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process,
        post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type="rope",
        rotary_base=args.rotary_base,
        **stage,
    )


def run_batch(model, tokens, train):
    """Two microbatches through Megatron's pipeline schedule; the last stage returns logits unless training."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    length = tokens.shape[1]

    def step(_, chunk):
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        extra = {"labels": tokens.roll(-1)} if train else {"runtime_gather_output": True}
        out = chunk(tokens, torch.arange(length)[None], mask, **extra)
        return out, lambda x, non_loss_data=False: x if non_loss_data else (x.float().mean(), {})

    many = len(model) > 1
    return get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[None] * len(model) if many else None,
        model=model if many else model[0],
        num_microbatches=2,
        seq_length=length,
        micro_batch_size=1,
        forward_only=not train,
        collect_non_loss_data=not train,
    )


def local_tensors(model):
    """Yield (name with global layer and expert numbers, TP rank, split axis or None, tensor)."""
    from megatron.core import mpu
    from megatron.core.utils import get_attr_wrapped_model

    for chunk in model:
        gpt = get_attr_wrapped_model(chunk, "decoder", return_model_obj=True)
        biases = [(n, b) for n, b in gpt.named_buffers() if n.endswith("expert_bias")]
        for name, tensor in [*gpt.named_parameters(), *biases]:
            rank = mpu.get_tensor_model_parallel_rank()
            if name == "output_layer.weight" and gpt.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"
            if found := re.match(r"decoder\.layers\.(\d+)\.(.*)", name):
                layer, rest = gpt.decoder.layers[int(found[1])], found[2]
                if found := re.match(r"mlp\.experts\.local_experts\.(\d+)\.(.*)", rest):
                    rest = f"mlp.experts.{layer.mlp.local_expert_indices[int(found[1])]}.{found[2]}"
                    rank = mpu.get_expert_tensor_parallel_rank()
                name = f"layers.{layer.layer_number - 1}.{rest}"
            split = getattr(tensor, "tensor_model_parallel", False)
            yield name, rank if split else 0, tensor.partition_dim if split else None, tensor


RENAME = {
    "embedding.word_embeddings": "embed_tokens",
    "decoder.final_layernorm": "norm",
    "self_attention": "self_attn",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "linear_proj": "o_proj",
    "linear_fc2": "down_proj",
    "router.expert_bias": "gate.e_score_correction_bias",
    "router": "gate",
    "linear_q_down_proj": "q_a_proj",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "linear_kv_up_proj": "kv_b_proj",
    "kv_layernorm": "kv_a_layernorm",
    "k_layernorm": "k_norm",
}


def to_hf(config, pieces):
    """Join the ranks' in-memory tensors and name them as Hugging Face checkpoint files do."""
    shards, out = {}, {}
    for name, rank, axis, tensor in pieces:
        assert torch.equal(shards.setdefault((name, axis), {}).setdefault(rank, tensor), tensor), (
            name
        )
    for (name, axis), by_rank in shards.items():
        parts = [by_rank[rank] for rank in range(len(by_rank))]
        full = torch.cat(parts, axis or 0)
        for old, new in {
            **RENAME,
            "q_layernorm": "q_a_layernorm" if "kv_lora_rank" in config else "q_norm",
        }.items():
            name = name.replace(old, new)
        name = "lm_head.weight" if name == "output_layer.weight" else f"model.{name}"
        if "linear_fc1" in name:
            for half, new in enumerate(("gate_proj", "up_proj")):
                out[name.replace("linear_fc1", new)] = torch.cat(
                    [part.chunk(2)[half] for part in parts]
                )
        elif "linear_qkv" in name:
            groups, size = config["num_key_value_heads"], config["head_dim"]
            sizes = [config["num_attention_heads"] // groups * size, size, size]
            for new, rows in zip(
                "qkv", full.unflatten(0, (groups, -1)).split(sizes, 1), strict=False
            ):
                out[name.replace("linear_qkv", f"{new}_proj")] = rows.flatten(0, 1)
        else:
            out[name] = (
                full[: config["vocab_size"]] if re.search("embed_tokens|lm_head", name) else full
            )
    if config["model_type"] == "mixtral":
        for old, new in {
            "mlp": "block_sparse_moe",
            "gate_proj": "w1",
            "down_proj": "w2",
            "up_proj": "w3",
        }.items():
            out = {name.replace(old, new): tensor for name, tensor in out.items()}
    return {name: tensor.contiguous().clone() for name, tensor in out.items()}


def gather(items):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, items)
    return [item for items in everyone for item in items]


def optimizer_truth(config, model, optimizer):
    """Each DP rank holds one flat range of a parameter's state; summing zero-filled copies joins them."""
    from megatron.core import mpu

    optimizer = getattr(optimizer, "chained_optimizers", [optimizer])[0]
    out = {}
    for slot in ("param", "exp_avg", "exp_avg_sq"):
        pieces = []
        for name, rank, axis, param in local_tensors(model):
            flat = torch.zeros(param.numel())
            if param in optimizer.model_param_gbuf_map:
                span = optimizer._get_model_param_range_map(param)["param"]
                flat[span.start : span.end] = optimizer._get_main_param_and_optimizer_states(param)[
                    slot
                ].detach()
            dist.all_reduce(flat, group=mpu.get_data_parallel_group())
            pieces.append((name, rank, axis, flat.view(param.shape)))
        label = "master" if slot == "param" else slot
        out.update(
            {f"{name}.{label}": tensor for name, tensor in to_hf(config, gather(pieces)).items()}
        )
    return out


def transformer_engine_order():
    """List the local spec's parameters in the order that the Transformer Engine spec with grouped GEMM registers them."""
    real = torch.nn.Module.named_parameters

    def named_parameters(self, *args, **kwargs):
        items = list(real(self, *args, **kwargs))
        place = {name: (index, 0) for index, (name, _) in enumerate(items)}
        for name, _ in items:
            if name.endswith(
                ".input_layernorm.weight"
            ):  # fused into linear_qkv, which follows linear_proj
                qkv = name.replace("input_layernorm", "self_attention.linear_qkv")
                place[name] = (place[qkv][0], -1) if qkv in place else place[name]
            elif found := re.fullmatch(
                r"(.*\.local_experts)\.(\d+)\.linear_fc(\d)\.weight", name
            ):  # every fc1, then every fc2
                first = next(i for i, (other, _) in enumerate(items) if other.startswith(found[1]))
                place[name] = (first, 1000 * int(found[3]) + int(found[2]))
        return iter(sorted(items, key=lambda item: place[item[0]]))

    torch.nn.Module.named_parameters = named_parameters


def live_optimizer(config, model, optimizer):
    """Ask the optimizer for each parameter's state. With the distributed one, a rank has one flat range of it."""
    pieces = {"master": [], "exp_avg": [], "exp_avg_sq": []}
    for name, tp_rank, axis, param in local_tensors(model):
        if not param.requires_grad:
            continue
        span, state = None, {}
        for one in getattr(optimizer, "chained_optimizers", [optimizer]):
            if param in getattr(one, "model_param_gbuf_map", ()):
                span = one._get_model_param_range_map(param)["param"]
                span, state = (
                    slice(span.start, span.end),
                    one._get_main_param_and_optimizer_states(param),
                )
            for halves, masters in zip(
                getattr(one, "float16_groups", ()),
                getattr(one, "fp32_from_float16_groups", ()),
                strict=False,
            ):
                for half, master in zip(halves, masters, strict=False):
                    if half is param:
                        span, state = slice(None), {"param": master, **one.optimizer.state[master]}
            if not state and param in getattr(one.optimizer, "state", ()):  # It is its own master.
                span, state = slice(None), {"param": param, **one.optimizer.state[param]}
        for slot in pieces if state else ():
            value = state["param" if slot == "master" else slot].detach().flatten().clone()
            pieces[slot].append(((name, tp_rank, axis, tuple(param.shape)), span, value))
    out = {}
    for slot, mine in pieces.items():
        joined = {}
        for key, span, value in gather(mine):
            flat = joined.setdefault(key, torch.full(key[3], torch.nan)).view(-1)
            assert ((flat[span] == value) | flat[span].isnan()).all(), (
                f"replicas of {key} {slot} differ"
            )
            flat[span] = value
        assert not any(tensor.isnan().any() for tensor in joined.values())
        named = to_hf(config, [(*key[:3], tensor) for key, tensor in joined.items()])
        out.update({f"{name}.{slot}": tensor for name, tensor in named.items()})
    return out


def save_job(case, rank, scratch):
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.enums import ModelType
    from megatron.core.utils import get_model_config
    from megatron.training import checkpointing, training

    filesystem_async._results_queue = (
        FORK.Manager().Queue()
    )  # the default spawns, which imports torch once more
    args, config = start(case, rank, scratch, ["--bf16"]), case["config"]
    model, optimizer, scheduler = training.setup_model_and_optimizer(
        model_provider_func=provide_model, model_type=ModelType.encoder_or_decoder
    )
    for name, tp_rank, _, tensor in local_tensors(model):
        noise = torch.randn(
            tensor.shape,
            generator=torch.Generator().manual_seed(zlib.crc32(f"{name}{tp_rank}".encode())),
        )
        tensor.data.copy_(noise * 0.2 + ("norm" in name))
    if not args.no_save_optim:
        optimizer.reload_model_params()
        get_model_config(model[0]).finalize_model_grads_func = finalize_model_grads
        run_batch(model, torch.randperm(config["vocab_size"])[None], train=True)
        assert optimizer.step()[0]
        scheduler.step(args.global_batch_size)
    args.consumed_train_samples = args.global_batch_size
    checkpointing.save_checkpoint(1, model, optimizer, scheduler, 0, **case.get("save", {}))
    weights = to_hf(
        config, gather([(*key, tensor.detach().clone()) for *key, tensor in local_tensors(model)])
    )
    state = optimizer_truth(config, model, optimizer) if case.get("optimizer_truth") else None
    if rank == 0:
        save_file(weights, "weights.safetensors", {"format": "pt"})
        if state:
            assert all(
                torch.equal(state[f"{name}.master"].bfloat16(), weights[name]) for name in weights
            )
            save_file(state, "optimizer.safetensors")


def logits_job(case, rank, scratch):
    from megatron.core import mpu
    from megatron.training import checkpointing, training

    start(case, rank, scratch, ["--no-load-optim", "--no-load-rng", "--load", "ckpt"])
    model = [chunk.eval() for chunk in training.get_model(provide_model, wrap_with_ddp=False)]
    checkpointing.load_checkpoint(model, None, None)
    with torch.no_grad():
        logits = run_batch(model, torch.arange(16)[None], train=False)
    if rank == case["world"] - 1:
        assert mpu.is_pipeline_last_stage(ignore_virtual=True)
        torch.save(logits[0][0, :, : case["config"]["vocab_size"]].clone(), f"{scratch}/logits.pt")


def launch(job, case, scratch):
    def rank_main(rank):
        job(case, rank, scratch)
        dist.barrier()

    ranks = [FORK.Process(target=rank_main, args=(r,)) for r in range(case["world"])]
    for process in ranks:
        process.start()
    deadline = time.time() + 300
    while (
        any(p.is_alive() for p in ranks)
        and not any(p.exitcode for p in ranks)
        and time.time() < deadline
    ):
        time.sleep(0.2)
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    assert codes == [0] * len(ranks), f"{job.__name__}: exit codes {codes}"


def hf_difference(folder, scratch):
    from transformers import AutoModelForCausalLM

    shutil.copy(folder / "config.json", scratch)
    shutil.copy(folder / "weights.safetensors", f"{scratch}/model.safetensors")
    model, info = AutoModelForCausalLM.from_pretrained(
        scratch, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    with torch.no_grad():
        return (
            (model(torch.arange(16)[None]).logits[0] - torch.load(f"{scratch}/logits.pt"))
            .abs()
            .max()
            .item()
        )


def make(cases):
    out, wanted = Path(sys.argv[1]).resolve(), sys.argv[2:]
    unpatched = FORK.Pool(1)  # runs transformers
    cpu_patches()
    import megatron.training.training  # noqa: F401  (once, so that the forked ranks start fast)
    from megatron.core import __version__ as version

    no_transformer_engine_patches(version)
    for name, case in cases.items():
        if not version.startswith(case.get("version", "0.16")) or (wanted and name not in wanted):
            continue
        shutil.rmtree(out / name, ignore_errors=True)
        (out / name).mkdir(parents=True)
        os.chdir(out / name)  # paths inside the checkpoint stay relative
        Path("config.json").write_text(json.dumps(case["config"], indent=2) + "\n")
        with tempfile.TemporaryDirectory() as scratch:
            launch(save_job, case, scratch)
            launch(logits_job, case, scratch)
            difference = unpatched.apply(hf_difference, (out / name, scratch))
        assert difference < 1e-4, (name, difference)
        tp, pp, ep = (case.get(axis, 1) for axis in ("tp", "pp", "ep"))
        Path("case.json").write_text(
            json.dumps(
                {
                    "format": "megatron-legacy"
                    if "--ckpt-format torch" in case["flags"]
                    else "megatron",
                    "written_by": f"Megatron-LM {version} megatron.training save_checkpoint, torch {torch.__version__}",
                    "layout": case.get(
                        "layout", f"tp={tp} pp={pp} ep={ep} dp={case['world'] // tp // pp}"
                    ),
                    "about": case["about"],
                    "truth": "Hugging Face file names (one tensor per expert, no lm_head when tied), vocab padding removed"
                    + (
                        "; optimizer slots: master (fp32 weight), exp_avg, exp_avg_sq"
                        if case.get("optimizer_truth")
                        else ""
                    ),
                    "patched": "torch.cuda calls sent to the CPU, triton stubbed, gloo, local layer spec, no Transformer Engine"
                    + case.get("patched", ""),
                    "logits_check": "load_checkpoint at the saved layout against transformers; fp32, tokens 0..15",
                    "logits_max_abs_diff": difference,
                },
                indent=2,
            )
            + "\n"
        )
        print(f"wrote {name}: logits differ by {difference:.1e}", flush=True)


if __name__ == "__main__":
    make(CASES)
