"""What the ranks of a job do. `tests/bridge/test_families.py` makes the jobs."""

from pathlib import Path

import torch
from megatron.bridge.training import checkpointing, config, optim
from megatron.bridge.training.state import GlobalState
from megatron.core import dist_checkpointing, mpu
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from megatron.core.utils import unwrap_model

from tests.oracles.bridge import models
from tests.support.tiny_states import MOMENTS, rank_folder


class Trainer:
    """A model in bfloat16 and its distributed optimizer, with the state that the job should have."""

    def __init__(self, job):
        self.job, self.state = job, GlobalState()
        self.state.cfg = whole = _whole_config(models.provider_of(job, torch.bfloat16))
        for part in (whole.ddp, whole.optimizer):
            part.finalize()
        init_num_microbatches_calculator(
            rank=0,
            rampup_batch_size=None,
            global_batch_size=4,
            micro_batch_size=1,
            data_parallel_size=mpu.get_data_parallel_world_size(),
        )
        self.model = models.build(whole.model, for_training=True)
        self.weights = models.tensors_of(self.model)
        self.optimizer, self.schedule = optim.setup_optimizer(
            whole.optimizer, whole.scheduler, self.model, True
        )
        self._fill()

    def _fill(self):
        """A weight that Megatron stores with an offset has the moments of Hugging Face's."""
        fill_weights(self.job, self.model, "zeros")
        offsets = {tensor: tensor.detach().clone() for tensor in self.weights.values()}
        fill_weights(self.job, self.model, "hf")
        self.optimizer.reload_model_params()
        for weight, part, _, state in self._shards():
            plain = (weight.detach().float() - offsets[weight]).flatten()[part]
            state.update({slot: function(plain) for slot, function in MOMENTS.items()})
        for group in self.optimizer.param_groups:
            group["step"] = 1

    def _shards(self):
        """Yields each weight, this rank's part of it, that part's master, and Adam's state of it."""
        for one in getattr(self.optimizer, "chained_optimizers", [self.optimizer]):
            for weight, (group, place) in getattr(one, "model_param_group_index_map", {}).items():
                master = one.optimizer.param_groups[group]["params"][place]
                part = one._get_model_param_range_map(weight)["param"]
                yield weight, slice(part.start, part.end), master, one.optimizer.state[master]

    def everything(self):
        names = {tensor: key for key, tensor in self.weights.items()}
        found = dict(self.weights)
        for weight, _, master, state in self._shards():
            found[(*names[weight], "master")] = master
            found |= {(*names[weight], slot): state[slot] for slot in MOMENTS}
        return found


def _whole_config(provider):
    schedule = config.SchedulerConfig(
        lr_decay_style="constant", start_weight_decay=0.1, end_weight_decay=0.1
    )
    schedule.lr_warmup_steps, schedule.lr_decay_steps, schedule.wd_incr_steps = 0, 400, 400
    return config.ConfigContainer(
        model=provider,
        train=config.TrainingConfig(micro_batch_size=1, global_batch_size=4),
        optimizer=config.OptimizerConfig(
            lr=0.01,
            min_lr=0.0,
            weight_decay=0.1,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=True,
        ),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=True),
        scheduler=schedule,
        dataset=None,
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(),
        checkpoint=config.CheckpointConfig(async_save=False),
    )


def fill_weights(job, model, source):
    if job["judge"]["mappings"]:
        models.import_weights(model, job[source])
    else:
        load_strictly(job[f"converted_{source}"], model)


def _by_chunk(model):
    chunks = unwrap_model(model)
    return {f"model{number if chunks[1:] else ''}": chunk for number, chunk in enumerate(chunks)}


