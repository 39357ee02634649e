"""examples/llama_lion, with its own model, operation and optimizer, against the same training in fp64 PyTorch."""

import json
import math
import os
import random
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

# scripts/test-package builds it against the installed package.
EXAMPLE = Path(__file__).parents[2] / "build/package/llama_lion/llama_lion"
STEPS, WARMUP, LR, LENGTH = 20, 2, 3e-3, 64


def run_example(ranks, *arguments):
    assert EXAMPLE.exists(), "run scripts/test-package first"
    launch = ["mpirun", "-np", str(ranks), "--oversubscribe", "--bind-to", "none", EXAMPLE, *map(str, arguments)]
    done = subprocess.run(launch, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """It has 16 samples, the last of them short, so each step takes them all and their order does not matter."""
    words = random.Random(0).choices(["shard", "gather", "reduce", "scatter", "rank", "unit", "the", "a"], k=400)
    path = tmp_path_factory.mktemp("text") / "words.txt"
    path.write_text(" ".join(words)[: 15 * LENGTH + 30])
    return path


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def rotate(x):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2], dtype=x.dtype)[:, None] * 10000 ** -(torch.arange(half, dtype=x.dtype) / half)
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


def logits_of(weights, tokens):
    x = weights["embedding.weight"][tokens]
    for layer in range(2):
        w = {name.split(".")[2]: value for name, value in weights.items() if name.startswith(f"layers.{layer}.")}
        h = rms_norm(x, w["attention_norm"])
        q, k, v = (F.linear(h, w[name]).unflatten(-1, (-1, 16)).transpose(1, 2) for name in ("query", "key", "value"))
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + F.linear(attended.transpose(1, 2).flatten(2), w["out"])
        h = rms_norm(x, w["mlp_norm"])
        x = x + F.linear(F.silu(F.linear(h, w["gate"])) * F.linear(h, w["up"]), w["down"])
    return 5 * torch.tanh(F.linear(rms_norm(x, weights["norm.weight"]), weights["embedding.weight"]) / 5)


def train_in_pytorch(weights, text):
    tokens = torch.tensor(list(text.read_bytes()))
    padding = 16 * LENGTH - (len(tokens) - 1)
    inputs = F.pad(tokens[:-1], (0, padding)).view(16, LENGTH)
    targets = F.pad(tokens[1:], (0, padding), value=-100)
    momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for step in range(1, STEPS + 1):
        progress = (step - 1 - WARMUP) / (STEPS - WARMUP)
        lr = LR * (step / WARMUP if step <= WARMUP else (1 + math.cos(math.pi * progress)) / 2)
        loss = F.cross_entropy(logits_of(weights, inputs).flatten(0, 1), targets)
        loss.backward()
        yield loss.item(), torch.nn.utils.clip_grad_norm_(weights.values(), 1).item()
        with torch.no_grad():
            for name, weight in weights.items():
                weight.mul_(1 - lr * (0.1 if weight.ndim > 1 else 0))
                weight.sub_(lr * torch.sign(0.9 * momenta[name] + 0.1 * weight.grad))
                momenta[name].lerp_(weight.grad, 0.01)
                weight.grad = None


def test_training_matches_pytorch(text, tmp_path):
    run_example(1, text, tmp_path / "untrained", 0)
    run_example(3, text, tmp_path / "trained", LR)
    first = load_file(tmp_path / "untrained/model/model.safetensors")
    weights = {name: weight.double().requires_grad_() for name, weight in first.items()}
    losses, norms = zip(*train_in_pytorch(weights, text), strict=True)

    metrics = [json.loads(line) for line in (tmp_path / "trained/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 2
    assert [step["loss"] for step in metrics] == pytest.approx(losses, rel=1e-5)
    assert [step["grad_norm"] for step in metrics] == pytest.approx(norms, rel=1e-4)
    # Lion takes a sign, so rounding can send a weight whose gradient is all but zero a whole step the other way.
    trained = load_file(tmp_path / "trained/model/model.safetensors")
    errors = torch.cat([(trained[name] - weight.detach()).abs().flatten() for name, weight in weights.items()])
    assert (errors > 1e-5).double().mean() < 1e-3
