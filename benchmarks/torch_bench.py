"""One PyTorch rank of a workload of `fsdp bench`. compare.py launches it, under torchrun."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchvision
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional


@dataclass
class Workload:
    model: nn.Module
    units: list[nn.Module]
    inputs: Tensor
    targets: Tensor
    loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy


class Layer(nn.Module):
    """Of GPT-2, whose heads have 64 elements at every size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_heads(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.layers = nn.Sequential(*(Layer(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        x = functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]]
        return functional.linear(self.norm(self.layers(x)).flatten(0, 1), self.tokens)


def gpt(layers: int, width: int, vocabulary: int, context: int, batch: tuple[int, int]) -> Workload:
    model = Gpt(layers, width, vocabulary, context)
    inputs, targets = torch.randint(vocabulary, (2, *batch))
    return Workload(model, list(model.layers), inputs, targets.flatten())


def mlp() -> Workload:
    units: list[nn.Module] = [nn.Sequential(nn.Linear(200, 200), nn.GELU()) for _ in range(6)]
    model = nn.Sequential(*units, nn.LayerNorm(200), nn.Linear(200, 64))
    return Workload(model, units, torch.randn(32, 200), torch.randn(32, 64), functional.mse_loss)


def resnet18() -> Workload:
    model = torchvision.models.resnet18(num_classes=10)
    units = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return Workload(model, units, torch.randn(16, 3, 64, 64), torch.randint(10, (16,)))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "mlp": mlp,
    "gpt-mini": lambda: gpt(6, 384, 256, 256, (4, 256)),
    "gpt2": lambda: gpt(12, 768, 50257, 1024, (4, 64)),
    "resnet18": resnet18,
    "libtorch": lambda: gpt(14, 768, 256, 64, (2, 64)),  # The size of examples/libtorch_transformer 768 14.
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("wrapper", choices=["fsdp2", "ddp"])
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    work = WORKLOADS[arguments.workload]()
    model = work.model
    if arguments.wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in [*work.units, model]:
            fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    seconds = []
    for _ in range(2 + arguments.steps):
        start = time.perf_counter()
        work.loss(model(work.inputs), work.targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(json.dumps({"step_ms": 1000 * statistics.median(seconds[2:])}), flush=True)
    # Destroying DDP joins Gloo's thread while holding the GIL, which that thread may be waiting for. So skip it.
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main()
