"""Write one 1 GiB float32 tensor with torch's own DCP writer: python make_large_tensor.py OUT"""

import sys

import torch
import torch.distributed.checkpoint as dcp

if __name__ == "__main__":
    torch.manual_seed(0)
    dcp.save({"weight": torch.rand(16384, 16384)}, checkpoint_id=sys.argv[1], no_dist=True)
