"""What in a finished model's folder belongs to the model, and why the rest stays behind.

Libraries keep all kinds of files there, so whatever is not known to be something else belongs.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from reshard._containers.json_files import read_object, weight_map_in
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import Error
from reshard._edits.adapters import ADAPTER_CONFIG
from reshard._formats.common.libraries import libraries, library_of
from reshard._formats.common.model_files import (
    has_settings,
    is_weights_name,
    library_models,
    listed_folders,
)
from reshard._formats.common.parts import is_index, is_part
from reshard._formats.common.single_files import load_tree
from reshard._formats.contract import Source
from reshard._formats.folders.configs import CONFIG
from reshard._formats.folders.copying import (
    OF_ANOTHER,
    folders_of,
    is_earlier_result,
    is_other_checkpoint,
)
from reshard._formats.folders.discovery import detect_format, markers
from reshard._formats.folders.rivals import entries_of, is_state_folder
from reshard._formats.folders.saves import named_like_any
from reshard._formats.registry import merged_format

_COPY = "another copy of the weights"
_OF_RUN = "a file of the training run, not of the model"
_EXPORTS = re.compile(
    r"(\w*model.*\.(onnx|onnx_data|onnx\.data|h5|msgpack|ot|flashpack)|openvino_.*\.(bin|xml))"
    r"(\.index\.json)?|.*\.(gguf|tflite|nemo)"
)
_EXPORT_FOLDERS = re.compile(r"onnx|openvino|coreml|gguf|metal|original|.*\.mlpackage")
_STEPS = re.compile(
    r"(?i)(checkpoints?|ckpts?|(global_?)?steps?|epochs?|iter(ation)?s?)([-_=]?\d.*)?"
)
_RUN_FILES = re.compile(
    r"(?i)(training_args|(latest_)?train(er|ing)?_state|recipe_state|(lr_)?scheduler|scaler|sampler"
    r"|optim(izer)?|rng_state|random_states|custom_checkpoint|dl_state_dict)(_\d+)?"
    r"\.(json|bin|pt|pth|pkl|ckpt|pdparams|pdopt|safetensors)"
    r"|(all|train|eval|test|predict)_results\.json|events\.out\..*|\..*"
    r"|.*\.(log|out|err|jsonl|parquet|arrow|zip|tar|tgz|gz|zst|ipynb)"
)
_SCRIPTS = re.compile(r".*\.(py|sh|slurm|sbatch)")
_RUN_FOLDERS = re.compile(
    r"(?i)runs?|(\w+_)?logs?|wandb|swanlog|tensorboard|tb|mlruns|data(sets?)?|eval(s|uation)?"
    r"|results?|outputs?|samples|completions|v?env|\..*"
)
_NUMBERED_MODEL = re.compile(r"(pytorch_)?model_\d+\.(safetensors|bin)")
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
        return is_adapter and not _STEPS.fullmatch(name) and "trainer_state.json" not in listing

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
        is_of_run = _RUN_FOLDERS.fullmatch(name) or _STEPS.fullmatch(name) or is_state_folder(name)
        return _OF_RUN if self._merging and is_of_run else None

    def _is_checkpoint(self, folder: Source, name: str) -> bool:
        """Tell a step or an earlier result from a sub-model, which has other weights."""
        models = library_models(folder)
        kind = detect_format(folder)
        if not models or not (kind is None or kind.is_merged):
            return is_other_checkpoint(folder)
        if _STEPS.fullmatch(name) or any(marker in folder.listing for marker in markers()):
            return True
        library = library_of(models[0])
        if library and library.is_adapter and library is not self._library:
            return True
        with suppress(Error):
            if self._has_same_config(folder):
                return True
            model = merged_format().read(replace(folder, file=models[0], is_whole_model=True))
            return self._is_same_model(set(model.weight_shapes()))
        return True

    def _has_same_config(self, folder: Source) -> bool:
        own = self._source.config
        if own is None or CONFIG not in folder.listing or "model_type" not in own.values:
            return False
        theirs = read_object(folder.path(CONFIG), folder.reader)
        return all(own.values.get(key) == theirs.get(key) for key in ("model_type", "hidden_size"))

    def _of_file(self, folder: Source, name: str, is_beside_weights: bool) -> str | None:
        if self._merging and self._is_of_run(name):
            return _OF_RUN
        if _EXPORTS.fullmatch(name):
            return _COPY
        if is_beside_weights and (why := self._of_library_file(folder, name)):
            return why
        if name in markers() or (is_beside_weights and name in self._named_like_any(folder)):
            return OF_ANOTHER
        return OF_ANOTHER if is_weights_name(name) and self._is_other_save(folder, name) else None

    def _is_of_run(self, name: str) -> bool:
        if not _SCRIPTS.fullmatch(name):
            return _RUN_FILES.fullmatch(name) is not None
        # A config of transformers names its own code, which is copied with it.
        return not self._source.model.is_of_other_library and not self._listed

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
        library = library or next((own for own in libraries() if name in own.settings), None)
        if library is None:
            return None
        if library is self._library:
            return None
        has_weights = library in map(library_of, folder.listing)
        # torchtune saves the adapter beside weights that have it folded in already.
        is_same_library = library_of(self._source.source.model_file) is self._library
        if library.is_adapter and (self._merging or not is_same_library):
            return "an adapter beside the model, which the result is loaded without"
        return _COPY if has_weights and not library.is_adapter else None

    def _holds_same_model(self, folder: Source, name: str) -> bool:
        with suppress(Error):
            if is_index(name):
                index = read_object(folder.path(name), folder.reader)
                return self._is_same_model(set(weight_map_in(index, name)))
            entries = entries_of(load_tree(folder.reader.open(folder.path(name))), name)
            names = {entry.name for entry in entries if entry.kind is Kind.WEIGHT}
            return self._is_same_model(names) or (is_part(name) and names <= self._names)
        return False

    @cached_property
    def _names(self) -> set[str]:
        return set(self._source.weight_shapes())

    def _is_same_model(self, names: set[str]) -> bool:
        return 2 * len(names & self._names) >= len(self._names)
