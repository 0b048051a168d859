"""Imports Megatron-Bridge and megatron-core for a CPU."""

import contextlib
import importlib
import logging
import sys
import types
import warnings
from unittest.mock import MagicMock

import torch

from tests.corpus.make import make_megatron as cpu
from tests.oracles import judging


def start(stand_ins):
    """Each of these modules has `install()` for before the import, and may have `mend()` for after."""
    modules = [importlib.import_module(f"{__package__}.{name}") for name in stand_ins]
    importlib.import_module("transformers.modeling_utils")  # It must not find the stand-ins.
    cpu.cpu_patches()
    plain = {"__init__": lambda self, *a, **k: MagicMock.__init__(self)}
    torch.cuda.Stream = torch.cuda.Event = type("Stream", (MagicMock,), plain)
    torch.cuda.is_current_stream_capturing = lambda: False
    scatter = torch.distributed.scatter  # gloo misreads pieces that are not contiguous.
    torch.distributed.scatter = lambda own, pieces=None, *a, **k: scatter(
        own, pieces and [piece.contiguous() for piece in pieces], *a, **k
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *a: None
    logging.disable(logging.INFO)
    warnings.warn = lambda *a, **k: None
    for module in modules:
        module.install()
    importlib.import_module("megatron.core.models.gpt")
    judging.StandIns("modelopt", "datasets", "diffusers", "megatron.energon")
    importlib.import_module("modelopt.torch.opt.dynamic").DynamicModule = type("Unused", (), {})
    sys.modules["torch.utils.tensorboard.writer"] = MagicMock()
    importlib.import_module("megatron.bridge.training.checkpointing")
    _mend_megatron()
    for module in modules:
        if hasattr(module, "mend"):
            module.mend()


def _mend_megatron():
    from megatron.bridge.models.conversion.model_bridge import MegatronModelBridge
    from megatron.core import __version__
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.optimizer import distrib_optimizer
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_latent_attention

    cpu.no_transformer_engine_patches(__version__)  # For the local spec.
    multi_latent_attention.HAVE_TE = True
    on_cpu = {"device": lambda *a: torch.device("cpu")}
    rotary_pos_embedding.torch = types.SimpleNamespace(**vars(torch) | on_cpu)
    random._set_cuda_rng_state = lambda *a, **k: None
    random.CudaRNGStatesTracker.fork = lambda *a, **k: contextlib.nullcontext()
    distrib_optimizer.quantize_param_shard = lambda *a, **k: None
    MegatronModelBridge._with_progress_tracking = lambda self, tasks, *a, **k: tasks
