"""The oracle for images: torchvision's ResNets with plain batch norm, and timm's preprocessing, in one process."""

import json
from dataclasses import replace

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

from reference import cross_entropy, optimize


def write_model(folder, architecture, state, side, **preprocessing):
    """A folder as timm writes it."""
    folder.mkdir()
    section = {"input_size": [3, side, side], "crop_pct": 1.0, "interpolation": "bicubic"}
    section |= {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]} | preprocessing
    config = {"architecture": architecture, "num_classes": len(state["fc.bias"]), "pretrained_cfg": section}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(state, folder / "model.safetensors")
    return folder


def random_state(architecture, classes):
    """Batch norm's scales, shifts and statistics are random too, so that a mix-up shows."""
    torch.manual_seed(0)
    state = torchvision.models.get_model(architecture, num_classes=classes).state_dict()
    for value in state.values():
        if value.dim() == 1:
            value += 0.1 * torch.randn_like(value)
    return state


def picture(seed, height, width):
    """Smooth, like a photograph."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def noise(seed, height, width):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write_classes(folder, classes, count, side, draw=picture):
    for index in range(count):
        subfolder = folder / f"{index % classes:04}"
        subfolder.mkdir(parents=True, exist_ok=True)
        draw(index, side, side).save(subfolder / f"{index}.png")
    return folder


def load(folder, dtype=torch.float64):
    """Strictly, into torchvision's model."""
    config = json.loads((folder / "config.json").read_text())
    model = torchvision.models.get_model(config["architecture"], num_classes=config["num_classes"])
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.to(dtype).eval()


def read_images(data, folder, count=None):
    """The first images and their labels, as the model in `folder` takes them."""
    section = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=section))
    dataset = torchvision.datasets.ImageFolder(data, transform)
    images, labels = torch.utils.data.default_collate([dataset[i] for i in range(count or len(dataset))])
    return images.double(), labels


def train(model, images, labels, recipe, forward=None):
    """The outcome has the running statistics too. `forward` computes in the model's place, from its parameters."""

    def loss_of(chosen):
        return cross_entropy((forward or model)(images[chosen]), labels[chosen])

    buffers = {name: value.clone() for name, value in model.named_buffers()}
    outcome = optimize(model.train(), loss_of, len(images), recipe)
    return replace(outcome, initial=outcome.initial | buffers, final=model.state_dict())
