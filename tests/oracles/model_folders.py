"""Has each library save a model's folder, and run the model in a folder.

    python model_folders.py save FOLDER           makes FOLDER/KIND for each kind
    python model_folders.py run JOBS OUT          JOBS is JSON: {name: [kind, folder]}

OUT gets each job's outputs, or its traceback.
"""

import json
import sys
import traceback
from pathlib import Path

import torch

# PyPI's torchvision does not load its operators beside a CPU build of torch. No model here uses one.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

import diffusers
import open_clip
import peft
import sentence_transformers as st
import timm
import transformers as hf
from huggingface_hub import PyTorchModelHubMixin, snapshot_download
from torch import nn

SENTENCES = ["A checkpoint is a description of where bytes lie.", "Paris"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SAVE, RUN = {}, {}


def saves(*kinds):
    return lambda function: SAVE.update(dict.fromkeys(kinds, function))


def runs(*kinds):
    return lambda function: RUN.update(dict.fromkeys(kinds, function))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def from_hub(kind, name):
    SAVE[kind] = lambda _, folder: folder.symlink_to(snapshot_download(name))


def vae():
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)


@saves("vae", "vae-bin", "vae-variant-parts")
def _(kind, folder):
    parts = {"variant": "ema", "max_shard_size": "20KB"} if "variant" in kind else {}
    vae().save_pretrained(folder, safe_serialization="bin" not in kind, **parts)


@runs("vae", "vae-bin", "vae-variant-parts")
def _(kind, folder):
    variant = "ema" if "variant" in kind else None
    model = diffusers.AutoencoderKL.from_pretrained(folder, variant=variant)
    return model(noise(1, 3, 8, 8)).sample


def unet(cls, block, **sizes):
    return cls(
        sample_size=8,
        block_out_channels=(8,),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=(block.format("Down"),),
        up_block_types=(block.format("Up"),),
        **sizes,
    )


@saves("pipeline", "pipeline-variant")
def _(kind, folder):
    text = hf.CLIPTextConfig(
        vocab_size=99,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    diffusers.StableDiffusionPipeline(
        vae=vae(),
        text_encoder=hf.CLIPTextModel(text),
        tokenizer=None,
        unet=unet(
            diffusers.UNet2DConditionModel,
            "CrossAttn{}Block2D",
            cross_attention_dim=8,
            attention_head_dim=2,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder, variant="ema" if "variant" in kind else None)


@runs("pipeline", "pipeline-variant")
def _(kind, folder):
    pipe = diffusers.DiffusionPipeline.from_pretrained(
        folder, variant="ema" if "variant" in kind else None, tokenizer=None, dtype=torch.float32
    )
    prompt = pipe.text_encoder(torch.tensor([[1, 5, 2]]))[0]
    settings = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
    return pipe(prompt_embeds=prompt, latents=noise(1, 4, 8, 8), **settings).images


@saves("pipeline-of-one")
def _(kind, folder):
    model = unet(diffusers.UNet2DModel, "{}Block2D")
    diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(folder)


@runs("pipeline-of-one")
def _(kind, folder):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    return torch.from_numpy(pipe(num_inference_steps=2, output_type="np").images)


def flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )


@saves("diffusers-lora")
def _(kind, folder):
    model = flux()
    model.add_adapter(
        peft.LoraConfig(
            r=4, lora_alpha=32, target_modules=["to_q", "to_v"], init_lora_weights=False
        )
    )
    model.save_lora_adapter(folder)


@runs("diffusers-lora")
def _(kind, folder):
    model = flux()
    model.load_lora_adapter(str(folder), prefix=None, use_safetensors=True)
    return model.transformer_blocks[0].attn.to_v(noise(2, 8))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))


@saves("peft", "peft-bin")
def _(kind, folder):
    settings = {"r": 2, "lora_alpha": 9, "init_lora_weights": False}
    model = peft.get_peft_model(llama(), peft.LoraConfig(modules_to_save=["lm_head"], **settings))
    model.add_adapter("second", peft.LoraConfig(**settings))
    model.save_pretrained(folder, safe_serialization="bin" not in kind)


