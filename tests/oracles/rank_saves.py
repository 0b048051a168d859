"""rank_saves.py OUT CASE ...: the real libraries save without gathering, or a file for each rank.

Each case fills folders in OUT, and saves what they should merge to as `<folder>.safetensors`.
nanotron and XLA run on the CPU: their devices and compiled parts are stood in for, but their own
code cuts the weights, describes the cuts, and joins them again.
"""

import importlib.util
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

from judging import StandIns, holds

os.environ["DS_ACCELERATOR"] = "cpu"

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn


def network(tied=False):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 6, bias=False))
    model = nn.Sequential(nn.Embedding(13, 6), block, nn.Linear(6, 13, bias=False))
    block[1].running_mean.normal_()
    if tied:
        model[2].weight = model[0].weight
    return model


def llama():
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 61, "hidden_size": 16, "intermediate_size": 24}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))


def copies(tensors):
    return {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}


def truth(folder, tensors):
    if not dist.is_initialized() or dist.get_rank() == 0:
        save_file(copies(tensors), f"{folder}.safetensors")


def save(tree, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(tree, path)


def zero3(rank):
    import deepspeed
    import peft

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    for folder, threshold in (("all", 0), ("large", 500), ("lora", 70)):
        model = peft.get_peft_model(llama(), lora) if folder == "lora" else llama()
        truth(folder, model.state_dict())
        zero = {"stage": 3, "stage3_param_persistence_threshold": threshold}
        zero["reduce_bucket_size"] = 10_000
        engine = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0),
            config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
        )[0]
        tokens = torch.arange(8)[None]
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
        if rank == 0:
            model.save_pretrained(folder, state_dict=copies(model.state_dict()))
            save({n: p.ds_tensor for n, p in model.named_parameters()}, f"{folder}-pieces.pt")
        engine.save_checkpoint(f"{folder}/checkpoint-1")


def fsdp1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    def wrapped(model, unit, **options):
        policy, cpu = ModuleWrapPolicy({unit}), torch.device("cpu")
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)

    for folder, model, unit in (("llama", llama(), None), ("plain", network(), nn.Linear)):
        whole = wrapped(model, unit or type(model.model.layers[0]), use_orig_params=True)
        save(copies(dict(whole.named_parameters())), f"{folder}-{'ab'[rank]}.pt")
    whole = wrapped(network(), nn.Linear)
    save(copies(dict(whole.named_parameters())), f"flat-{'ab'[rank]}.pt")
    with FullyShardedDataParallel.state_dict_type(whole, StateDictType.LOCAL_STATE_DICT):
        save(whole.state_dict(), f"local/rank{rank}.pt")
    with FullyShardedDataParallel.state_dict_type(whole, StateDictType.SHARDED_STATE_DICT):
        save(whole.state_dict(), f"sharded/ckpt-{rank}-of-2.ckpt")
    truth("sharded", network().state_dict())


