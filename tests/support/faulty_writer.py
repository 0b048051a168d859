"""safetensors files that reshard's reader accepts, and that the library refuses."""

from dataclasses import replace
from importlib import import_module


def with_numeric_metadata(content):
    assert b'"format":"pt"' in content
    return content.replace(b'"format":"pt"', b'"format":1234', 1)


def write_faultily(monkeypatch):
    write = import_module("reshard._formats.hf.write")
    sound = write.safetensors_file

    def faulty(*arguments):
        file = sound(*arguments)
        return replace(file, header=with_numeric_metadata(file.header))

    monkeypatch.setattr(write, "safetensors_file", faulty)
