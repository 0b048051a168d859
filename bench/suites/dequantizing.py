"""--dequantize to the 2.2 GB model, beside transformers with each quantizer's library."""

import sys
from functools import partial

from bench.harness import DATA, MAKERS, OUT, Job, python, reshard

_CONFIG = DATA / "llama.json"
_LIBRARIES = "bitsandbytes==0.51.0", "compressed-tensors==0.21.0", "loguru==0.7.3"
_TRANSFORMERS = """
import sys
source, out, settings, libraries = sys.argv[1:]
sys.path.insert(0, libraries)
import torch, transformers as hf
options = {"quantization_config": getattr(hf, settings)(dequantize=True)} if settings else {}
model = hf.AutoModelForCausalLM.from_pretrained(
    source, dtype=torch.bfloat16, device_map="cpu", **options
)
(model if settings else model.dequantize()).save_pretrained(out)
"""
_METHODS = {
    "fp8": ("FP8", "FineGrainedFP8Config"),
    "mxfp4": ("MXFP4, in gpt-oss's shapes", "Mxfp4Config"),
    "W4A16": ("compressed-tensors' INT4", "CompressedTensorsConfig"),
    "W8A8": ("compressed-tensors' INT8", "CompressedTensorsConfig"),
    "NVFP4A16": ("compressed-tensors' NVFP4", "CompressedTensorsConfig"),
    "nf4": ("bitsandbytes' NF4, quantized twice", ""),
    "fp4": ("bitsandbytes' FP4", ""),
    "int8": ("bitsandbytes' int8", ""),
}
"""The title of each, and the settings with which transformers dequantizes it on loading."""


def libraries(inputs):
    install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", OUT
    return inputs.built("quantizers", [*install, *_LIBRARIES])


def quantized(inputs, method):
    name, model = f"quantized-{method.lower()}", inputs.model()
    if method == "fp8":
        command = reshard("merge", model, OUT, "--config", _CONFIG, "--quantize", "fp8")
        return [inputs.built(name, command.arguments)]
    maker = "env", f"PYTHONPATH={libraries(inputs)}", sys.executable, MAKERS / "make_quantized.py"
    return [inputs.built(name, [*maker, OUT, method, model, _CONFIG])]


def commands(inputs, settings, source):
    return [
        reshard("merge", source, OUT, "--dequantize"),
        python("transformers", _TRANSFORMERS, source, OUT, settings, libraries(inputs), rounds=1),
    ]


def jobs(inputs):
    for method, (title, settings) in _METHODS.items():
        yield Job(
            f"dequantize {title}",
            partial(quantized, inputs, method),
            partial(commands, inputs, settings),
            most_ratio=1,
            most_mib=160,
        )
