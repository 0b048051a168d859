"""--quantize fp8 on the 2.2 GB model."""

from bench.harness import DATA, OUT, Job, bytes_read, python, reshard

_CONFIG = DATA / "llama.json"
# transformers quantizes as it loads. It asks for a GPU first, which that work does not need.
_TRANSFORMERS = """
import sys, torch, transformers as hf
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
FineGrainedFP8HfQuantizer.validate_environment = lambda *_, **__: None
source, config, out = sys.argv[1:]
hf.AutoModelForCausalLM.from_pretrained(
    source,
    config=hf.LlamaConfig.from_json_file(config),
    generation_config=hf.GenerationConfig(),
    dtype=torch.bfloat16,
    quantization_config=hf.FineGrainedFP8Config(),
).save_pretrained(out)
"""


def jobs(inputs):
    yield Job(
        "quantize the model to FP8",
        lambda: [inputs.model()],
        lambda src: [
            reshard("merge", src, OUT, "--config", _CONFIG, "--quantize", "fp8", "--json"),
            python("transformers", _TRANSFORMERS, src, _CONFIG, OUT, rounds=1),
        ],
        most_ratio=1,
        most_mib=160,
        remark=lambda runs: f"reshard reads {bytes_read(runs['reshard']) / 1e9:.2f} GB",
    )