@runs("peft", "peft-bin")
def _(kind, folder):
    model = peft.PeftModel.from_pretrained(llama(), folder)
    model.load_adapter(folder / "second", "second")
    first = model(torch.tensor([[1, 2, 3]])).logits
    model.set_adapter("second")
    return torch.stack([first, model(torch.tensor([[1, 2, 3]])).logits])


@saves("with-adapter")
def _(kind, folder):
    (model := llama()).save_pretrained(folder)
    settings = peft.LoraConfig(r=2, init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(folder)


@runs("with-adapter")
def _(kind, folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([[1, 2, 3]])).logits


from_hub("timm", "timm/resnet18.a1_in1k")


@runs("timm")
def _(kind, folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(noise(1, 3, 64, 64))


from_hub("sentences", MINILM)


@saves("sentences-dense")
def _(kind, folder):
    model = st.SentenceTransformer(MINILM)
    st.SentenceTransformer(modules=[model[0], model[1], st.models.Dense(384, 8)]).save(str(folder))


@runs("sentences", "sentences-dense")
def _(kind, folder):
    return st.SentenceTransformer(str(folder)).encode(SENTENCES, convert_to_tensor=True)


@saves("router")
def _(kind, folder):
    model = st.SentenceTransformer(MINILM)
    static = st.models.StaticEmbedding(model.tokenizer, embedding_dim=384)
    router = st.models.Router.for_query_document([model[0], model[1]], [static])
    st.SentenceTransformer(modules=[router, st.models.Dense(384, 8)]).save(str(folder))


@runs("router")
def _(kind, folder):
    encode = st.SentenceTransformer(str(folder)).encode
    tasks = "query", "document"
    return torch.cat([encode(SENTENCES, task=task, convert_to_tensor=True) for task in tasks])


from_hub("reranker", "cross-encoder/ms-marco-MiniLM-L6-v2")


@runs("reranker")
def _(kind, folder):
    return st.CrossEncoder(str(folder)).predict([SENTENCES], convert_to_tensor=True)


from_hub("speech", "openai/whisper-tiny")


@runs("speech")
def _(kind, folder):
    sound = hf.AutoProcessor.from_pretrained(folder)(
        noise(16000).numpy(), sampling_rate=16000, return_tensors="pt"
    )
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(folder, dtype=torch.float32)
    return model(**sound, decoder_input_ids=torch.tensor([[50258]])).logits


from_hub("vision", "facebook/dinov2-small")


@runs("vision")
def _(kind, folder):
    model = hf.AutoModel.from_pretrained(folder, dtype=torch.float32)
    return model(noise(1, 3, 56, 56)).pooler_output


CLIP = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8},
    "text_cfg": {"context_length": 4, "vocab_size": 9, "width": 8, "heads": 2, "layers": 1},
}


@saves("open-clip")
def _(kind, folder):
    folder.mkdir()
    torch.save(open_clip.CLIP(**CLIP).state_dict(), folder / "open_clip_pytorch_model.bin")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": CLIP}))


@runs("open-clip")
def _(kind, folder):
    return open_clip.create_model(f"local-dir:{folder}").eval().encode_image(noise(1, 3, 16, 16))


class Tied(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width: int = 4, **others):
        super().__init__()
        assert not others
        self.embed, self.head = nn.Embedding(9, width), nn.Linear(width, 9)
        self.head.weight = self.embed.weight


@saves("mixin")
def _(kind, folder):
    Tied(width=6).save_pretrained(folder)


@runs("mixin")
def _(kind, folder):
    model = Tied.from_pretrained(folder, strict=True)
    return model.head(model.embed(torch.tensor([1, 2])))


def outputs(kind, folder):
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            return RUN[kind](kind, Path(folder)).float()
    except Exception:
        return traceback.format_exc()


if __name__ == "__main__":
    if sys.argv[1] == "save":
        for kind, save in SAVE.items():
            torch.manual_seed(2)
            save(kind, Path(sys.argv[2], kind))
    else:
        jobs = json.loads(sys.argv[2])
        torch.save({name: outputs(*job) for name, job in jobs.items()}, sys.argv[3])
