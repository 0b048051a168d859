"""Has timm and diffusers average a model, and save it: python averages.py FOLDER

Each NAME.pt is a training file. NAME.safetensors has the state dict of the averaged model.
"""

import sys
from argparse import Namespace
from pathlib import Path

import torch

# PyPI's torchvision does not load its operators beside a CPU build of torch.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

import timm
from diffusers.training_utils import EMAModel
from safetensors.torch import save_file

folder = Path(sys.argv[1])
model = timm.create_model("test_resnet", num_classes=3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
averages = {"v2": timm.utils.ModelEmaV2(model, 0.5), "v3": timm.utils.ModelEmaV3(model, 0.5)}
shadow = EMAModel(model.parameters(), decay=0.5)
for _ in range(3):
    model(torch.rand(2, 3, 32, 32)).square().mean().backward()
    optimizer.step()
    shadow.step(model.parameters())
    for average in averages.values():
        average.update(model)

saver = timm.utils.CheckpointSaver(
    model, optimizer, Namespace(model="test_resnet"), averages["v3"], checkpoint_dir=str(folder)
)
saver.save_checkpoint(epoch=0, metric=1.0)
(folder / "model_best.pth.tar").rename(folder / "saver.pt")
save_file(averages["v3"].module.state_dict(), folder / "saver.safetensors")
for name, average in averages.items():
    torch.save({"model": model.state_dict(), "ema": average.state_dict()}, folder / f"{name}.pt")
    save_file(average.module.state_dict(), folder / f"{name}.safetensors")
torch.save({"model": model.state_dict(), "ema": shadow.state_dict()}, folder / "diffusers.pt")
shadow.copy_to(model.parameters())
save_file(dict(model.named_parameters()), folder / "diffusers.safetensors")
(folder / "order.txt").write_text("\n".join(name for name, _ in model.named_parameters()))
