"""The index of a DeepSeek-V3-shaped run, with sparse data files: make_huge_index.py OUT.

torch's own classes and pickle write it. By default it has 61 layers, 256 experts and over a million
chunks: experts are cut 22 ways, and all else 176 ways.
"""

import argparse
import pickle
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

HIDDEN, VOCAB, DENSE_LAYERS, FRAMING = 7168, 129280, 3, 1577
EXPERT_RANKS, EXPERT_GROUPS = 22, 8
ATTENTION = {
    "q_a_proj": (1536, HIDDEN),
    "q_a_layernorm": (1536,),
    "q_b_proj": (24576, 1536),
    "kv_a_proj_with_mqa": (576, HIDDEN),
    "kv_a_layernorm": (512,),
    "kv_b_proj": (32768, 512),
    "o_proj": (HIDDEN, 16384),
}


def mlp(prefix, width):
    yield from ((f"{prefix}.{part}_proj.weight", (width, HIDDEN)) for part in ("gate", "up"))
    yield f"{prefix}.down_proj.weight", (HIDDEN, width)


def parameters(layers, experts):
    """Each with the ranks that share it."""
    everyone = range(EXPERT_RANKS * EXPERT_GROUPS)
    yield "model.embed_tokens.weight", (VOCAB, HIDDEN), everyone
    for layer in range(layers):
        at = f"model.layers.{layer}"
        dense = [(f"{at}.self_attn.{name}.weight", shape) for name, shape in ATTENTION.items()]
        dense += [
            (f"{at}.{name}_layernorm.weight", (HIDDEN,)) for name in ("input", "post_attention")
        ]
        if layer < DENSE_LAYERS:
            dense += mlp(f"{at}.mlp", 18432)
        else:
            dense += [
                (f"{at}.mlp.gate.weight", (experts, HIDDEN)),
                *mlp(f"{at}.mlp.shared_experts", 2048),
            ]
        yield from ((name, shape, everyone) for name, shape in dense)
        for expert in range(experts * (layer >= DENSE_LAYERS)):
            first = expert * EXPERT_GROUPS // experts * EXPERT_RANKS
            for name, shape in mlp(f"{at}.mlp.experts.{expert}", 2048):
                yield name, shape, range(first, first + EXPERT_RANKS)
    yield "model.norm.weight", (HIDDEN,), everyone
    yield "lm_head.weight", (VOCAB, HIDDEN), everyone


def main(out, layers, experts):
    tensors, places, ends = {}, {}, {}
    for name, (rows, *rest), ranks in parameters(layers, experts):
        step, chunks = -(-rows // len(ranks)), []
        for rank, start in zip(ranks, range(0, rows, step), strict=False):
            offset = torch.Size([start, *[0] * len(rest)])
            sizes = torch.Size([min(step, rows - start), *rest])
            file, length = f"__{rank}_0.distcp", 2 * sizes.numel() + FRAMING
            places[dcp.MetadataIndex(name, offset, len(chunks))] = _StorageInfo(
                file, ends.get(file, 0), length
            )
            ends[file] = ends.get(file, 0) + length
            chunks.append(dcp.ChunkStorageMetadata(offset, sizes))
        properties = dcp.TensorProperties(torch.bfloat16)
        tensors[name] = dcp.TensorStorageMetadata(properties, torch.Size([rows, *rest]), chunks)
    out.mkdir()
    for file, size in ends.items():
        with open(out / file, "wb") as data:
            data.truncate(size)
    with open(out / ".metadata", "wb") as index:
        pickle.dump(dcp.Metadata(tensors, {name: (name,) for name in tensors}, places), index)
    print(f"{len(tensors):,} tensors, {len(places):,} chunks, {sum(ends.values()) / 1e12:.2f} TB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=61)
    parser.add_argument("--experts", type=int, default=256)
    main(**vars(parser.parse_args()))
