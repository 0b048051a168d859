"""Installing a release of SGLang, and trying it in both directions in one process."""

import json
import shlex
import shutil
from functools import cached_property
from importlib import metadata

from packaging.requirements import Requirement
from safetensors.torch import load_file, save_file

import reshard
from tests.support import releases
from tests.support.served import save, served

_IMPORTED = ("compressed-tensors==0.18.0", "dill", "loguru", "msgspec", "pybase64", "pyzmq")
_LENGTH = {"original_max_position_embeddings": 16}
_ROPE = {"rope_theta": 500000.0, **_LENGTH}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0]}
# Models with the keys of a variant, and other settings.
RETUNED = {
    "llama.scaled": ("llama", {"rope_parameters": _ROPE | _LLAMA3}),
    "phi3.scaled": ("phi3", {"rope_parameters": _ROPE | _LONG, **_LENGTH}),
    # On a GPU, SGLang fuses the shared expert of these with the routed ones.
    "glm4_moe.one-shared": ("glm4_moe", {"n_shared_experts": 1}),
    "glm4_moe.fp8.one-shared": ("glm4_moe.fp8", {"n_shared_experts": 1}),
    "deepseek_v3.one-shared": ("deepseek_v3", {"n_shared_experts": 1, "n_routed_experts": 256}),
}


def environment(release):
    """The folders of a release, of the transformers that it pins, and of what else it imports."""
    own = releases.installed(f"sglang=={release}")
    transformers = releases.installed(*_required(own, "sglang", "transformers"))
    helpers = _required(transformers, "transformers", "tokenizers", "huggingface-hub")
    return [own, transformers, releases.installed(*helpers), releases.installed(*_IMPORTED)]


def _required(folder, package, *names):
    [distribution] = metadata.distributions(name=package, path=[str(folder)])
    found = {
        own.name: f"{own.name}{own.specifier}" for own in map(Requirement, distribution.requires)
    }
    return [found[name] for name in names]


def source(name, root):
    """A variant, or one of RETUNED, as transformers 5 saves it."""
    if name not in RETUNED:
        return served(name)
    variant, settings = RETUNED[name]
    return root / name if (root / name).exists() else save(variant, root / name, **settings)


def as_published(folder, copy, is_for_transformers_4):
    """A copy that SGLang's default loader takes rightly, as a model on the Hub would be."""
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    if is_for_transformers_4:
        rope = config.pop("rope_parameters")
        config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
        if "partial_rotary_factor" in rope:
            config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        if rope["rope_type"] == "longrope":
            rope = {"type": "longrope"} | {k: rope[k] for k in ("short_factor", "long_factor")}
        config["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
        if config["model_type"] == "qwen3_moe":
            config["num_experts"] = config.pop("num_local_experts")
    (copy / "config.json").write_text(json.dumps(config))
    if config["tie_word_embeddings"] and config["model_type"] in ("mixtral", "glm4_moe"):
        weights = load_file(copy / "model.safetensors")  # SGLang would leave the head unset.
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return copy


def launch_flags(report):
    """The flags of the summary's launch line, as the judge takes them."""
    [line] = (line for line in report.loading if line.startswith("python -m sglang.launch_server"))
    words = " ".join(shlex.split(line)[5:]).split(" --")
    return [f"--{word.removeprefix('--')}".replace(" ", "=") for word in words]


class Trial:
    """A release, which loads reshard's folder for each of `loads`, and saves each of `saves`."""

    def __init__(self, release, loads, saves, root):
        self.release, self.loads, self.saves, self.root = release, loads, saves, root
        self.path = environment(release)

    def source(self, name):
        return source(name, self.root)

    def folder(self, kind, name, ranks):
        """The files of `ours` or its `own`, once the release has loaded them rightly."""
        folder = self.root / f"{kind}-{name}-{ranks}"
        assert self.verdicts[folder.name] == f"ok {folder.name}"
        return folder

    @cached_property
    def verdicts(self):
        jobs = []
        for name, tp in self.loads:
            folder, wanted = self.root / f"ours-{name}-{tp}", f"sglang=={self.release}"
            report = reshard.convert(self.source(name), folder, to="vllm", tp=tp, for_=wanted)
            jobs.append([folder, self._published(name), *launch_flags(report)])
        for name, ranks, *flags in self.saves:
            folder = self.root / f"own-{name}-{ranks}"
            jobs.append([folder, self._published(name), "--save", *flags])
        words = [word for job in jobs for word in job]
        result = releases.judge("sglang_load.py", *words, path=self.path, check=False)
        lines = [line for line in result.stdout.splitlines() if line.startswith(("ok ", "FAIL "))]
        assert len(lines) == len(jobs), result.stderr[-6000:]
        return {job[0].name: line for job, line in zip(jobs, lines, strict=True)}

    def _published(self, name):
        copy = self.root / f"published-{name}"
        is_old = any(self.path[1].glob("transformers-4.*"))
        return copy if copy.exists() else as_published(self.source(name), copy, is_old)
