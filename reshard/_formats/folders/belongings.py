"""What in a finished model's folder belongs to the model, and why the rest stays behind.

Libraries keep all kinds of files there, so whatever is not known to be something else belongs.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from reshard._containers.json_files import read_object, weight_map_in
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import Error
from reshard._edits.adapters.settings import ADAPTER_CONFIG
from reshard._formats.common.libraries import libraries, library_of
from reshard._formats.common.model_files import (
    has_settings,
    is_weights_name,
    library_models,
    listed_folders,
    lone_files,
)
from reshard._formats.common.parts import bare_name, is_index, is_part
from reshard._formats.common.single_files import entries_of, load_tree
from reshard._formats.contract import Source
from reshard._formats.folders.configs import CONFIG
from reshard._formats.folders.copying import (
    OF_ANOTHER,
    folders_of,
    is_earlier_result,
    is_other_checkpoint,
)
from reshard._formats.folders.discovery import detect_format, markers
from reshard._formats.folders.rivals import without_links
from reshard._formats.folders.saves import named_like_any
from reshard._formats.folders.state_names import is_state_name
from reshard._formats.registry import merged_format
from reshard._storage import files

_COPY = "another copy of the weights"
_OF_RUN = "a file of the training run, not of the model"
_OF_A_STEP = "trainer_state.json"
_EXPORTS = Regex(
    r"((\w*(tf|flax|rust|pytorch|coder|past)_)?model.*\.(onnx(.data)?|h5|msgpack|ot|flashpack)"
    r"|openvino_.*\.(bin|xml))(\.index\.json)?|.*\.(gguf|tflite|nemo)"
)
_EXPORT_FOLDERS = Regex(r"onnx|openvino|coreml|gguf|metal|original|.*\.mlpackage")
_STEPS = Regex(r"(?i)(checkpoints?|ckpts?|(global_?)?steps?|epochs?|iter(ation)?s?)([-_=]?\d.*)?")
_RUN_FILES = Regex(
    r"(?i)(all|train|eval|test|predict)_results\.json|events\.out\..*|.*\.(log|out|err|slurm|sbatch)"
    r"|(train|finetune|run)\w*\.(py|sh)"
)
_RUN_FOLDERS = Regex(r"(?i)runs?|(\w+_)?logs?|wandb|swanlog|tensorboard|tb|mlruns|v?env")
_FILES_IN_A_RUN = Regex(r"(?i).*\.(jsonl|parquet|arrow|zip|tar|tgz|gz|zst|ipynb|sh)")
_FOLDERS_IN_A_RUN = Regex(r"(?i)data(sets?)?|eval(s|uation)?|(result|output|sample|completion)s?")
"""These are the run's where there was one. A published model may keep its voices in `data/`."""
_COMPONENT = Regex(
    r"(?i)(.*[-_])?((en|de)coder|tokenizer|vae|codec|vocoder|tower|projector|head|draft|mtp"
    r"|assistant|classifier|talker|lora|adapters?)([-_].*)?"
)
"""A model's components, which may well have its own architecture."""
_FOLDED_ADAPTER = r"adapter_(model|\d+)\.pt"
"""torchtune saves its adapter so, and once more for peft, beside weights that have it folded in."""
_NUMBERED_MODEL = Regex(r"(pytorch_)?model_\d+\.(safetensors|bin)")
"""accelerate saves its second model so."""


