"""The layout that a job writes."""

from reshard._api.naming import read_names
from reshard._api.options import Options
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, UsageError, some_of
from reshard._edits.rank_order import misordered, order_for
from reshard._edits.slots import counters_in
from reshard._formats.contract import Target
from reshard._formats.rank_files import read_layout_file
from reshard._layout.blocks import Layout, fsdp_layout, recorded_layout
from reshard._layout.mesh import Mesh
from reshard._models.model import model_of, why_unknown
from reshard._models.parallel import model_layout


def check_layout_options(options: Options, target: Target) -> None:
    name, axes, mesh = target.format.name, target.format.axes, target.mesh or Mesh()
    asked = [f"--{axis}" for axis, size in mesh._asdict().items() if size > 1 and axis not in axes]
    if options.layout is not None and "layout" not in axes:
        asked.append("--layout")
    if asked:
        taken = ", ".join(f"--{axis}" for axis in axes)
        has = f"takes only {taken}" if axes else "holds whole tensors, so it has no parallel layout"
        raise UsageError(
            f"The format {name} {has}. Leave out {asked[0]}, or choose another --to, such as dcp."
        )
    if options.vocab_multiple and "megatron" not in (target.format.framework, options.names[:8]):
        raise UsageError(
            "--vocab-multiple pads Megatron's vocabulary, but this writes other names."
        )


def layout_for(checkpoint: Checkpoint, options: Options, target: Target) -> Layout:
    """`checkpoint` has its final names and shapes."""
    mesh = target.mesh
    if options.layout is not None:
        return read_layout_file(options.layout, target.reader).layout(counters_in(checkpoint))
    if target.format.framework == "megatron":
        return fsdp_layout(1)  # Its writers cut by the names of Megatron's modules.
    if target.format.name == "vllm":
        recorded = checkpoint.ranks if target.keeps_containers(checkpoint) else 1
        return _model_layout(checkpoint, mesh or Mesh(tp=recorded), target)
    if mesh is not None:
        return (
            _model_layout(checkpoint, mesh, target)
            if mesh.needs_architecture
            else fsdp_layout(mesh.fsdp)
        )
    if target.keeps_containers(checkpoint) and target.file is None:
        return recorded_layout(checkpoint)
    return fsdp_layout(1)


def with_layout_warnings(checkpoint: Checkpoint, options: Options, target: Target) -> Checkpoint:
    if options.layout is not None:
        for warning in read_layout_file(options.layout, target.reader).unused(checkpoint.tensors()):
            checkpoint = checkpoint.warn(warning)
    layout = target.layout
    assert layout is not None
    if wrong := misordered(checkpoint, lambda weight: order_for(layout.blocks(weight))):
        return checkpoint.warn(wrong)
    return checkpoint


def _model_layout(checkpoint: Checkpoint, mesh: Mesh, target: Target) -> Layout:
    is_vllm = target.format.name == "vllm"
    asked = "The format vllm" if is_vllm else str(mesh._replace(fsdp=1))
    other_way = "" if is_vllm else ", or describe the cuts with --layout"
    model = model_of(checkpoint.config)
    if model is None:
        raise ConversionError(
            f"{asked} needs a known architecture, but {why_unknown(checkpoint.config)}. "
            f"Pass --config{other_way}."
        )
    reading = read_names(checkpoint, model)
    if reading is None or (is_vllm and reading.lexicon.naming.name != "vllm"):
        names = some_of(weight.name for weight in checkpoint.of_kind(Kind.WEIGHT))
        raise ConversionError(
            f"{asked} needs {'its own' if is_vllm else 'known'} names for the weights of the "
            f"{model}, not {names}. Pass --names {target.format.naming}{other_way}."
        )
    reading.require_fitting_config()
    return model_layout(reading, mesh, is_local=target.format.name in ("vllm", "torch"))
