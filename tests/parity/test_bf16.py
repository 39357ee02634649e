"""Training in bf16 over fp32 master weights must stay about as close to fp64 as PyTorch's own does.

FSDP_TEST_DEVICE names our device. On a GPU the executable runs by itself as one rank, so it needs no mpirun. PyTorch
always computes on the CPU. Run pytest with -rP to see the distances.
"""

import os
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

import command
import image_reference
import reference
from mixed_precision import distances, in_bf16
from reference import ADAMW, IGNORED, SGD, Recipe
from text_models import write_records

DEVICE = os.environ.get("FSDP_TEST_DEVICE", "cpu")
RANKS = 2 if DEVICE == "cpu" else None

# How many times PyTorch's distance ours may be. Two sound implementations round differently, so the ratio scatters
# about 1. It scatters more for these three, which pool a dozen or two numbers, than over the elements of a tensor.
MULTIPLES = {"loss": 3, "grad_norm": 3, "update norm": 3}
TENSOR_MULTIPLE = 2
# The error that the tests plant, to show that those multiples leave little room for one.
PLANTED_FACTOR = 1.03

# Weight decay would be much of the update, and so dilute the errors of the gradients.
SGD_WITHOUT_DECAY = SGD.but(weight_decay=0)


@dataclass(frozen=True)
class Job:
    model: Path
    data: Path
    recipe: Recipe
    load: Callable  # Takes a dtype, and returns PyTorch's model.
    train: Callable  # Takes that model, the recipe and a forward pass, and returns the outcome.
    planted: str  # A glob of the parameters in whose gradients a test plants an error.


def words(generator, count):
    return " ".join(
        generator.choices(["each", "rank", "holds", "one", "naïve", "shard,", "and", "→", "it.\n"], k=count)
    )


def gpt2(folder):
    reference.random_model(n_embd=48, n_positions=128).save_pretrained(folder / "model")
    tokens = words(random.Random(0), 3000).encode()
    (folder / "text.txt").write_bytes(tokens)
    return Job(
        folder / "model",
        folder / "text.txt",
        SGD_WITHOUT_DECAY.but(lr=0.02, min_lr=0.005, steps=16, seq_len=128),
        partial(reference.load, folder / "model"),
        partial(reference.train, tokens=tokens),
        "transformer.h.0.attn.c_attn.weight",
    )


