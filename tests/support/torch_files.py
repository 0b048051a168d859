"""torch.load for files that name a framework's classes, without importing that framework."""

import pickle
import types

import torch


class _Blank:
    def __init__(self, *arguments):
        pass


class LenientUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith(("megatron", "deepspeed")):
            return type(name, (_Blank,), {})
        return super().find_class(module, name)


def load_leniently(path):
    module = types.ModuleType("pickle")
    module.Unpickler = LenientUnpickler
    return torch.load(path, weights_only=False, pickle_module=module)
