"""Muon against torch.optim.Muon, which like ours orthogonalises in bf16."""

import statistics

import pytest
import torch

import command
import families
import reference
from reference import ADAMW
from test_lora import EMULATOR, needs_emulator

RECIPE = ADAMW.but(optimizer="muon", momentum=0.9, steps=4, warmup=0, lr=3e-3, seq_len=71)


class MuonAndAdamW:
    """torch's Muon takes no stack of experts, so it gets views of their matrices."""

    def __init__(self, model, recipe):
        named = dict(model.named_parameters())
        self.stacks = [each for name, each in named.items() if (".layers." in name or ".h." in name) and each.dim() > 1]
        self.matrices = [view for each in self.stacks for view in each.detach().view(-1, *each.shape[-2:])]
        settings = {"momentum": recipe.momentum, "weight_decay": recipe.weight_decay}
        self.muon = torch.optim.Muon(self.matrices, adjust_lr_fn="match_rms_adamw", **settings)
        rest = [each for each in named.values() if all(each is not stack for stack in self.stacks)]
        self.adamw = reference.make_optimizer(rest, recipe.but(optimizer="adamw"))
        self.param_groups = self.muon.param_groups + self.adamw.param_groups
        self.zero_grad = model.zero_grad

    def step(self):
        gradients = [view for each in self.stacks for view in each.grad.view(-1, *each.shape[-2:])]
        for matrix, gradient in zip(self.matrices, gradients, strict=True):
            matrix.grad = gradient
        self.muon.step()
        self.adamw.step()


def train_in_pytorch(start, text, dtype, draw=0):
    """Each draw but the first moves the starting weights by about their last bit, and so rounds otherwise."""
    model, samples = reference.load(start, dtype), reference.cut_samples(text.read_bytes(), RECIPE.seq_len)
    generator = torch.Generator().manual_seed(draw)
    for each in model.parameters() if draw else ():
        each.data *= 1 + 2**-23 * torch.randint(-1, 2, each.shape, generator=generator)

    def loss_of(chosen):
        return reference.mean_loss(model, samples[chosen])

    return reference.optimize(model, loss_of, len(samples), RECIPE, MuonAndAdamW(model, RECIPE))


def distance(weights, outcome):
    """The largest error of a block's matrix, relative to its update."""
    return max(
        ((weights[name] - final).norm() / (final - outcome.initial[name]).norm()).item()
        for name, final in outcome.final.items()
        if final.dim() > 1
    )


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("llama", None, {}),
        ("phi3", 2, {"offload": "disk"}),
        ("qwen3_moe", 3, {}),
        pytest.param("llama", 4, {"shard_size": 2}, marks=pytest.mark.slow),
        pytest.param("llama", 3, {"device": "cuda", "offload": "cpu"}, marks=needs_emulator),
    ],
)
def test_muon_is_pytorchs_within_its_rounding(text, tmp_path, monkeypatch, family, ranks, options):
    """Newton-Schulz magnifies bf16's rounding, so PyTorch's own run in fp32 is as far from its run in fp64.

    That distance varies fourfold between draws, so the median of five stands for it.
    """
    monkeypatch.setenv("FSDP_CUDA_PLUGIN", str(EMULATOR))
    start = families.save_model(tmp_path / "start", family)
    run = command.train(start, text, tmp_path / "run", RECIPE, ranks, **options)
    expected = train_in_pytorch(start, text, torch.float64)
    ours = distance(reference.snapshot(reference.load(run.model)), expected)
    draws = (train_in_pytorch(start, text, torch.float32, draw) for draw in range(5))
    theirs = statistics.median(distance(each.final, expected) for each in draws)
    print(f"ours is {ours:.2g} from fp64, and PyTorch's is {theirs:.2g}")
    assert ours < 2 * theirs < 0.15
    assert [line["loss"] for line in run.metrics()] == pytest.approx(
        [line["loss"] for line in expected.metrics], rel=2e-4
    )
