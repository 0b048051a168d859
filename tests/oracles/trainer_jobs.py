"""What the judges of Megatron-Bridge, NeMo and verl's Megatron engine share.

Each takes one argument, a JSON file with a list of jobs, and prints `ok NAME` or `FAIL NAME: why`
for each. A job has a `name`, what to `do`, a `folder`, a Hugging Face `config`, and may have `tp`,
`pp` and `ep`. Paths start from that file's folder.
 `train` takes one step from seeded weights and saves; any other loads. Every job then
writes its weights, under Hugging Face's names, to `<out>/loaded.safetensors`, and one with an
optimizer writes them again after one more step, to `<out>/stepped.safetensors`.

The model is in bfloat16, with the local layer spec. A step's gradient is sin(7 * weight).
"""

import importlib
import json
import os
import sys
import types
import warnings
import zlib
from pathlib import Path
from unittest.mock import MagicMock

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # NeMo ships a package `tests` too.
warnings.simplefilter("ignore")

import numpy
import torch
from safetensors.torch import save_file

from tests.corpus.make import make_megatron as cpu
from tests.oracles import judging
from tests.oracles.megatron_resume import mend_torchs_adam

RATE, DECAY, BATCH = 0.01, 0.1, 4
_MOST_RANKS = 8


def prepare(*stand_ins):
    """Import Megatron for a CPU. It must not find the stand-ins, or it would use them."""
    cpu.cpu_patches()
    plain = {"__init__": lambda self, *a, **k: MagicMock.__init__(self)}
    torch.cuda.Stream = torch.cuda.Event = type("Stream", (MagicMock,), plain)
    torch.cuda.is_current_stream_capturing = lambda: False
    warnings.warn = lambda *a, **k: None
    numpy.product = numpy.prod
    from megatron.core import __version__, tensor_parallel
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.transformer import torch_norm, transformer_block

    importlib.import_module("transformers")
    transformer_block.LayerNormImpl = torch_norm.WrappedTorchNorm
    on_cpu = {"device": lambda *a: torch.device("cpu")}
    rotary_pos_embedding.torch = types.SimpleNamespace(**vars(torch) | on_cpu)
    tensor_parallel.random._set_cuda_rng_state = lambda *a, **k: None
    cpu.no_transformer_engine_patches(__version__)
    mend_torchs_adam()
    judging.StandIns(*stand_ins)


def skip_init(*packages):
    """Make packages importable without their `__init__.py`, which imports all that they have."""
    for name in packages:
        parent, _, own = name.rpartition(".")
        found = (Path(entry, *name.split(".")) for entry in sys.path)
        package = sys.modules[name] = types.ModuleType(name)
        package.__path__ = [str(next(folder for folder in found if folder.is_dir()))]
        if parent:
            setattr(importlib.import_module(parent), own, package)


def model_settings(job):
    """The fields of a TransformerConfig."""
    c = job["config"]
    settings = {
        "num_layers": c["num_hidden_layers"],
        "hidden_size": c["hidden_size"],
        "ffn_hidden_size": c["intermediate_size"],
        "num_attention_heads": c["num_attention_heads"],
        "num_query_groups": c["num_key_value_heads"],
        "kv_channels": c["head_dim"],
        "layernorm_epsilon": c["rms_norm_eps"],
        "qk_layernorm": c["model_type"].startswith("qwen3"),
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "pipeline_dtype": torch.bfloat16,
        "use_cpu_initialization": True,
        "gradient_accumulation_fusion": False,
        "masked_softmax_fusion": False,
        "tensor_model_parallel_size": job.get("tp", 1),
        "pipeline_model_parallel_size": job.get("pp", 1),
        "expert_model_parallel_size": job.get("ep", 1),
    }
    if "num_experts" in c:
        settings |= {
            "num_moe_experts": c["num_experts"],
            "moe_router_topk": c["num_experts_per_tok"],
            "moe_ffn_hidden_size": c["moe_intermediate_size"],
        }
    return settings


def gpt_settings(job):
    """The fields that Megatron-Bridge and NeMo add to those."""
    c = job["config"]
    return model_settings(job) | {
        "position_embedding_type": "rope",
        "rotary_base": c["rope_theta"],
        "seq_length": c["max_position_embeddings"],
        "vocab_size": c["vocab_size"],
        "share_embeddings_and_output_weights": c["tie_word_embeddings"],
    }


OPTIMIZER = {
    "lr": RATE,
    "min_lr": 0.0,
    "weight_decay": DECAY,
    "clip_grad": 0,
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "use_distributed_optimizer": True,
}


def join_ranks(job, rank, ranks, store):
    from megatron.core import mpu, tensor_parallel

    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    mpu.initialize_model_parallel(
        job.get("tp", 1),
        job.get("pp", 1),
        job.get("vpp"),
        expert_model_parallel_size=job.get("ep", 1),
        expert_tensor_parallel_size=job.get("etp"),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)


def first_step(model, optimizer, schedule):
    for name, tp_rank, _, tensor in cpu.local_tensors(model):
        seeded = torch.Generator().manual_seed(zlib.crc32(f"{name}{tp_rank}".encode()))
        tensor.data.copy_(torch.randn(tensor.shape, generator=seeded) * 0.2 + ("norm" in name))
    optimizer.reload_model_params()
    step(model, optimizer)
    schedule.step(BATCH)


@torch.no_grad()
def step(model, optimizer):
    for parameter in (p for chunk in model for p in chunk.parameters()):
        parameter.main_grad.copy_(torch.sin(7 * parameter.float()))
    assert optimizer.step()[0]


def whole_weights(job, model):
    pieces = [(*key, tensor.detach().clone()) for *key, tensor in cpu.local_tensors(model)]
    return cpu.to_hf(job["config"], cpu.gather(pieces))


def report(job, model, optimizer=None, **facts):
    out, weights = Path(job["out"]), {"loaded": whole_weights(job, model)}
    if optimizer is not None:
        step(model, optimizer)
        weights["stepped"] = whole_weights(job, model)
    if torch.distributed.get_rank() == 0:
        out.mkdir(parents=True, exist_ok=True)
        (out / "facts.json").write_text(json.dumps(facts))
        for name, tensors in weights.items():
            save_file(tensors, out / f"{name}.safetensors")


def forked_queues():
    """A function that gives a rank's saver a queue. Its own spawns, and imports torch once more."""
    saver = sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async")
    if not saver:
        return lambda rank: None
    manager = judging.FORK.Manager()
    queues = [manager.Queue() for _ in range(_MOST_RANKS)]
    return lambda rank: setattr(saver, "_results_queue", queues[rank])


def run_jobs(run):
    def on_rank(rank, ranks, store, job):
        with_queue(rank)
        join_ranks(job, rank, ranks, store)
        run(job)
        torch.distributed.barrier()

    with_queue = forked_queues()
    jobs = json.loads(Path(sys.argv[1]).read_text())
    os.chdir(Path(sys.argv[1]).parent)
    ranks = [job.get("tp", 1) * job.get("pp", 1) * job.get("ep", 1) for job in jobs]
    held = [judging.holds(job["name"], n, on_rank, job) for job, n in zip(jobs, ranks, strict=True)]
    sys.exit(not all(held))
