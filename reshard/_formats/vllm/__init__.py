"""vLLM's and SGLang's sharded_state: each tensor-parallel rank's own state dict, with no index."""

from reshard._core.deferring import deferred
from reshard._formats.contract import Format, Framework
from reshard._formats.vllm.files import FILES, FIRST_RANKS_FILES, detect

FORMAT = Format(
    "vllm",
    Framework("vllm"),
    detect,
    deferred("reshard._formats.vllm.read:read"),
    deferred("reshard._formats.vllm.write:write"),
    index_files=[FIRST_RANKS_FILES],
    data_files=[FILES],
    consumers=["vllm", "sglang"],
    differs_by_release=True,
    naming="vllm",
    default_state="model",
    axes=["tp"],
    place=deferred("reshard._formats.vllm.write:place"),
    needs_own_names=True,
)
