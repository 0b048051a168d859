"""Each target puts some bytes where a user's file would be, and runs the product on them.

The zip's CRC and the header's length would stop nearly every mutation, so some targets mend them.
"""

import io
import shutil
import zipfile
from contextlib import suppress
from math import prod
from pathlib import Path

import reshard
from tests.support.corpus import CORPUS
from tests.support.dcp_indexes import columns_agree

REFUSED = Path(__file__).parent / "refused"
_MOST_ELEMENTS_READ = 1 << 20
_SEED_FILES = {
    "dcp": "dcp/.metadata",
    "paddle": "paddle/0.metadata",
    "pdparams": "model.pdparams",
    "legacy": "legacy.pt",
    "zip": "zip.pt",
    "safetensors": "model.safetensors",
}
_INDEX_SEEDS = (
    "megatron-dist-llama-tp2pp2/ckpt/iter_0000001",
    "dcp-torch21/ckpt",
    "dcp-fsdp2-tp2/ckpt",
)
_RULES = b"""l.$LAYER_ID.w^T -> m.$LAYER_ID, src_dtype='float32', dst_dtype='float16'
a -> q, k, v, fused_qkv_old, num_heads=2, num_key_value_groups=2
l.*.w -> p[0:1], axis=0
q -> q, reshape='[2, 2, 2]'
"""
_LAYOUT = b"""[mesh]
pp = 2
tp = 2
[[tensors]]
match = "a*"
split = { tp = 1 }
parts = [2, 4]
at = { pp = 0 }
"""


class Targets:
    """Each target returns whether its input was accepted. `seeds` gives sound inputs for it."""

    NAMES = (
        "dcp",
        "dcp_columns",
        "paddle",
        "pdparams",
        "torch_pickle",
        "legacy",
        "zip",
        "safetensors",
        "aoa",
        "layout",
    )

    def __init__(self, folder):
        self.folder, self.seed = folder, Path(__file__).parent / "seeds"
        for name in ("dcp", "paddle"):
            shutil.copytree(self.seed / name, folder / name)

    def seeds(self, name):
        if name == "aoa":
            return [path.read_bytes() for path in sorted(CORPUS.glob("aoa/*/rules.aoa"))] + [_RULES]
        if name == "dcp_columns":
            return [(CORPUS / folder / ".metadata").read_bytes() for folder in _INDEX_SEEDS]
        if name == "layout":
            return [_LAYOUT]
        if name == "torch_pickle":
            return [zipfile.ZipFile(self.seed / "zip.pt").read("zip/data.pkl")]
        content = (self.seed / _SEED_FILES[name]).read_bytes()
        return [
            content[8 : 8 + int.from_bytes(content[:8], "little")]
            if name == "safetensors"
            else content
        ]

    def dcp(self, data):
        return self._use(self._put("dcp/.metadata", data).parent, fsdp=2)

    def dcp_columns(self, data):
        return columns_agree(data)

    def paddle(self, data):
        return self._use(self._put("paddle/0.metadata", data).parent, fsdp=2)

    def pdparams(self, data):
        return self._use(self._put("one.pdparams", data))

    def legacy(self, data):
        return self._use(self._put("one.pt", data))

    zip = legacy

    def torch_pickle(self, data):
        content = io.BytesIO()
        with zipfile.ZipFile(self.seed / "zip.pt") as old, zipfile.ZipFile(content, "w") as new:
            for name in old.namelist():
                new.writestr(name, data if name == "zip/data.pkl" else old.read(name))
        return self.zip(content.getvalue())

    def safetensors(self, data):
        [header] = self.seeds("safetensors")
        tensors = (self.seed / "model.safetensors").read_bytes()[8 + len(header) :]
        return self._use(
            self._put("one.safetensors", len(data).to_bytes(8, "little") + data + tensors)
        )

    def aoa(self, data):
        rules = self._put("rules.aoa", data)
        self._use(self.seed / "paddle", {"rules": rules, "reverse": True})
        return self._use(self.seed / "paddle", {"rules": rules})

    def layout(self, data):
        layout = self._put("layout.toml", data)
        self._plan(self.seed / "model.safetensors", to="torch", layout=layout)
        return self._use(self.seed / "ranks", {"from_layout": layout})

    def _put(self, name, data):
        (self.folder / name).write_bytes(data)
        return self.folder / name

    def _plan(self, source, **options):
        with suppress(reshard.Error):
            reshard.convert(source, self.folder / "out", dry_run=True, **options)
            return True
        return False

    def _use(self, source, reading=None, **layout):
        if self._plan(source, **reading or {}, **layout):
            self._plan(source, to="dcp", **reading or {})
            with suppress(reshard.Error):
                tensors = reshard.open(
                    source, framework="numpy", state="all", workers=1, **reading or {}
                )
                for tensor in tensors.values():
                    if prod(tensor.shape) < _MOST_ELEMENTS_READ:
                        tensor[...]
                return True
        return False