def dtensors(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    names = {"bare": f"{rank}.pt", "words": f"{('left', 'right')[rank]}.pt"}
    names |= {"folders": f"rank_{rank}/model.pt", "steps": f"step10_{rank}.pt"}
    for folder, name in names.items():
        save(model.state_dict(), f"{folder}/{name}")
        truth(folder, network().state_dict())
    save({name: 2 * value for name, value in model.state_dict().items()}, f"steps/step20_{rank}.pt")


def fairscale(rank):
    from fairscale.nn import FullyShardedDataParallel

    def wrapped(module, flatten):
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(module, flatten_parameters=flatten, compute_device=cpu)

    for folder, flatten in (("flat", True), ("unflat", False)):
        model = network(tied=flatten)
        model[1] = wrapped(model[1], flatten)
        model = wrapped(model, flatten)
        saved = {"model": model.local_state_dict(), "shard_metadata": model.local_metadata_dict()}
        save(saved, f"{folder}/checkpoint_last-shard{rank}.pt")
        truth(folder, network(tied=flatten).state_dict())


def nanotron(rank):
    StandIns("flash_attn", "transformer_engine", "transformer_engine_extensions")
    for name in ("config", "config.config", "models"):  # The release imports these in a circle.
        sys.modules[f"nanotron.{name}"] = MagicMock()
    from nanotron.parallel import ParallelContext
    from nanotron.parallel.parameters import NanotronParameter
    from nanotron.parallel.tensor_parallel import nn as parallel
    from nanotron.parallel.tied_parameters import create_pg_for_tied_weights, tie_parameters
    from nanotron.serialize.metadata import save_meta
    from nanotron.serialize.weights import load_weights, save_weights

    def built(tp, pp):
        with patch.object(ParallelContext, "set_device"):  # It then finds gloo started already.
            context = ParallelContext(tp, pp, dist.get_world_size() // (tp * pp))
        options = {"pg": context.tp_pg, "mode": parallel.TensorParallelLinearMode.ALL_REDUCE}
        stage, root = dist.get_rank(context.pp_pg), nn.Module()
        root.model = nn.ModuleDict({"decoder": nn.ModuleDict()})
        for layer in range(2)[stage::pp]:
            root.model.decoder[str(layer)] = nn.ModuleDict(
                {
                    "qkv_proj": parallel.TensorParallelColumnLinear(
                        6, 16, contiguous_chunks=(8, 4, 4), **options
                    ),
                    "o_proj": parallel.TensorParallelRowLinear(8, 6, bias=False, **options),
                    "norm": nn.LayerNorm(6, bias=False),
                }
            )
            norm = root.model.decoder[str(layer)].norm
            norm.weight = NanotronParameter(norm.weight)
            ranks = tuple(sorted(dist.get_process_group_ranks(context.tp_pg)))
            tie_parameters(root, [(f"model.decoder.{layer}.norm.weight", ranks)], context, None)
        if stage == 0:
            root.model.embedding = parallel.TensorParallelEmbedding(12, 6, **options)
        if stage == pp - 1:
            root.model.lm_head = parallel.TensorParallelColumnLinear(6, 12, bias=False, **options)
        line = sorted(dist.get_process_group_ranks(context.pp_pg))
        ends = [("model.embedding.weight", (line[0],)), ("model.lm_head.weight", (line[-1],))]
        tie_parameters(root, ends, context, dist.ReduceOp.SUM)
        create_pg_for_tied_weights(root, context)
        return root, context

    model, context = built(2, 2)
    torch.manual_seed(rank)
    for parameter in model.parameters():
        parameter.data.normal_()
    save_weights(model, context, Path("run/10"))
    save_meta(context, Path("run/10"), {"last_train_step": 10})
    with np.printoptions(legacy="1.25"):  # This release cannot read how numpy 2 spells a size.
        save_weights(model, context, Path("numpy1"))
    dist.barrier()
    whole, context = built(1, 1)
    with torch.no_grad():
        load_weights(whole, context, Path("numpy1"))
    for folder in ("run", "numpy1"):
        truth(folder, dict(whole.named_parameters()))


def xla():
    # The package's own __init__ starts the runtime, which needs the torch that it was built for.
    spec = importlib.util.find_spec("torch_xla")
    package = MagicMock(__spec__=spec, __path__=spec.submodule_search_locations)
    package.device.return_value = torch.device("cpu")
    for name in ("", ".runtime", ".core", ".core.xla_model", ".utils", ".utils.checkpoint"):
        sys.modules[f"torch_xla{name}"] = MagicMock() if name else package
    from torch_xla.distributed import fsdp

    forms = {"flat": {"flatten_parameters": True}, "unflat": {}}
    forms["rows"] = {"shard_param_on_dim_0": True, "compute_dtype": torch.bfloat16}
    for folder, options in forms.items():
        for rank in range(3):
            group = {"sharding_groups": [[0, 1, 2]], "sharding_world_size": 3}
            group |= {"sharding_rank": rank, "_shard_size_multiple": 2, **options}
            model = network()
            model[1] = fsdp.XlaFullyShardedDataParallel(model[1], **group)
            model = fsdp.XlaFullyShardedDataParallel(model, **group)
            saved = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
            saved |= {"optimizer": torch.optim.Adam(model.parameters()).state_dict(), "epoch": 4}
            save(saved, f"{folder}/ckpt_rank-{rank:08d}-of-{3:08d}.pth")
        whole, _ = fsdp.consolidate_sharded_model_checkpoints(f"{folder}/ckpt", save_model=False)
        assert all(torch.equal(whole[name], own) for name, own in network().named_parameters())
        truth(folder, whole)


def on_rank(rank, ranks, store, case):
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    case(rank)
    dist.barrier()


def main(out, *names):
    for name in names:
        (out / name).mkdir(parents=True)
        os.chdir(out / name)
        if name == "xla":
            xla()
        elif not holds(name, 4 if name == "nanotron" else 2, on_rank, globals()[name]):
            sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
