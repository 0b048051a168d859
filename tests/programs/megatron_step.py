"""megatron_step FOLDER...: Megatron's own optimizer resumes each checkpoint, and takes one step.

It saves the logits after that step as FOLDER.npy, and as FOLDER-control.npy after a step for which
the first moments were dropped.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from tests.corpus.make.make_megatron import cpu_patches, no_transformer_engine_patches
from tests.oracles.megatron_logits import build
from tests.programs.torch_ranks import on_ranks


def step(folder, is_control):
    from megatron.core import dist_checkpointing, mpu
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    model = build(json.loads((folder / "config.json").read_text()))
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True)
    wrapped = DistributedDataParallel(model.config, settings, model)
    # All of these hyperparameters are wrong, until the checkpoint's are loaded.
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1, weight_decay=0.5, clip_grad=0, use_distributed_optimizer=True),
        [wrapped],
    )
    optimizer.step()  # Without Transformer Engine, this is what creates the state to be filled.
    [path] = map(str, folder.glob("iter_*"))
    metadata = dict(dist_checkpointing.load_content_metadata(path))
    metadata["dp_cp_group"] = mpu.get_data_parallel_group(with_context_parallel=True)
    wanted = {"model": model.sharded_state_dict(metadata=metadata)}
    wanted["optimizer"] = optimizer.sharded_state_dict(wanted, is_loading=True, metadata=metadata)
    state = dist_checkpointing.load(wanted, path)
    model.load_state_dict(state["model"], strict=False)
    optimizer.load_state_dict(state["optimizer"])
    for moments in optimizer.optimizer.state.values() if is_control else ():
        moments["exp_avg"].zero_()
    for parameter in model.parameters():
        parameter.main_grad.copy_(torch.sin(7 * parameter.data))
    assert optimizer.step()[0]
    tokens, mask = torch.arange(16)[None], torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
    with torch.no_grad():
        np.save(f"{folder}{'-control' * is_control}.npy", model(tokens, tokens, mask)[0].numpy())


def mend_torchs_adam():
    """Megatron expects Transformer Engine's Adam, whose step is in its groups alone."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    real = DistributedOptimizer._set_main_param_and_optimizer_states

    def set_states(self, parameter, tensors):
        group, position = self.model_param_group_index_map[parameter]
        state = self.optimizer.state[self.optimizer.param_groups[group]["params"][position]]
        state["step"] = state["step"].clone()  # One tensor from the groups serves all parameters.
        real(self, parameter, {**tensors, "step": state["step"]})

    DistributedOptimizer._set_main_param_and_optimizer_states = set_states


def step_all(folders):
    from megatron.core import mpu

    mend_torchs_adam()
    mpu.initialize_model_parallel()
    for folder in folders:
        for is_control in (False, True):
            step(Path(folder), is_control)


if __name__ == "__main__":
    cpu_patches()
    from megatron.core import __version__
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    no_transformer_engine_patches(__version__)
    CudaRNGStatesTracker.fork = lambda *arguments: torch.no_grad()
    on_ranks(2, step_all, sys.argv[1:])
