"""What tells the forms of a Universal Checkpoint apart."""

from tests.support.torch_files import load_leniently


def form_of(folder):
    """Describes a step's folder, whatever model it holds."""
    matrix = next(path for path in sorted(folder.glob("zero/*.weight/exp_avg.pt")))
    saved = load_leniently(matrix)
    return {
        "tensor": "in a dict" if isinstance(saved, dict) else f"bare, with {saved.ndim} axis",
        "slots": sorted(path.name for path in matrix.parent.iterdir()),
        "model_states": sorted({path.name.split("_")[0] for path in folder.glob("*_states.pt")}),
        "has_shared_step": "optimizer_state_dict"
        in load_leniently(folder / "zero/optimizer_state.pt"),
    }
