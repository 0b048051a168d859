"""The files that go with a config: the tokenizer, the processor, the code and further modules."""

import re
from collections.abc import Iterable, Iterator

from reshard._containers.json_files import json_bytes, nested_items
from reshard._core.facts import ModelConfig, ModelInfo
from reshard._core.output import OutputFile
from reshard._formats.common.model_files import is_model_name, listed_folders
from reshard._formats.contract import Source, Target
from reshard._formats.folders.configs import CONFIG
from reshard._formats.folders.copying import copy_of
from reshard._formats.folders.diagnosis import is_lfs_pointer
from reshard._storage import files

VOCABULARY_FILES = (
    r"tekken\.json",
    r"(?!\._).*tokenizer.*\.(json|model|txt|tiktoken)(\.v\d\w*)?|(?!\._).*\.(tiktoken|spm)",
    r"vocab.*\.(json|txt|bpe)|merges\.txt|bpe\.codes|(spiece|spm|sentencepiece.*|tiktoken)\.model",
)
QUANTIZER_FILES = r".*quant.*_config\.json|quanto_qmap\.json|quantization_map\.json|recipe\.yaml"
WITH_CONFIG = (
    *VOCABULARY_FILES,
    QUANTIZER_FILES,
    r"generation_config\.json|(special_tokens_map|added_tokens|normalizer)\.json|(?!\._).*\.jinja",
    r"chat_template\.json|(?!\._).*processor_config\.json",
    r"(configuration|modeling|tokenization|\w*processing|feature_extraction|generation)_\w+\.py",
    r"additional_chat_templates/.*\.jinja",
)
_RELATIVE_IMPORT = rb"(?m)^\s*from\s+\.(\w+)\s+import|^\s*from\s+\.\s+import\s+(\w+)"
_PLAIN_JSON = re.compile(rb"[\s{][^\0]")
_LONGEST_MODULE, _LONGEST_POINTER = 10_000_000, 200
MODULE_SETTINGS = r"modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json"


def has_tokenizer(beside: Iterable[OutputFile]) -> bool:
    return any(re.fullmatch(own, file.name) for file in beside for own in VOCABULARY_FILES)


def config_files(
    config: ModelConfig, model: ModelInfo, target: Target, left_out: dict[str, str]
) -> Iterator[OutputFile]:
    # transformers takes no byte-order mark, and no UTF-16.
    if config.path and not config.edited and _PLAIN_JSON.match(files.small_content(config.path, 2)):
        yield copy_of(CONFIG, config.path)
    else:
        yield OutputFile(CONFIG, json_bytes(config.values))
    folder = files.parent(config.path) if config.path else model.tokenizer_folder
    if folder is None:
        return
    beside = Source(folder, target.reader)
    names = {name for pattern in WITH_CONFIG for name in beside.matching(pattern)}
    for name in set(files.names_in(beside.folder)) - beside.listing.keys():
        if goes_with_config(name):
            left_out[name] = f"{name} is a link to a missing file"
    for name in sorted(names | _model_code(beside, [*names, *_modules_named(config)])):
        copy = copy_of(name, beside.path(name))
        if copy.size < _LONGEST_POINTER and is_lfs_pointer(beside.path(name), beside.reader):
            left_out[name] = f"{name} is only a git-lfs pointer"
        else:
            yield copy


def _modules_named(config: ModelConfig) -> list[str]:
    """List the files of the model's own code, which `auto_map` names as `module.Class`."""
    classes = [v for _, v in nested_items(config.values.get("auto_map")) if isinstance(v, str)]
    return [f"{module}.py" for name in classes for module in re.findall(r"(\w+)\.\w+", name)]


def _model_code(folder: Source, names: Iterable[str]) -> set[str]:
    """Find the Python files among `names`, and all that they import from the folder."""
    pending, found = [name for name in names if name.endswith(".py")], set()
    while pending:
        module = pending.pop()
        if module in folder.listing and module not in found:
            found.add(module)
            if 0 < (size := folder.listing[module].size) <= _LONGEST_MODULE:
                code = folder.reader.open(folder.path(module)).read(0, size)
                imports = re.findall(_RELATIVE_IMPORT, code)
                pending += (f"{(a or b).decode()}.py" for a, b in imports)
    return found


def goes_with_config(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in WITH_CONFIG)


def module_files(
    folder: Source, is_of_this_save: bool, left_out: dict[str, str]
) -> Iterator[OutputFile]:
    """List what sentence-transformers runs after the model, lest it guess a pooling."""
    modules = listed_folders(folder)
    names = [name for module in modules for name in folder.matching(f"{re.escape(module)}/[^.].*")]
    trained = [name for name in names if is_model_name(files.basename(name))]
    if trained and not is_of_this_save:
        why = "the modules of the config's own model, whose weights the training may have changed"
        left_out |= dict.fromkeys((folder.path(module) for module in modules), why)
    elif names:
        yield from (copy_of(n, folder.path(n)) for n in (*folder.matching(MODULE_SETTINGS), *names))
