"""torch's own DCP functions, in this process."""

import tempfile
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.oracles import dcp_load


def save(state, folder, **writer_options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **writer_options), no_dist=True)
    return folder


def tensors_of(folder):
    """By flat key. Elements that no chunk covers come out as bytes 0xAB."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return dcp_load.load(folder, 0xAB)


def tree_in(folder):
    """The nested state dict, as torch rebuilds it from the index."""
    with tempfile.NamedTemporaryFile() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp_to_torch_save(folder, file.name)
        return torch.load(file.name, weights_only=False)


def index_of(folder):
    return dcp.FileSystemReader(folder).read_metadata()


def chunks_of(folder):
    """The chunks of each tensor that hold any element, each with its file."""
    index = index_of(folder)
    files = {(at.fqn, at.offset): info.relative_path for at, info in index.storage_data.items()}
    return {
        key: sorted(
            (tuple(chunk.offsets), tuple(chunk.sizes), files[key, chunk.offsets])
            for chunk in entry.chunks
            if chunk.sizes.numel()
        )
        for key, entry in index.state_dict_metadata.items()
        if hasattr(entry, "chunks")
    }
