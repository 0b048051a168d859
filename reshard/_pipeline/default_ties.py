"""A head that a model with towers ties only by its class's default."""

from collections.abc import Iterator

from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.ties import EMBEDDING, HEAD
from reshard._models.model import Model, model_of
from reshard._pipeline.goal import Job

_TIE = "tie_word_embeddings"


def untied_if_apart(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Untie a head that differs from the embedding, as transformers does on loading."""
    model = model_of(checkpoint.config)
    if model is None or model.family.file.tied is None or not _may_be_default(model):
        return checkpoint
    from reshard._edits.adapters.ties import untied

    for head, embedding in _ends_in(checkpoint) if model.flag(_TIE) else ():
        if not job.are_equal(head.tensor, embedding.tensor):
            return checkpoint.with_model(config=untied(model.config)).note(
                f"Changed the config: {_TIE} is false, since {head.name} differs from "
                f"{embedding.name}"
            )
    return checkpoint


def _may_be_default(model: Model) -> bool:
    """transformers 5 saves the default of a silent config, beside the language model's own."""
    values = model.config.values
    inner = values.get(model.family.file.settings_in)
    return _TIE not in values or (isinstance(inner, dict) and inner.get(_TIE) is False)


def _ends_in(checkpoint: Checkpoint) -> Iterator[tuple[Entry, Entry]]:
    """Pair each head with the embedding of its shape, in any naming."""
    shapes, entries = checkpoint.weight_shapes(), checkpoint.entries
    for head in filter(HEAD.search, shapes):
        for name in filter(EMBEDDING.search, shapes):
            if shapes[name] == shapes[head]:
                yield entries[head], entries[name]
