"""Times a workload of `fsdp bench` in PyTorch, and prints one line of JSON with the same keys.

It runs as one rank by itself, or as several under torchrun. The options mean what they mean to `fsdp bench`.
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torch_models import IGNORED, SHAPES, make_model

WARM_UP_STEPS = 2
CHAT_PADDING = 64  # A micro-batch of chats is padded to a multiple of this, so that there are few shapes.


@dataclass(frozen=True)
class Workload:
    model: str
    batch_per_rank: int
    micro_batch: int
    length: int = 1  # The most tokens in a sample.
    chats: bool = False
    for_gpu: bool = False  # It then computes in bf16, and keeps its blocks gathered through a step.


# These are the workloads of trainer/tools/workloads.cpp, but for the last.
WORKLOADS = {
    "mlp": Workload("mlp", 32, 32),
    "gpt-mini": Workload("gpt-mini", 4, 4, 256),
    "gpt2": Workload("gpt2", 4, 4, 64),
    "gpt2-gpu": Workload("gpt2-gpu", 32, 32, 1024, for_gpu=True),
    "gpt2-xl-gpu": Workload("gpt2-xl-gpu", 8, 8, 1024, for_gpu=True),
    "qwen-gpu": Workload("qwen-gpu", 128, 16, 1024, for_gpu=True),
    "qwen-chats-gpu": Workload("qwen-gpu", 16, 16, 1024, chats=True, for_gpu=True),
    "qwen-long-gpu": Workload("qwen-gpu", 4, 2, 8192, for_gpu=True),
    "resnet18": Workload("resnet18", 16, 16),
    "libtorch": Workload("libtorch", 2, 2, 64),
}

Batch = tuple[Tensor, Tensor]  # Inputs and targets.


def sample_length(work: Workload, sample: int) -> int:
    if not work.chats:
        return work.length
    place = sample * 389 % 1024
    return min(32 + 993 * place * place // 1024**2, work.length)


def make_batch(work: Workload, samples: range) -> Batch:
    rows = len(samples)
    if work.model == "mlp":
        return torch.randn(rows, 200), torch.randn(rows, 64)
    if work.model == "resnet18":
        return torch.randn(rows, 3, 64, 64), torch.randint(10, (rows,))
    lengths = [sample_length(work, sample) for sample in samples]
    columns = min(math.ceil(max(lengths) / CHAT_PADDING) * CHAT_PADDING, work.length)
    inputs, targets = (torch.randint(SHAPES[work.model].vocabulary, (rows, columns)) for _ in range(2))
    if work.chats:  # The first half of a chat is its prompt.
        for row, length in zip(targets, lengths, strict=True):
            row[: (length + 1) // 2 - 1] = IGNORED
            row[length:] = IGNORED
    return inputs, targets


def deal(work: Workload, samples: range) -> list[range]:
    """Returns this rank's micro-batches of a step's samples."""
    parts = [samples[first : first + work.micro_batch] for first in range(0, len(samples), work.micro_batch)]
    if len(parts) % dist.get_world_size() != 0:
        sys.exit(f"error: a step has {len(parts)} micro-batches, which the ranks cannot share. Change --micro-batch")
    return parts[dist.get_rank() :: dist.get_world_size()]


def join_ranks(device_type: str) -> torch.device:
    device = torch.device(device_type)
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo", **alone)
    return device


def wrap(work: Workload, arguments: argparse.Namespace, device: torch.device) -> nn.Module:
    with device:
        model = make_model(work.model)
    if arguments.compile:
        model.compile_parts(dynamic=work.chats)
    if arguments.wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    options = {"mesh": dist.init_device_mesh(device.type, (dist.get_world_size(),))}
    if work.for_gpu:
        options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        options["reshard_after_forward"] = False
    for unit in [*model.units, model]:
        fully_shard(unit, **options)
    return model


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[Batch], targets: int) -> float:
    """Returns this rank's mean loss, once the device has finished."""
    losses = []
    for number, batch in enumerate(batches, start=1):
        last = number == len(batches)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model.require_backward_grad_sync = last
        elif len(batches) > 1:  # Parameters are gathered once in a step, and gradients are reduced once.
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
        loss = model(*batch) / targets
        loss.backward()
        losses.append(loss.detach())
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(torch.stack(losses).sum())


