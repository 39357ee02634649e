"""The oracle: transformers' models and torch.optim in one process, on whole batches."""

import math
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

IGNORED = -100  # The label of a token that is not a target.


@dataclass(frozen=True)
class Recipe:
    """Options of fsdp train. Micro-batches of 3, 3 and 1 are uneven on 2 and 3 ranks, and leave a fourth with none."""

    optimizer: str
    lr: float
    min_lr: float
    momentum: float | None = None
    betas: tuple[float, float] | None = None
    weight_decay: float = 0.1
    clip: float = 1.0
    schedule: str = "cosine"
    warmup: int = 3
    steps: int = 10
    seq_len: int = 17
    global_batch: int = 7
    micro_batch: int = 3
    freeze: list[str] = field(default_factory=list)

    def but(self, **changes):
        return replace(self, **changes)

    def rate(self, step):
        if step <= self.warmup:
            return self.lr * step / self.warmup
        if self.schedule == "constant":
            return self.lr
        angle = math.pi * (step - 1 - self.warmup) / (self.steps - self.warmup)
        return self.min_lr + (self.lr - self.min_lr) * (1 + math.cos(angle)) / 2


SGD = Recipe("sgd", lr=0.2, min_lr=0.02, momentum=0.8, weight_decay=0.02)
ADAMW = Recipe("adamw", lr=1e-2, min_lr=1e-3, betas=(0.8, 0.95))


def perturb(model):
    """Makes biases and gains random too, so that a mix-up shows."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model


def random_model(**changes):
    """A GPT-2 whose sizes fill no vector and divide among no ranks."""
    sizes = {"vocab_size": 256, "n_positions": 37, "n_embd": 33, "n_head": 3, "n_layer": 2}
    torch.manual_seed(0)
    return perturb(GPT2LMHeadModel(GPT2Config(bos_token_id=None, eos_token_id=None, **(sizes | changes))))


def random_model_of(config):
    torch.manual_seed(0)
    return perturb(AutoModelForCausalLM.from_config(config))


def load(folder, dtype=torch.float64, kind=AutoModelForCausalLM):
    """Without dropout. Fails unless the folder has exactly the tensors that transformers expects."""
    # The grouped matmul that experts use by default has no fp64.
    model, report = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, experts_implementation="eager")
    assert not any(report.values()), report
    return model.eval()


class InFp64(torch.overrides.TorchFunctionMode):
    """transformers casts to fp32 for norms, routers and the DeltaNet, even in a model of fp64, but not under this."""

    def __torch_function__(self, function, _types, arguments=(), options=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, arguments), **{name: wide(value) for name, value in (options or {}).items()})


def cut_samples(tokens, length):
    """The last sample is filled up with -100, which cross_entropy ignores as a target."""
    padding = [-100] * (-(len(tokens) - 1) % length)
    return torch.tensor([*tokens, *padding], dtype=torch.int64).unfold(0, length + 1, length)


def logits_of(model, tokens, length):
    with torch.no_grad():
        return model(cut_samples(tokens, length)[:2, :-1]).logits


def cross_entropy(logits, targets):
    """Half-precision logits are widened to fp32 first, as transformers does."""
    return torch.nn.functional.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets)


def mean_loss(model, samples):
    return cross_entropy(model(samples[:, :-1].clamp(min=0)).logits.flatten(0, 1), samples[:, 1:].flatten())


def mean_loss_of_records(model, records):
    """A record is its ids and its labels. The model gets one at a time, so that there is no padding."""
    logits = torch.cat([model(torch.tensor([ids[:-1]])).logits[0] for ids, _ in records])
    return cross_entropy(logits, torch.tensor([label for _, labels in records for label in labels[1:]]))


def mean_loss_of_stream(model, tokens, length):
    """Every token but the first is a target once, so the last sample may be shorter than the others."""
    pieces = [list(tokens[start : start + length + 1]) for start in range(0, len(tokens) - 1, length)]
    return mean_loss_of_records(model, [(piece, piece) for piece in pieces])


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    metrics: list[dict[str, float]]
    initial: dict[str, torch.Tensor]
    final: dict[str, torch.Tensor]


def snapshot(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def make_optimizer(parameters, recipe):
    groups = [
        {"params": [each for each in parameters if each.dim() >= 2], "weight_decay": recipe.weight_decay},
        {"params": [each for each in parameters if each.dim() < 2], "weight_decay": 0},
    ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=recipe.momentum)
    return torch.optim.AdamW(groups, betas=recipe.betas, eps=1e-8)


def optimize(model, loss_of, count, recipe, optimizer=None):
    """The training loop. `loss_of` takes a step's indices among `count` samples. The outcome has no buffers."""
    initial = snapshot(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(fnmatchcase(name, pattern) for pattern in recipe.freeze))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer or make_optimizer(trainable, recipe)

    metrics = []
    for step in range(1, recipe.steps + 1):
        loss = loss_of(torch.arange((step - 1) * recipe.global_batch, step * recipe.global_batch) % count)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable, recipe.clip or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = recipe.rate(step)
        optimizer.step()
        metrics.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": recipe.rate(step)})
    return Outcome(recipe, metrics, initial, snapshot(model))


def train(model, tokens, recipe, forward=None):
    """`forward` computes in the model's place, from the model's parameters."""
    samples = cut_samples(tokens, recipe.seq_len)
    return optimize(model, lambda chosen: mean_loss(forward or model, samples[chosen]), len(samples), recipe)


def train_on_records(model, records, recipe, forward=None):
    def loss_of(chosen):
        return mean_loss_of_records(forward or model, [records[index] for index in chosen])

    return optimize(model, loss_of, len(records), recipe)
