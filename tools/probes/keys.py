"""The form in which a probe reports a model's keys."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def describe(state_dict: Mapping[str, Tensor], kept: Mapping[str, Tensor]) -> dict[str, Any]:
    """Describe the tensors that a server saves, each with the other names of its storage."""
    return {
        name: {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "value": float(tensor.item()) if tensor.numel() == 1 else None,
            "aliases": [
                alias
                for alias, other in state_dict.items()
                if alias != name and other.numel() and other.data_ptr() == tensor.data_ptr()
            ],
        }
        for name, tensor in kept.items()
    }
