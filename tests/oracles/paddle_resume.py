"""python paddle_resume.py CKPT [CKPT ...]

Trains a small model with the AdamW of any Paddle 3 release, up to step 3 (CPU, one process).
A CKPT that does not exist is saved after step 2 with dist.save_state_dict, and what it should hold
goes to CKPT.truth.safetensors. From one that exists, the run resumes. Either way, CKPT.safetensors
gets the weights after step 3, and a bfloat16 buffer, all in float32.
Prints `ok` or `FAIL` for each, and exits 1 if any failed.
"""

import sys
from pathlib import Path

from judging import holds

# isort: split
import paddle
import paddle.distributed as dist
from safetensors.numpy import save_file


def step(model, optimizer):
    sum((p * paddle.sin(7 * p).detach()).sum() for p in model.parameters()).backward()
    optimizer.step()
    optimizer.clear_grad()


def state_of(model, optimizer):
    """Names the optimizer's tensors as `sharded_state_dict` does from 3.2 on."""
    state = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        for key, tensor in optimizer.state_dict().items():
            if key.startswith(f"{parameter.name}_"):
                state[f"{name}.{key.removeprefix(f'{parameter.name}_')}"] = tensor
    return state


def save(tensors, path):
    save_file({key: tensor.astype("float32").numpy() for key, tensor in tensors.items()}, path)


def judge(rank, ranks, store, folder):
    paddle.Tensor.cuda = lambda self, *a, **k: self  # Before 3.2, each target goes to a GPU.
    paddle.seed(int(folder.exists()))
    model = paddle.nn.Sequential(paddle.nn.Linear(5, 7), paddle.nn.Linear(7, 4))
    model.register_buffer("table", paddle.randn([3, 2]).astype("bfloat16"))
    optimizer = paddle.optimizer.AdamW(0.02, 0.8, 0.95, parameters=model.parameters())
    step(model, optimizer)
    if folder.exists():
        dist.load_state_dict(state_of(model, optimizer), str(folder))
    else:
        step(model, optimizer)
        dist.save_state_dict(state_of(model, optimizer), str(folder))
        save(state_of(model, optimizer), f"{folder}.truth.safetensors")
    step(model, optimizer)
    save(model.state_dict(), f"{folder}.safetensors")


if __name__ == "__main__":
    results = [holds(Path(folder).name, 1, judge, Path(folder)) for folder in sys.argv[1:]]
    sys.exit(not all(results))
