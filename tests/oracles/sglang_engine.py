"""SGLang's own models and loaders on a CPU, for sglang_load.py and for the probe of its names.

SGLang is told that it has an H100, since the platform decides which parameters a model has: only
on a GPU are shared experts fused with the routed ones. The tensors stay on the CPU, and the
packages of kernels are stand-ins.
"""

import argparse
import functools
import importlib
import inspect
import os
import pkgutil
import sys
import tempfile
import warnings
from unittest.mock import MagicMock, patch

from judging import StandIns

_CACHE = tempfile.TemporaryDirectory(prefix="sglang-")
os.environ.update(
    SGLANG_HOST_IP="127.0.0.1",  # Else it finds its address by connecting to a public one.
    SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="false",
    SGLANG_CACHE_DIR=_CACHE.name,
    SGLANG_ENABLE_JIT_DEEPGEMM="0",
    SGL_ENABLE_JIT_DEEPGEMM="0",
    TQDM_DISABLE="1",
)
warnings.simplefilter("ignore")
# Older releases of transformers import these if they are installed, and fail on today's.
sys.modules.update(dict.fromkeys(("kernels", "deepspeed", "peft", "accelerate")))


def _keep_to_loopback(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        address = arguments[1]
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
            raise PermissionError(f"The judge uses only the loopback, not {address}.")


sys.addaudithook(_keep_to_loopback)

# These look for optional packages, so they go before the stand-ins.
import torch
import torch._inductor.compile_fx
import transformers.modeling_utils
import transformers.processing_utils

_KERNELS = "triton triton_kernels sgl_kernel flashinfer tvm_ffi cuda cutlass deep_gemm"
_SERVING = "fastapi starlette uvicorn uvloop openai prometheus_client setproctitle IPython"
_INPUTS = "torchvision decord gguf sentencepiece tiktoken xgrammar"
_JSON = "orjson meteorjson partial_json_parser"
StandIns(*f"{_KERNELS} {_SERVING} {_INPUTS} {_JSON}".split())
sys.modules["sglang.srt.entrypoints.openai.protocol"] = MagicMock()

import triton
import tvm_ffi

triton.__version__ = "3.5.0"
triton.runtime.driver.active.get_current_target().backend = "cpu"
tvm_ffi.Object = type("Object", (), {})
transformers.AutoImageProcessor = MagicMock()
torch.library.register_fake = lambda *_, **__: lambda function: function
torch.cpu._is_amx_tile_supported = torch._C._cpu._is_amx_tile_supported = lambda: False

_PACKAGE = "sglang.srt.models."
_MODELS = """llama mistral qwen2 qwen3 qwen3_classification mixtral qwen3_moe deepseek_v2 glm4_moe
    ernie4 transformers"""
_every_module = pkgutil.iter_modules


def _few_models(path=None, prefix=""):
    """Spares the registry from importing hundreds of other models."""
    for module in _every_module(path, prefix):
        if prefix != _PACKAGE or module.name.removeprefix(_PACKAGE) in _MODELS.split():
            yield module


pkgutil.iter_modules = _few_models

import sglang.srt.utils

_H100 = {
    "is_cuda": lambda: True,
    "is_cuda_available": lambda: True,
    "get_device_capability": lambda *_: (9, 0),
    "get_device": lambda *_, **__: "cpu",
    "cached_triton_kernel": lambda *_, **__: lambda function: function,
    "get_device_sm": lambda: 90,
    "get_nvgpu_memory_capacity": lambda: 81559,
}
for _name, _module in list(sys.modules.items()):
    if _name.startswith("sglang.srt.utils"):
        vars(_module).update({name: _H100[name] for name in _H100.keys() & vars(_module)})
torch.version.cuda = "12.8"
torch.cuda.get_device_capability = _H100["get_device_capability"]
torch.cuda.Stream = torch.cuda.Event = MagicMock()

from sglang.srt import distributed, server_args
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import dp_attention, moe, rotary_embedding
from sglang.srt.model_loader import get_model, loader
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

# The registry would hide a failed import, and build transformers' model instead.
for _module in _few_models(importlib.import_module(_PACKAGE[:-1]).__path__, _PACKAGE):
    importlib.import_module(_module.name)

del os.environ["SGL_ENABLE_JIT_DEEPGEMM"]  # Old releases have read it, and 1.0 refuses it.
StandIns("vllm")  # Only now, or older releases would take its layers for their own.
distributed.parallel_state.is_cuda_alike = loader.is_cuda_alike = lambda: False
distributed.set_custom_all_reduce(False)
_rotary = sys.modules[rotary_embedding.get_rope.__module__]
_rotary.get_rope_cpu = lambda *arguments: _rotary.get_rope(*arguments[:-1])
_yarn = _rotary.DeepseekScalingRotaryEmbedding
_yarn.__init__ = functools.partialmethod(_yarn.__init__, device="cpu")

RELEASE = sglang.__version__
ShardedStateLoader = loader.ShardedStateLoader
_PARSER = argparse.ArgumentParser()
server_args.ServerArgs.add_cli_args(_PARSER)


def has_flag(flag):
    return flag in _PARSER._option_string_actions


def settings(*words):
    """Parses the arguments of `sglang.launch_server`."""
    parsed = _PARSER.parse_args([*map(str, words), "--device", "cpu", "--skip-tokenizer-init"])
    return server_args.ServerArgs.from_cli_args(parsed)


def start(arguments, rank, ranks, store):
    """Does what the scheduler and the model runner do before they load a model."""
    _publish(arguments, rank)
    if hasattr(moe, "initialize_moe_config"):
        _call(moe.initialize_moe_config, server_args=arguments)
    distributed.init_distributed_environment(ranks, rank, store, rank, "gloo")
    _call(distributed.initialize_model_parallel, tensor_model_parallel_size=ranks)
    _call(
        dp_attention.initialize_dp_attention,
        server_args=arguments,
        model_config=ModelConfig.from_server_args(arguments),
        enable_dp_attention=False,
        tp_rank=rank,
        tp_size=ranks,
        dp_size=1,
        moe_dense_tp_size=None,
        pp_size=1,
    )


def built(arguments):
    """Gives the model as the sharded_state loader has it when it compares the keys."""
    models = []

    def keep(*given, **named):
        models.append(initialize(*given, **named))
        return models[-1]

    initialize = loader._initialize_model
    with patch.object(loader, "_initialize_model", keep):
        try:
            loaded(arguments)
        except ValueError as error:
            if "Could not find checkpoint files" not in str(error):
                raise
    return models[0]


def loaded(arguments):
    _rotary._ROPE_DICT.clear()  # Each model derives its own from its config.
    with patch("torch.empty", torch.zeros):  # What no loader fills is then the same each time.
        return get_model(
            model_config=ModelConfig.from_server_args(arguments),
            load_config=LoadConfig(load_format=arguments.load_format),
            device_config=DeviceConfig("cpu"),
        )


def _publish(arguments, rank):
    """Puts the settings where this release's layers look for them."""
    context = sys.modules.get("sglang.srt.runtime_context")
    if hasattr(context, "publish"):
        place = getattr(context, "SpawnRanks", dict)(world_rank=rank, gpu_id=rank)
        _call(context.publish, server_args=arguments, role="scheduler", ranks=place)
    elif hasattr(server_args, "set_global_server_args_for_scheduler"):
        server_args.set_global_server_args_for_scheduler(arguments)
    else:
        batches = importlib.import_module("sglang.srt.managers.schedule_batch")
        shared = batches.global_server_args_dict
        shared.update({name: getattr(arguments, name) for name in shared.keys() & vars(arguments)})
        shared["speculative_algorithm"] = SpeculativeAlgorithm.from_string(None)
        if "moe_a2a_backend" in shared:
            shared["moe_a2a_backend"] = moe.utils.MoeA2ABackend(arguments.moe_a2a_backend)


def _call(function, **offered):
    """Passes the arguments that this release's function takes."""
    taken = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in taken})