def measure(work: Workload, arguments: argparse.Namespace, device: torch.device) -> dict[str, float]:
    model = wrap(work, arguments, device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    global_batch = arguments.global_batch or work.batch_per_rank * dist.get_world_size()
    seconds, items = [], []
    for step in range(WARM_UP_STEPS + arguments.steps):
        samples = range(step * global_batch, (step + 1) * global_batch)
        with device:
            batches = [make_batch(work, part) for part in deal(work, samples)]
        targets = sum(int((each != IGNORED).sum()) for _, each in batches)
        start = time.perf_counter()
        loss = take_step(model, optimizer, batches, targets)
        seconds.append(time.perf_counter() - start)
        items.append(sum(sample_length(work, sample) for sample in samples))
    step_seconds = statistics.median(seconds[WARM_UP_STEPS:])
    items_per_step = statistics.mean(items[WARM_UP_STEPS:])
    figures = {
        "global_batch": global_batch,
        "micro_batch": work.micro_batch,
        "items_per_step": items_per_step,
        "step_ms": 1000 * step_seconds,
        "items_per_s": items_per_step / step_seconds,
        "first_step_ms": 1000 * seconds[0],
        "loss": loss,
    }
    if device.type == "cuda":
        figures["peak_bytes"] = torch.cuda.max_memory_reserved()
    return {key: round(value, 3) for key, value in figures.items()}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def read_arguments() -> tuple[Workload, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("wrapper", choices=["fsdp2", "ddp"])
    parser.add_argument("steps", type=positive, help="steps to time, after two to warm up")
    parser.add_argument("--compile", action="store_true", help="compile each block, and the head with its loss")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda for the workloads that end in -gpu")
    parser.add_argument("--model", choices=SHAPES, help="a language model to time in place of the workload's own")
    parser.add_argument("--seq-len", type=positive)
    parser.add_argument("--global-batch", type=positive)
    parser.add_argument("--micro-batch", type=positive, help="a lone rank halves it if the GPU runs out of memory")
    arguments = parser.parse_args()

    work = WORKLOADS[arguments.workload]
    if work.model not in SHAPES and (arguments.model or arguments.seq_len):
        parser.error(f"{arguments.workload} has no language model. Leave out --model and --seq-len")
    if work.for_gpu and arguments.wrapper == "ddp":
        parser.error(f"{arguments.workload} computes in bf16, which this script does only under fsdp2")
    arguments.device = arguments.device or ("cuda" if work.for_gpu else "cpu")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no GPU. Give --device cpu")
    work = replace(
        work,
        model=arguments.model or work.model,
        length=arguments.seq_len or work.length,
        micro_batch=arguments.micro_batch or work.micro_batch,
    )
    if work.model in SHAPES and work.length > SHAPES[work.model].context:
        parser.error(f"{work.model} takes at most {SHAPES[work.model].context} tokens. Lower --seq-len")
    return work, arguments


def main() -> None:
    # Without this, blocks of the wrong sizes strand gigabytes of a GPU that is nearly full.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    work, arguments = read_arguments()
    device = join_ranks(arguments.device)
    try:
        figures = measure(work, arguments, device)
    except RuntimeError as error:  # The compiler wraps an OutOfMemoryError in an error of its own.
        if "out of memory" not in str(error) or dist.get_world_size() > 1 or work.micro_batch == 1:
            raise
        # FSDP2 cannot go on from the middle of a step, so the process starts again.
        print(f"A micro-batch of {work.micro_batch} does not fit. Trying half of it", file=sys.stderr, flush=True)
        os.execv(sys.executable, [sys.executable, *sys.argv, "--micro-batch", str(work.micro_batch // 2)])
    if dist.get_rank() == 0:
        setting = {"workload": arguments.workload, "torch": torch.__version__, "compiled": arguments.compile}
        print(json.dumps(setting | {"device": device.type, "ranks": dist.get_world_size()} | figures), flush=True)
    # Destroying DDP joins Gloo's thread while holding the GIL, which that thread may be waiting for. So skip it.
    if dist.get_world_size() > 1:
        dist.barrier()
        os._exit(0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