def llama(folder, recipe):
    """Six heads of 16, a size that fused attention takes, share two keys. Records have up to about 150 tokens."""
    sizes = {"hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    config = LlamaConfig(vocab_size=256, bos_token_id=None, eos_token_id=0, **sizes, **heads)
    reference.random_model_of(config).save_pretrained(folder / "model")

    generator, lines, records = random.Random(0), [], []
    for _ in range(40):
        prompt, completion = words(generator, generator.randint(1, 7)), words(generator, generator.randint(0, 24))
        lines.append({"prompt": prompt, "completion": completion})
        context, targets = list(prompt.encode()), [*completion.encode(), config.eos_token_id]
        records.append((context + targets, [IGNORED] * len(context) + targets))
    return Job(
        folder / "model",
        write_records(folder / "records.jsonl", lines),
        recipe.but(steps=16, seq_len=256),
        partial(reference.load, folder / "model"),
        partial(reference.train_on_records, records=records),
        "model.layers.0.self_attn.k_proj.weight",
    )


def resnet(folder):
    """Rounding moves values across the ReLUs' kinks, which makes gradients noisy. Blocks that start near the identity
    lessen that, and images of noise make the elements' errors more independent, so that they average out."""
    classes, side, recipe = 28, 40, SGD_WITHOUT_DECAY.but(lr=1e-3, min_lr=5e-4, steps=12, seq_len=None)
    state = image_reference.random_state("resnet18", classes)
    state |= {name: value / 5 for name, value in state.items() if name.endswith("bn2.weight")}
    model = image_reference.write_model(folder / "model", "resnet18", state, side)
    count = recipe.steps * recipe.global_batch
    data = image_reference.write_classes(folder / "images", classes, count, side, image_reference.noise)
    images, labels = image_reference.read_images(data, model)
    return Job(
        model,
        data,
        # A step is one micro-batch on each rank, so batch norm sees all of it, as the reference's does.
        recipe.but(micro_batch=-(-recipe.global_batch // (RANKS or 1))),
        partial(image_reference.load, model),
        partial(image_reference.train, images=images, labels=labels),
        "*conv*",  # The noise in one tensor is larger than the planted error.
    )


JOBS = {
    "gpt2": gpt2,
    "llama": partial(llama, recipe=SGD_WITHOUT_DECAY.but(lr=0.02, min_lr=0.005)),
    "llama-adamw": partial(llama, recipe=ADAMW.but(lr=5e-4, min_lr=1e-4)),
    "resnet": resnet,
}


class Comparison:
    """Trains a job in PyTorch, in fp64 and in bf16, and measures other runs of it by the distance between the two."""

    def __init__(self, job):
        self.job = job
        self.exact = job.train(job.load(torch.float64), recipe=job.recipe)
        self.yardstick = self.distances_of_pytorch(job.load(torch.float32))

    def distances_of_pytorch(self, model):
        outcome = self.job.train(model, recipe=self.job.recipe, forward=in_bf16(model))
        return distances(outcome.metrics, outcome.final, self.exact)

    def run(self, out, recipe):
        return command.train(self.job.model, self.job.data, out, recipe, RANKS, device=DEVICE, param_dtype="bf16")

    def distances_of(self, run):
        return distances(run.metrics(), run.weights(), self.exact)

    def ratios(self, found):
        return {name: found[name] / distance for name, distance in self.yardstick.items()}

    def too_far(self, found):
        """Returns the ratios that exceed their multiples, or are not numbers."""
        ratios = self.ratios(found)
        return {name: ratio for name, ratio in ratios.items() if not ratio <= MULTIPLES.get(name, TENSOR_MULTIPLE)}

    def show(self, found):
        ratios = self.ratios(found)
        tensors = sorted((name for name in ratios if name not in MULTIPLES), key=ratios.get)
        print(f"{'distance to fp64':60}{'ours':>9}{'PyTorch':>9}{'ratio':>7}")
        median, worst = tensors[len(tensors) // 2], tensors[-1]
        for label in [*MULTIPLES, f"median: {median}", f"worst: {worst}"]:
            name = label.split(": ")[-1]
            print(f"{label:60}{found[name]:9.1e}{self.yardstick[name]:9.1e}{ratios[name]:7.2f}")


@pytest.fixture(scope="module")
def comparison_of(tmp_path_factory):
    return cache(lambda job: Comparison(JOBS[job](tmp_path_factory.mktemp(job))))


@pytest.mark.parametrize("job", JOBS)
def test_bf16_stays_about_as_close_to_fp64_as_pytorchs_bf16(comparison_of, job, tmp_path):
    comparison = comparison_of(job)
    run = comparison.run(tmp_path / "run", comparison.job.recipe)
    found = comparison.distances_of(run)
    print(run.log)
    comparison.show(found)
    assert comparison.too_far(found) == {}
    assert statistics.median(comparison.ratios(found).values()) > 0.1, "only a run in fp32 comes so close"
    assert "runs tiled" not in run.log, "these shapes are meant to test a GPU's fused attention"


@pytest.mark.parametrize("job", JOBS)
def test_a_slightly_wrong_learning_rate_takes_a_run_too_far(comparison_of, job, tmp_path):
    comparison = comparison_of(job)
    recipe = comparison.job.recipe
    wrong = recipe.but(lr=recipe.lr * PLANTED_FACTOR, min_lr=recipe.min_lr * PLANTED_FACTOR)
    found = comparison.distances_of(comparison.run(tmp_path / "run", wrong))
    comparison.show(found)
    assert "update norm" in comparison.too_far(found)


# AdamW is left out, as it ignores the scale of a gradient.
@pytest.mark.parametrize("job", ["gpt2", "llama", "resnet"])
def test_a_slightly_wrong_gradient_takes_a_run_too_far(comparison_of, job):
    """The error is planted in PyTorch, since no option makes our gradients wrong."""
    comparison = comparison_of(job)
    model = comparison.job.load(torch.float32)
    for name, parameter in model.named_parameters():
        if fnmatchcase(name, comparison.job.planted):
            parameter.register_hook(lambda gradient: gradient * PLANTED_FACTOR)
    found = comparison.distances_of_pytorch(model)
    comparison.show(found)
    assert comparison.too_far(found) != {}
