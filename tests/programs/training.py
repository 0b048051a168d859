"""One small training job, under FSDP2 and under DeepSpeed, with the same losses in both."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn


class Network(nn.Module):
    """With a tied weight and a buffer."""

    def __init__(self, seed, extra=None):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(23, 10)
        self.hidden, self.back = nn.Linear(10, 17), nn.Linear(17, 10)
        self.extra = extra() if extra else None
        self.register_buffer("shift", torch.randn(10))
        self.lm_head = nn.Linear(10, 23, bias=False)
        self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.back(self.hidden(self.embed(tokens)).tanh())
        x = x + self.shift.to(x.dtype)
        if self.extra is not None:
            x = x + self.extra(x)[0]
        return nn.functional.cross_entropy(self.lm_head(x).float(), (tokens * 5 + 1) % 23)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.03, betas=(0.8, 0.95), weight_decay=0.1)


def batch(step):
    """Every rank sees all of it, so the losses do not depend on the world size."""
    return torch.randint(23, (24,), generator=torch.Generator().manual_seed(step))


def record(name, losses):
    if dist.get_rank() == 0:
        Path(f"{name}.json").write_text(json.dumps(losses))


def save_tensors(name, tensors):
    if dist.get_rank() == 0:
        save_file(
            {key: value.detach().clone().contiguous() for key, value in tensors.items()}, name
        )


def engine_for(model, zero, groups=None, **config):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Would be compiled.
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    # After a step, ZeRO 3 gathers the small weights that it keeps, and waits only for the last.
    # gloo finishes them in any order, so none are kept.
    buckets["stage3_param_persistence_threshold"] = 0
    config |= {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": buckets | zero,
        "gradient_clipping": 0.0,
    }
    return deepspeed.initialize(
        model=model, optimizer=adam(groups or model.parameters()), config=config
    )[0]


def run_engine(engine, steps):
    losses = []
    for step in steps:
        loss = engine(batch(step))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def run_torch(model, optimizer, steps):
    losses = []
    for step in steps:
        loss = model(batch(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