def load_strictly(folder, model, optimizer=None):
    """Only an `_extra_state` may be left unread: which modules have one depends on the release."""
    [folder] = [str(path) for path in Path(folder).iterdir() if path.is_dir()]
    metadata = dict(dist_checkpointing.load_content_metadata(folder) or {})
    metadata["dp_cp_group"] = mpu.get_data_parallel_group(with_context_parallel=True)
    chunks = _by_chunk(model)
    wanted = {key: chunk.sharded_state_dict(metadata=metadata) for key, chunk in chunks.items()}
    if optimizer:
        wanted["optimizer"] = optimizer.sharded_state_dict(
            wanted, is_loading=True, metadata=metadata
        )
    state, unread, absent = dist_checkpointing.load(wanted, folder, strict="return_all")
    assert not absent, f"the checkpoint lacks {sorted(absent)}"
    unread = sorted(key for key in unread if not key.endswith(("_extra_state", "common_state")))
    assert not unread, f"the model does not read {unread}"
    for key, chunk in chunks.items():
        result = chunk.load_state_dict(state[key], strict=False)
        wrong = [name for names in result for name in names if "_extra_state" not in name]
        assert not wrong, f"load_state_dict misses or does not expect {wrong}"
    if optimizer:
        optimizer.load_state_dict(state["optimizer"])


def save(job):
    """Bridge saves named state to `folder`, and its default to `flat`. Ranks' own go to `legacy`."""
    trainer = Trainer(job)
    trainer.state.train_state.step = 1
    saving = trainer.state.cfg.checkpoint
    for name in ("folder", "flat"):
        saving.save, saving.dist_ckpt_optim_fully_reshardable = job[name], name == "folder"
        checkpointing.save_checkpoint(
            trainer.state, trainer.model, trainer.optimizer, trainer.schedule, 0
        )
    place = {
        "tp": mpu.get_tensor_model_parallel_rank(),
        "pp": mpu.get_pipeline_model_parallel_rank(),
        "ep": mpu.get_expert_model_parallel_rank(),
    }
    folder = Path(job["legacy"], "iter_0000001", rank_folder(job["layout"], place))
    folder.mkdir(parents=True)
    chunks = _by_chunk(trainer.model)
    state = {key: chunk.state_dict_for_save_checkpoint() for key, chunk in chunks.items()}
    torch.save(state | {"checkpoint_version": 3.0, "iteration": 1}, folder / "model_optim_rng.pt")
    Path(job["legacy"], "latest_checkpointed_iteration.txt").write_text("1")


def load(job):
    """The checkpoint in `folder` must restore every weight, master and moment."""
    trainer = Trainer(job)
    expected = {key: tensor.detach().clone() for key, tensor in trainer.everything().items()}
    models.spoil(trainer.everything().values())
    load_strictly(job["folder"], trainer.model, trainer.optimizer)
    found = trainer.everything()
    wrong = [key for key, tensor in expected.items() if not torch.equal(found[key], tensor)]
    assert not wrong, f"{len(wrong)} of {len(expected)} tensors differ: {wrong}"


@torch.no_grad()
def logits(job):
    """Runs the checkpoint in `folder` in float32 on the tensors in `inputs`, and saves to `out`."""
    model = models.build(models.provider_of(job, torch.float32), for_training=False)
    models.spoil(models.tensors_of(model).values())
    load_strictly(job["folder"], model)
    inputs = torch.load(job["inputs"])
    length = inputs["input_ids"].shape[1]
    usual = {
        "position_ids": torch.arange(length)[None],
        "attention_mask": torch.ones(1, 1, length, length, dtype=torch.bool).triu(1),
    }
    without = job["judge"]["without"]
    usual |= dict.fromkeys(usual.keys() & without)
    inputs = {name: tensor for name, tensor in inputs.items() if name not in without}
    for name, module in model[0].named_modules():
        if name.endswith("output_layer"):  # Some models ignore `parallel_output`.
            module.gather_output = True
    result = model[0].eval()(**usual | inputs)
    if torch.distributed.get_rank() == 0:
        torch.save(result[0] if isinstance(result, tuple) else result, job["out"])
