"""python dcp_load.py CKPT OUT.safetensors

Loads every tensor of a torch.distributed.checkpoint folder in full with torch's own dcp.load, and writes them under their flat keys.
CKPT holds .metadata, or one __R.metadata per rank, or HuggingFaceStorageWriter's safetensors files.
Non-tensor values are loaded too, so a broken one fails, but are not written. They are unpickled without restriction: trusted input only.
dcp.load is silent about elements that no chunk covers, so this loads twice over different fill bytes and fails if the results differ.
"""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file


class OneRankReader(dcp.FileSystemReader):
    def __init__(self, path, saved_rank):
        super().__init__(path)
        self.saved_rank = saved_rank

    def read_metadata(self, *args, **kwargs):
        return super().read_metadata(rank=self.saved_rank)


def readers(folder):
    if (folder / ".metadata").exists():
        return [dcp.FileSystemReader(folder)]
    if ranks := sorted(int(p.stem[2:]) for p in folder.glob("__*.metadata")):
        return [OneRankReader(folder, rank) for rank in ranks]
    if any(folder.glob("*.safetensors")):
        return [dcp.HuggingFaceStorageReader(str(folder))]
    sys.exit(f"{folder}: no .metadata, __R.metadata or safetensors files")


def raw(tensor):
    return tensor.view(-1).view(torch.uint8)


def load(folder, fill):
    tensors = {}
    for reader in readers(folder):
        entries = reader.read_metadata().state_dict_metadata
        for key, entry in entries.items():
            if isinstance(entry, dcp.TensorStorageMetadata) and key not in tensors:
                tensors[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
                raw(tensors[key]).fill_(fill)
        dcp.load({key: tensors.get(key) for key in entries}, storage_reader=reader, no_dist=True)
    return tensors


def main():
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    first, second = (load(Path(sys.argv[1]), fill) for fill in (0, 1))
    if holes := [key for key in first if not torch.equal(raw(first[key]), raw(second[key]))]:
        sys.exit(f"chunks do not cover: {', '.join(holes)}")
    save_file(first, sys.argv[2])
    print(f"{len(first)} tensors")


if __name__ == "__main__":
    main()
