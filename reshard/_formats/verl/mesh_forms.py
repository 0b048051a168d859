"""The forms in which torch's releases pickle a device mesh, and which one a job writes."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from reshard._consumers.releases import Consumers
from reshard._containers.pickles.inert import Record, Tensor
from reshard._core.errors import UsageError
from reshard._core.text import decode
from reshard._formats.torch_framework import TORCH
from reshard._models.data_files import parse_file


class Form(NamedTuple):
    layout: str
    """How a mesh keeps its shape: as a `tensor` of ranks, one `flat` layout, or one of `axes`."""
    mesh: tuple[str, ...]
    """The attributes of a DeviceMesh, as `spec` has those of a DTensorSpec."""
    spec: tuple[str, ...]
    dtensor_module: str = "torch.distributed.tensor"
    spec_module: str = "torch.distributed.tensor._dtensor_spec"
    placement_module: str = "torch.distributed.tensor.placement_types"
    compares_threads: bool = False
    """Whether two meshes are equal only if one thread made both."""
    reuses_default_group: bool = True
    """Whether one of several axes takes the default process group, if it has all ranks."""
    slices_meshes: bool = True
    """Whether FSDP over a tensor that is cut already has the placements of later releases."""


class _Known(NamedTuple):
    default: str
    forms: Mapping[str, Form]
    devices: Mapping[str, str]


class Style(NamedTuple):
    """What all meshes of one result have in common."""

    name: str
    form: Form
    device: str
    device_origin: str
    """What settled the device type: the `build` of --for, a `checkpoint`, or the `host`."""
    strided_order: str
    """Whether a spec for FSDP over a cut of the same axis has its `shard_order` `listed`."""


@cache
def _known() -> _Known:
    path = Path(__file__).with_name("meshes.toml")
    return parse_file(path, decode(path.read_bytes()), _Known)


def choose_style(model: Record | None, consumers: Consumers) -> Style:
    """Follow the DTensorSpec `model` of the source or of --like, where --for allows it."""
    name = consumers.choose("mesh_form", form_of(model) if model else _known().default)
    mesh = model.fields["mesh"].fields if model else {}
    devices = {
        "build": _device_of(consumers.builds_of(TORCH.name)),
        "checkpoint": mesh.get("_device_type", mesh.get("device_type")),
    }
    known = ((device, origin) for origin, device in devices.items() if isinstance(device, str))
    device, origin = next(known, None) or (_host_device(), "host")
    order = consumers.choose("strided_order", "implied")
    return Style(name, _known().forms[name], device, origin, order)


def form_of(spec: Record) -> str:
    mesh = spec.fields["mesh"].fields
    if isinstance(mesh.get("mesh"), Tensor):
        layout = "tensor"
    else:
        layout = "axes" if "axes" in mesh["_layout"].fields else "flat"
    alike = {name: form for name, form in _known().forms.items() if form.layout == layout}
    same = (name for name, form in alike.items() if form.spec_module == spec.origin.module)
    return next(same, list(alike)[-1])


def _device_of(builds: set[str]) -> str | None:
    devices = {
        device
        for build in builds
        for device, pattern in _known().devices.items()
        if any(re.fullmatch(pattern, part) for part in build.split("."))
    }
    if len(devices) > 1:
        asked = " and ".join(sorted(devices))
        raise UsageError(f"verl's files name one device type, but --for asks for {asked}.")
    return next(iter(devices), None)


def _host_device() -> str:
    """Guess the device by torch's build: it loads a DTensor only into one on the same kind."""
    from importlib import metadata  # Slow to import, and detecting formats loads this module.

    try:
        return "cpu" if metadata.version(TORCH.name).endswith("+cpu") else "cuda"
    except metadata.PackageNotFoundError:
        return "cuda"
