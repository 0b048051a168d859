"""paddle_step FOLDER: Paddle's own AdamW resumes the checkpoint, and takes one step.

It saves the weights after that step as FOLDER.safetensors, and as FOLDER-control.safetensors after
a step for which the first moments were dropped.
"""

import sys

import paddle
import paddle.distributed as dist
from safetensors.paddle import save_file


def model_for(folder):
    model = paddle.nn.Layer()
    for key, [shard, *_] in paddle.load(f"{folder}/0.metadata").state_dict_metadata.items():
        *path, last = key.split(".")
        if last in ("weight", "bias"):
            layer = model
            for name in path:
                layer = layer._sub_layers.setdefault(name, paddle.nn.Layer())
            layer.add_parameter(last, layer.create_parameter(list(shard.global_shape)))
    return model


def step(model, optimizer):
    sum((p * paddle.sin(7 * p).detach()).sum() for p in model.parameters()).backward()
    optimizer.step()
    optimizer.clear_grad()


if __name__ == "__main__":
    for control in ("", "-control"):
        model = model_for(sys.argv[1])
        decayed = {p.name for p in model.parameters() if p.ndim > 1}
        optimizer = paddle.optimizer.AdamW(
            0.02,
            0.8,
            0.95,
            parameters=model.parameters(),
            weight_decay=0.1,
            apply_decay_param_fun=decayed.__contains__,
        )
        step(model, optimizer)  # Creates the state that is to be filled.
        weights = model.sharded_state_dict()
        state = optimizer.sharded_state_dict(weights)
        dist.load_state_dict({**weights, **state}, sys.argv[1])
        for key in (key for key in state if control and "moment1" in key):
            state[key].local_tensor.zero_()
        step(model, optimizer)
        save_file(dict(model.state_dict()), f"{sys.argv[1]}{control}.safetensors")
