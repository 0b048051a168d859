"""Write the inputs that come from users' reports: python make_reports.py OUT [CASE ...]

Needs torch 2.13 (CPU), transformers 5, peft, deepspeed, paddlepaddle, diffusers, bitsandbytes,
compressed-tensors and ai2-olmo-core.
Each case's command runs in its folder. Ranks are forked and talk over gloo on loopback.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    HF_HUB_OFFLINE="1",
    DS_ACCELERATOR="cpu",
)

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
CASES = {}


def case(name, ranks=0, **about):
    def register(function):
        CASES[name] = function, ranks, about

    return register


def decoder(cls, **sizes):
    model = cls(cls.config_class(**SIZES | sizes, architectures=[cls.__name__]))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2)
    return model


def truth(tensors):
    if not dist.is_initialized() or dist.get_rank() == 0:
        save_file(
            {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()},
            "weights.safetensors",
        )


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def quantized_by_bitsandbytes(model, **settings):
    with tempfile.TemporaryDirectory() as plain:
        model.bfloat16().save_pretrained(plain)
        config = hf.BitsAndBytesConfig(**settings)
        hf.AutoModelForCausalLM.from_pretrained(
            plain, quantization_config=config, device_map="cpu"
        ).save_pretrained("ckpt")


def truth_of_bitsandbytes(turned=()):
    """`dequantize` leaves a Conv1D as the linear layer that took its place."""
    model = hf.AutoModelForCausalLM.from_pretrained("ckpt", device_map="cpu")
    weights = model.dequantize(dtype=torch.float32).bfloat16().state_dict()
    names = weights.keys() & load_file("ckpt/model.safetensors").keys()
    truth({name: weights[name].T if name.endswith(turned) else weights[name] for name in names})


def compressed_with_truth(model, groups, **settings):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    names = list(model.state_dict())
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], **settings)
    apply_quantization_config(model.bfloat16(), config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            scale, weights = module.weight_scale, module.quantization_scheme.weights
            scale.data = ((torch.rand(scale.shape) / 20 + 0.05) * 16 / 2**weights.num_bits).to(
                scale
            )
            if hasattr(module, "weight_global_scale"):
                scale.data *= module.weight_global_scale.data.fill_(1234.5).item()
            if not weights.symmetric:
                module.weight_zero_point.data.random_(-8, 8)
    for name, value in model.named_parameters():
        if name.endswith(("input_scale", "k_scale", "v_scale")):
            value.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("ckpt")
    compressor.update_config("ckpt")
    compressor.decompress_model(model)
    truth({name: model.state_dict()[name] for name in names})


def under_zero3(model, threshold):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {
        "stage": 3,
        "stage3_param_persistence_threshold": threshold,
        "reduce_bucket_size": 10_000,
    }
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    return deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
    )[0]


def flux():
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )


@case(
    "lora-alpha-in-header",
    written_by="diffusers 0.43, save_lora_adapter",
    about="A Flux LoRA of rank 4 and alpha 32. diffusers keeps its settings in the header's __metadata__, as do torchao and many LoRA trainers.",
    command="reshard convert ckpt/pytorch_lora_weights.safetensors out.safetensors",
    expected="weights.safetensors, and the source's __metadata__ (lora_adapter_metadata)",
)
def _():
    import peft

    (model := flux()).add_adapter(
        peft.LoraConfig(
            r=4, lora_alpha=32, target_modules=["to_q", "to_k"], init_lora_weights=False
        )
    )
    model.save_lora_adapter("ckpt")
    truth(load_file("ckpt/pytorch_lora_weights.safetensors"))


@case(
    "diffusers-vae",
    written_by="diffusers 0.43, save_pretrained",
    about="A VAE's folder: config.json and diffusion_pytorch_model.safetensors.",
    command="reshard convert ckpt out",
    expected="a folder that the source's library loads: AutoencoderKL.from_pretrained('out')",
)
def _():
    from diffusers import AutoencoderKL

    (
        model := AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, latent_channels=2)
    ).save_pretrained("ckpt")
    truth(model.state_dict())


@case(
    "variant-parts",
    written_by="diffusers 0.43, save_pretrained(variant='bf16', max_shard_size=...)",
    about="A Flux transformer in parts. With a variant, the index is *.index.bf16.json. People also have all N of N parts with a stale index, or none.",
    command="reshard merge ckpt out.safetensors",
    expected="weights.safetensors",
)
def _():
    (model := flux().bfloat16()).save_pretrained("ckpt", variant="bf16", max_shard_size="6KB")
    truth(model.state_dict())


@case(
    "zero3-not-gathered",
    2,
    written_by="deepspeed 0.20.3, the state_dict() of a live ZeRO-3 model",
    about="A GPT-NeoX saved without gathering: its weights are placeholders of shape [0]. The weights are not in this folder.",
    command="reshard verify ckpt",
    expected="exit 1, naming the empty weights and the likely cause; merge refuses too",
)
def _():
    model = hf.GPTNeoXForCausalLM(
        hf.GPTNeoXConfig(
            vocab_size=61,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=1,
            num_attention_heads=2,
        )
    )
    under_zero3(model, 0)
    if dist.get_rank() == 0:
        model.config.save_pretrained("ckpt")
        save_file(
            {name: tensor.clone() for name, tensor in model.state_dict().items()},
            "ckpt/model.safetensors",
            {"format": "pt"},
        )


@case(
    "fsdp1-flat-params",
    3,
    written_by="torch 2.13.0, FullyShardedDataParallel LOCAL_STATE_DICT + dcp.save",
    about="Each FSDP unit is one 1-D _flat_param. The parameters' names and shapes are not in the checkpoint.",
    command="reshard merge ckpt out",
    expected="a refusal that names _flat_param and says what is lacking",
)
def _():
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp import StateDictType
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = FSDP(
        nn.Sequential(nn.Embedding(13, 6), nn.Linear(6, 9), nn.Linear(9, 4)),
        auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
        device_id=torch.device("cpu"),
    )
    with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
        dcp.save({"model": model.state_dict()}, checkpoint_id="ckpt")


@case(
    "quantized-qwen2-fp4",
    written_by="bitsandbytes 0.51, transformers 5.27.1 save_pretrained",
    about="A 4-bit Qwen2. Each quantizer has its own companions of a weight. GPTQ merges, and --names keep copies this one.",
    command="reshard merge ckpt out",
    expected="weights.safetensors: the tensors unchanged",
)
def _():
    quantized_by_bitsandbytes(
        decoder(hf.Qwen2ForCausalLM), load_in_4bit=True, bnb_4bit_quant_type="fp4"
    )
    truth(load_file("ckpt/model.safetensors"))


@case(
    "ema-beside-model",
    written_by="torch 2.13.0, torch.save",
    about="A training file with model, ema, opt and args. The EMA is what people publish; many published files hold nothing else.",
    command="reshard merge ckpt/0050000.pt out.safetensors --include 'ema.*'",
    expected="weights.safetensors: the EMA, under the model's names",
)
def _():
    model, ema = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 1)) for _ in range(2)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(1, 3, 5, 5)).sum().backward()
    optimizer.step()
    os.mkdir("ckpt")
    torch.save(
        {
            "model": model.state_dict(),
            "ema": ema.state_dict(),
            "opt": optimizer.state_dict(),
            "args": Namespace(size=5),
        },
        "ckpt/0050000.pt",
    )
    truth(ema.state_dict())


@case(
    "dcp-to-one-file",
    2,
    written_by="torch 2.13.0, fully_shard + get_state_dict + dcp.save",
    about="app.model, app.optim and app.step. The manual gives this command in place of dcp_to_torch, whose file the same script can load.",
    command="reshard convert ckpt out.pt",
    expected="the tree that dcp_to_torch gives: out['app']['model'] equals weights.safetensors, with out['app']['optim']",
)
def _():
    truth((model := nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))).state_dict())
    weights, state = get_state_dict(sharded(model), torch.optim.AdamW(model.parameters()))
    dcp.save({"app": {"model": weights, "optim": state, "step": 12}}, checkpoint_id="ckpt")


@case(
    "olmo-core-dcp",
    3,
    written_by="ai2-olmo-core 3.0.0, save_model_and_optim_state",
    about="A DCP whose .metadata uses OLMo-core's own _StorageInfo class, with the usual three fields.",
    command="reshard merge ckpt out",
    expected="weights.safetensors",
)
def _():
    from olmo_core.distributed.checkpoint import save_model_and_optim_state

    truth(
        (
            model := nn.Sequential(nn.Embedding(14, 6), nn.Linear(6, 10), nn.LayerNorm(10))
        ).state_dict()
    )
    save_model_and_optim_state(
        "ckpt", sharded(model), torch.optim.AdamW(model.parameters()), thread_count=1
    )


@case(
    "paddle-rank-files",
    written_by="paddlepaddle 3.3.1, paddle.save under PaddleNLP's file names (PaddleNLP itself was not run)",
    about="tp=2 pp=2 with no index. Other trainers also save a file for each rank, with the rank in its name.",
    command="reshard merge ckpt out; reshard merge ckpt/model_state.tp00_pp00.pdparams out",
    expected="the folder is refused as the ranks of one checkpoint, with --from-layout as the way on; one rank's file is refused or warned of",
)
def _():
    truth({f"layers.{stage}.up.weight": torch.randn(6, 8) for stage in range(2)})
    subprocess.run(
        [
            sys.executable,
            "-c",
            """import paddle, safetensors.numpy
