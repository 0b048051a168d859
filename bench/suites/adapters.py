"""--base on the 2.2 GB model."""

from bench.harness import DATA, OUT, Job, python, reshard

_CONFIG = DATA / "llama.json"
_PEFT = """
import sys, peft, torch, transformers as hf
adapter, base, config, out = sys.argv[1:]
model = hf.AutoModelForCausalLM.from_pretrained(
    base,
    config=hf.LlamaConfig.from_json_file(config),
    generation_config=hf.GenerationConfig(),
    dtype=torch.bfloat16,
)
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
"""


def jobs(inputs):
    yield Job(
        "fold a rank-16 adapter on all linear layers",
        lambda: [inputs.made("adapter", "make_adapter.py", _CONFIG), inputs.model()],
        lambda adapter, base: [
            reshard("merge", adapter, OUT, "--base", base, "--config", _CONFIG),
            python("peft", _PEFT, adapter, base, _CONFIG, OUT, rounds=1),
        ],
        most_ratio=0.5,
        most_mib=160,
    )
