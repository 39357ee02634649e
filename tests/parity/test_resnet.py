"""ResNets and images against torchvision and timm."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import command
import image_reference
from compare import EPSILON, LOSS_TOLERANCE, NORM_TOLERANCE, PUBLISHED_TOLERANCE, UPDATE_TOLERANCE, close_to
from reference import SGD

# Micro-batches of 3, 3 and 1 make one round on three ranks, so batch norm sees the whole step, as the reference's does.
RECIPE = SGD.but(lr=0.05, min_lr=0.01, steps=3, warmup=0, seq_len=None)


def assert_same_logits(name, folder, side, tmp_path):
    images = torch.randn(2, 3, side, side + 3, generator=torch.Generator().manual_seed(1))
    save_file({"images": images.permute(0, 2, 3, 1).contiguous()}, tmp_path / "images")
    program = command.EXECUTABLE.with_name("resnet_logits")
    subprocess.run([program, name, tmp_path / "images", tmp_path / "logits"], check=True, timeout=300)
    with torch.no_grad():
        expected = image_reference.load(folder)(images.double())
    error = (torch.from_numpy(np.fromfile(tmp_path / "logits", np.float32)) - expected.flatten()).abs().max()
    print(f"logits up to {expected.abs().max():.3g} differ by {error:.3g}")
    assert error <= 1e-5 * expected.abs().max()


def differences(metrics, weights, expected):
    """Of each metric, relative to it, and of each tensor, relative to its largest change."""
    pairs = list(zip(metrics, expected.metrics, strict=True))
    found = {key: max(abs(line[key] / wanted[key] - 1) for line, wanted in pairs) for key in ("loss", "grad_norm")}
    for name, final in expected.final.items():
        # Storing a weight in fp32 rounds it once in each step, however little it changes.
        rounding = len(metrics) * EPSILON * final.abs()
        error = ((weights[name] - final).abs() - rounding).max()
        found[name] = (error / (final - expected.initial[name]).abs().max().clamp(min=1e-30)).item()
    return found


def assert_trains_like_pytorch(model, data, tmp_path, recipe=RECIPE, published=False):
    """Where rounding can move a value across a ReLU's kink, gradients jump, and PyTorch in fp32 leaves PyTorch in fp64
    as we do. So a `published` model's norms and weights may also move as far as the oracle's do when its pixels change
    by 1e-5."""
    run = command.train(model, data, tmp_path / "run", recipe, ranks=3)
    images, labels = image_reference.read_images(data, model, recipe.steps * recipe.global_batch)
    expected = image_reference.train(image_reference.load(model), images, labels, recipe)
    errors = differences(run.metrics(), image_reference.load(run.model).state_dict(), expected)

    jumps = dict.fromkeys(errors, 0)
    for seed in range(3 * published):
        noise = 1e-5 * torch.randn(images.shape, generator=torch.Generator().manual_seed(seed))
        moved = image_reference.train(image_reference.load(model), images + noise, labels, recipe)
        for name, jump in differences(moved.metrics, moved.final, expected).items():
            jumps[name] = 0 if name == "loss" or "running" in name else max(jumps[name], jump)
    print(f"losses differ by {errors['loss']:.2g}, and nothing by more than {max(errors.values()):.2g}")
    limits = dict.fromkeys(errors, UPDATE_TOLERANCE["sgd"]) | {"loss": LOSS_TOLERANCE, "grad_norm": NORM_TOLERANCE}
    if published:
        limits = {name: PUBLISHED_TOLERANCE + jump for name, jump in jumps.items()}
    assert {name: error for name, error in errors.items() if not error <= limits[name]} == {}
    return run


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    state = image_reference.random_state("resnet18", classes=3)
    return image_reference.write_model(tmp_path_factory.mktemp("resnet") / "model", "resnet18", state, side=40)


def test_a_random_resnet50_gives_pytorchs_logits(tmp_path):
    state = image_reference.random_state("resnet50", classes=5)
    folder = image_reference.write_model(tmp_path / "model", "resnet50", state, side=37)
    assert_same_logits(folder, folder, 37, tmp_path)


def test_uneven_ranks_train_like_one_process_and_timm_loads_the_export(resnet18, tmp_path):
    # Every third channel is shut and the others are open, so far from the kink that no rounding crosses it.
    state = load_file(resnet18 / "model.safetensors")
    for name, value in state.items():
        if name.endswith("bias") and name != "fc.bias":
            value += torch.where(torch.arange(len(value)) % 3 == 0, -8, 8)
    state["fc.weight"] /= 30
    smooth = image_reference.write_model(tmp_path / "model", "resnet18", state, side=40)
    run = assert_trains_like_pytorch(smooth, image_reference.write_classes(tmp_path / "data", 3, 21, 40), tmp_path)
    model = timm.create_model(f"local-dir:{run.model}", pretrained=True)
    torch.testing.assert_close(dict(model.state_dict()), run.weights(), rtol=0, atol=0)
    assert model.pretrained_cfg["label_names"] == ["0000", "0001", "0002"]
    assert tuple(timm.data.resolve_data_config(model=model)["input_size"]) == (3, 40, 40)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_images_of_any_kind_and_size_are_scored_as_timm_prepares_them(resnet18, tmp_path, interpolation):
    state = load_file(resnet18 / "model.safetensors")
    model = image_reference.write_model(
        tmp_path / "model", "resnet18", state, side=40, crop_pct=0.8, interpolation=interpolation
    )
    kinds = [("RGB", "JPG"), ("L", "jpeg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "PNG"), ("LA", "png"), ("1", "png")]
    for index, (mode, extension) in enumerate(kinds):
        path = tmp_path / "data" / str(index % 3) / f"{index}.{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = image_reference.picture(index, 23 + 31 * index, 170 - 19 * index).convert(mode)
        image.save(path, progressive=index == 0)

    images, labels = image_reference.read_images(tmp_path / "data", model)
    with torch.no_grad():
        logits = image_reference.load(model)(images)
    score = command.evaluate(model, tmp_path / "data", ranks=2, micro_batch=3)
    # Pillow and stb round pixels differently when they decode and scale, by about one level in 255.
    assert score["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=2e-3)
    assert score["accuracy"] == close_to((logits.argmax(1) == labels).double().mean().item())


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_a_published_resnet_gives_pytorchs_logits(name, tmp_path):
    assert_same_logits(name, download(name), 224, tmp_path)


@pytest.mark.slow
def test_a_published_resnet_trains_like_pytorch(tmp_path):
    source = download("timm/resnet18.a1_in1k")
    section = json.loads((source / "config.json").read_text())["pretrained_cfg"]
    # With its own 1,000 classes it keeps its head, and at the images' own size both sides see the same pixels.
    state = load_file(source / "model.safetensors")
    model = image_reference.write_model(
        tmp_path / "model", "resnet18", state, side=64, mean=section["mean"], std=section["std"]
    )
    data = image_reference.write_classes(tmp_path / "data", 1000, 1000, 64)
    assert_trains_like_pytorch(model, data, tmp_path, RECIPE.but(lr=1e-4, min_lr=2e-5), published=True)