for stage, (name, whole) in enumerate(sorted(safetensors.numpy.load_file("weights.safetensors").items())):
    for rank, part in enumerate(paddle.to_tensor(whole).chunk(2, 1)):
        paddle.save({name: part.contiguous()}, f"ckpt/model_state.tp0{rank}_pp0{stage}.pdparams")""",
        ],
        check=True,
    )


@case(
    "under-ulimit",
    written_by="safetensors 0.8.0",
    about="Any checkpoint, on a node that limits address space, as login nodes and some schedulers do.",
    command="(ulimit -v 1048576; reshard merge ckpt out)",
    expected="weights.safetensors",
)
def _():
    truth(nn.Linear(8, 8).state_dict())
    os.mkdir("ckpt")
    shutil.copy("weights.safetensors", "ckpt/model.safetensors")


def dequantized(name, written_by, about):
    return case(
        name,
        written_by=written_by,
        about=about,
        command="reshard merge ckpt out --dequantize",
        expected="weights.safetensors, and a config with no quantization_config",
    )


@dequantized(
    "int4-qwen3",
    "compressed-tensors 0.21, W4A16 in groups of 16",
    "A Qwen3 as weight_packed, weight_scale and weight_shape. The truth is the library's own decompression.",
)
def _():
    from compressed_tensors.quantization import preset_name_to_scheme

    model, scheme = (
        decoder(hf.Qwen3ForCausalLM, head_dim=8),
        preset_name_to_scheme("W4A16", ["Linear"]),
    )
    scheme.weights.group_size = 16
    compressed_with_truth(model, {"all": scheme})


@dequantized(
    "mixed-llama",
    "compressed-tensors 0.21",
    "A Llama with another scheme for each projection, and with scales of activations and the cache.",
)
def _():
    fp4, uneven = {"num_bits": 4, "type": "float"}, {"symmetric": False}
    weights = {
        "q": {"num_bits": 4, "group_size": 16} | uneven,
        "k": {"num_bits": 8, "group_size": 8} | uneven,
        "v": {"num_bits": 3, "strategy": "tensor"} | uneven,
        "o": fp4
        | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
        "gate": fp4 | {"group_size": 32, "scale_dtype": torch.uint8},
        "up": {"num_bits": 8, "strategy": "block", "block_structure": [8, 16]},
        "down": {"num_bits": 4, "strategy": "channel"} | uneven,
    }
    groups = {n: {"targets": [f"re:.*[.]{n}_proj"], "weights": own} for n, own in weights.items()}
    groups["up"]["input_activations"] = {"num_bits": 8} | uneven
    model = decoder(hf.LlamaForCausalLM, intermediate_size=44)
    compressed_with_truth(model, groups, kv_cache_scheme={"num_bits": 8, "type": "float"})


@dequantized(
    "actorder-layer",
    "compressed-tensors 0.12.2, since later releases have no weight_g_idx",
    "One layer whose groups follow the order of the activations, with no config.",
)
def _():
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    packer, weights = PackedQuantizationCompressor(), QuantizationArgs(num_bits=4, group_size=16)
    scale, order = (torch.rand(6, 4) / 4 + 0.2).bfloat16(), torch.randperm(64).int() // 16
    parts = packer.compress_weight(torch.randn(6, 64).bfloat16(), scale, weights, g_idx=order)
    parts |= {"weight_scale": scale, "weight_g_idx": order}
    os.mkdir("ckpt")
    save_file({f"proj.{role}": own for role, own in parts.items()}, "ckpt/model.safetensors")
    truth({"proj.weight": packer.decompress_weight(parts, weights)})


@dequantized(
    "nf4-gpt2",
    "bitsandbytes 0.51, transformers 5.27.1 save_pretrained",
    "A GPT-2, whose Conv1D is stored transposed, with double quantization and its codes as bfloat16. Blocks run through its rows.",
)
def _():
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(
            vocab_size=61,
            n_positions=8,
            n_embd=18,
            n_layer=1,
            n_head=2,
            bos_token_id=1,
            eos_token_id=2,
        )
    )
    quantized_by_bitsandbytes(
        model,
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=torch.bfloat16,
    )
    truth_of_bitsandbytes(("c_attn.weight", "c_proj.weight", "c_fc.weight"))


@dequantized(
    "fp4-llama", "bitsandbytes 0.51, transformers 5.27.1 save_pretrained", "A Llama in FP4."
)
def _():
    quantized_by_bitsandbytes(decoder(hf.LlamaForCausalLM), load_in_4bit=True)
    truth_of_bitsandbytes()


@dequantized(
    "int8-llama",
    "bitsandbytes 0.51, transformers 5.27.1 save_pretrained",
    "A Llama with SCB and weight_format.",
)
def _():
    quantized_by_bitsandbytes(decoder(hf.LlamaForCausalLM), load_in_8bit=True)
    truth_of_bitsandbytes()


@dequantized(
    "mxfp4-gpt-oss",
    "random codes in the published layout, since transformers quantizes to it only on a GPU",
    "A gpt-oss with *_blocks and *_scales. The truth is what transformers 5.27.1 dequantizes.",
)
def _():
    model = decoder(
        hf.GptOssForCausalLM,
        head_dim=8,
        intermediate_size=32,
        num_local_experts=3,
        num_experts_per_tok=2,
    )
    weights = model.bfloat16().state_dict()
    for name in [own for own in weights if own.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = weights.pop(name).shape
        shape = experts, rows, columns // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(115, 126, shape, dtype=torch.uint8)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained("ckpt")
    save_file(weights, "ckpt/model.safetensors", {"format": "pt"})
    plain = hf.Mxfp4Config(dequantize=True)
    truth(type(model).from_pretrained("ckpt", quantization_config=plain).state_dict())


def on_rank(rank, ranks, store, function):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    function()
    dist.barrier()
    dist.destroy_process_group()


def main(cases):
    out = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or cases:
        function, ranks, about = cases[name]
        shutil.rmtree(out / name, ignore_errors=True)
        (out / name).mkdir(parents=True)
        os.chdir(out / name)
        torch.manual_seed(0)
        if ranks:
            with tempfile.TemporaryDirectory() as scratch:
                torch.multiprocessing.start_processes(
                    on_rank, (ranks, f"{scratch}/store", function), ranks, start_method="fork"
                )
        else:
            function()
        for card in Path().rglob("README.md"):
            card.unlink()
        Path("case.json").write_text(json.dumps(about, indent=1) + "\n")


if __name__ == "__main__":
    main(CASES)