class Belongings:
    """Judges each file and folder below a model's own. `merge` leaves the training run behind."""

    def __init__(self, source: Checkpoint, result_file: str, folder: Source, merging: bool) -> None:
        self._source, self._folder, self._merging = source, folder, merging
        self._library = library_of(result_file)
        self._of_formats: dict[str, set[str]] = {}
        self._own_folders = {"", *folders_of(source.source.files)}
        self._is_described = has_settings(folder) or bool(
            self._library and self._library.is_adapter
        )

    def why_left(self, folder: Source, relative: str) -> str | None:
        """Judge what lies in `folder`, at the path `relative` from the model's."""
        inner, _, name = relative.rpartition("/")
        if inner not in self._own_folders and self._is_sub_model(relative.partition("/")[0]):
            return None
        if folder.listing[name].is_folder:
            why = None if relative in self._own_folders else self._of_folder(folder, name, relative)
        else:
            why = self._of_file(folder, name, is_beside_weights=inner in self._own_folders)
        if why is None and self._merging and not self._is_described:
            return "no config shows that it belongs to the model"
        return why

    def _is_sub_model(self, name: str) -> bool:
        """Whether a manifest lists a subfolder, or it is a further adapter, as peft saves those."""
        if name in self._listed:
            return True
        listing = self._folder.child(name).listing
        is_adapter = ADAPTER_CONFIG in listing and ADAPTER_CONFIG in self._folder.listing
        return is_adapter and not _STEPS.fullmatch(name) and _OF_A_STEP not in listing

    @cached_property
    def _listed(self) -> list[str]:
        return listed_folders(self._folder)

    def _of_folder(self, parent: Source, name: str, relative: str) -> str | None:
        if name == relative and self._is_sub_model(name):
            return None
        folder = parent.child(name)
        if _EXPORT_FOLDERS.fullmatch(name):
            return _COPY
        if (_STEPS.fullmatch(name) and name[-1].isdigit()) or self._is_checkpoint(folder, name):
            return OF_ANOTHER
        is_of_run = _shows_run(name, is_folder=True) or name.startswith(".")
        is_of_run = is_of_run or (self._is_run and bool(_FOLDERS_IN_A_RUN.fullmatch(name)))
        return _OF_RUN if self._merging and is_of_run else None

    @cached_property
    def _is_run(self) -> bool:
        return any(_shows_run(name, at.is_folder) for name, at in self._folder.listing.items())

    def _is_checkpoint(self, folder: Source, name: str) -> bool:
        """Tell a step or an earlier result from a sub-model, which has other weights."""
        models = library_models(folder)
        kind = detect_format(folder)
        if not models and kind is None:
            return is_other_checkpoint(folder) or self._has_copy_of_model(folder)
        if not models or not (kind is None or kind.is_merged):
            return True
        if _STEPS.fullmatch(name) or {*markers(), _OF_A_STEP} & folder.listing.keys():
            return True
        if _COMPONENT.fullmatch(name):
            return False
        library = library_of(models[0])
        if library and library.is_adapter and library is not self._library:
            return True
        with suppress(Error):
            if self._has_same_config(folder):
                return True
            model = merged_format().read(replace(folder, file=models[0], is_whole_model=True))
            return self._is_same_model(model.weight_shapes())
        return True

    def _has_copy_of_model(self, folder: Source) -> bool:
        """Whether it is an earlier result, whose weights have kept a name that no library has."""
        own = bare_name(self._source.source.model_file)
        names = (name for name in lone_files(folder) if bare_name(name) == own)
        return any(self._holds_same_model(folder, name) for name in names)

    def _has_same_config(self, folder: Source) -> bool:
        own = self._source.config
        if own is None or CONFIG not in folder.listing or "model_type" not in own.values:
            return False
        theirs = read_object(folder.path(CONFIG), folder.reader)
        return all(own.values.get(key) == theirs.get(key) for key in ("model_type", "hidden_size"))

    def _of_file(self, folder: Source, name: str, is_beside_weights: bool) -> str | None:
        if self._merging and self._is_of_run(name):
            return _OF_RUN
        if not is_beside_weights and _COMPONENT.fullmatch(files.basename(folder.folder)):
            return None  # Its weights may be there only as ONNX, or as a link.
        return self._of_further_weights(folder, name, is_beside_weights)

    def _of_further_weights(self, folder: Source, name: str, is_beside_weights: bool) -> str | None:
        if _EXPORTS.fullmatch(name) or self._is_link_to_weights(folder, name):
            return _COPY
        if is_beside_weights and (why := self._of_library_file(folder, name)):
            return why
        if name in markers() or (is_beside_weights and name in self._named_like_any(folder)):
            return OF_ANOTHER
        if not is_weights_name(name) or (not is_beside_weights and library_of(name)):
            return None  # A sub-model has been judged with its folder.
        return OF_ANOTHER if self._is_other_save(folder, name) else None

    def _is_of_run(self, name: str) -> bool:
        if _shows_run(name, is_folder=False) or name.startswith("."):
            return True
        # A config of transformers names its own code, which is copied with it.
        is_code_known = not self._source.model.is_of_other_library and not self._listed
        is_script = name.endswith(".py") and is_code_known
        return self._is_run and (is_script or bool(_FILES_IN_A_RUN.fullmatch(name)))

    def _is_link_to_weights(self, folder: Source, name: str) -> bool:
        size, sizes = folder.listing[name].size, self._source.source.files
        own = [self._folder.path(file) for file in sizes if sizes[file] == size]
        return any(len(without_links([path, folder.path(name)])) == 1 for path in own)

    def _named_like_any(self, folder: Source) -> set[str]:
        if folder.folder not in self._of_formats:
            self._of_formats[folder.folder] = named_like_any(folder)
        return self._of_formats[folder.folder]

    def _is_other_save(self, folder: Source, name: str) -> bool:
        if is_earlier_result(folder, name):
            return True
        # A trainer resumes from such files as ema.pt, so `convert` carries them.
        may_resume = ".safetensors" not in name or _NUMBERED_MODEL.fullmatch(name)
        return (self._merging or not may_resume) and self._holds_same_model(folder, name)

    def _of_library_file(self, folder: Source, name: str) -> str | None:
        library = library_of(name) if is_weights_name(name) else None
        if library is not None and (library is self._library or not library.is_adapter):
            return _COPY
        if library is None and name not in (self._library.settings if self._library else ()):
            library = next((own for own in libraries() if name in own.settings), None)
        if library is None:
            return None
        has_weights = library in map(library_of, folder.listing)
        if not library.is_adapter:
            return _COPY if has_weights else None
        if self._keeps_adapter(folder, has_weights):
            return None
        return "an adapter beside the model, which the result is loaded without"

    def _keeps_adapter(self, folder: Source, has_weights: bool) -> bool:
        """transformers adds an adapter that lies beside a model, unless that would be twice."""
        stored = self._source.source.model_file
        if not stored:  # A pipeline.
            return True
        if library_of(stored) is not self._library:
            return False
        is_in_weights = folder.names(_FOLDED_ADAPTER) or any("lora_" in n for n in self._shapes)
        return not self._merging or (has_weights and not is_in_weights)

    def _holds_same_model(self, folder: Source, name: str) -> bool:
        with suppress(Error):
            if is_index(name):
                listed = weight_map_in(read_object(folder.path(name), folder.reader), name)
                return self._is_same_model({key: self._shapes.get(key) for key in listed})
            entries = entries_of(load_tree(folder.reader.open(folder.path(name))), name)
            shapes = {e.name: e.tensor.shape for e in entries if e.kind is Kind.WEIGHT}
            is_own_part = is_part(name) and bool(shapes) and shapes.items() <= self._shapes.items()
            return is_own_part or self._is_same_model(shapes)
        return False

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        return self._source.weight_shapes()

    def _is_same_model(self, shapes: Mapping[str, Shape | None]) -> bool:
        return 2 * len(shapes.items() & self._shapes.items()) >= len(self._shapes)


def _shows_run(name: str, is_folder: bool) -> bool:
    if is_folder:
        return bool(is_state_name(name) or _RUN_FOLDERS.fullmatch(name) or _STEPS.fullmatch(name))
    return is_state_name(name) or bool(_RUN_FILES.fullmatch(name))
