"""The models of `fsdp bench` in PyTorch. Each takes inputs and targets, and returns the sum of its losses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

IGNORED = -100  # A target that adds nothing to the loss.


class Model(nn.Module):
    """Its units are sharded and compiled one by one. The parameters outside them belong to the root."""

    units: list[nn.Module]

    def compile_parts(self, dynamic: bool) -> None:
        # Compiling the method and not the module leaves FSDP2's hooks outside the graph. Equal units share one graph.
        for unit in self.units:
            unit.forward = torch.compile(unit.forward, dynamic=dynamic, fullgraph=True)


class Supervised(Model):
    def __init__(self, network: nn.Module, units: list[nn.Module], loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self.units, self.loss = network, units, loss

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self.network(inputs), targets, reduction="sum")


def make_mlp() -> Model:
    units: list[nn.Module] = [nn.Sequential(nn.Linear(200, 200), nn.GELU()) for _ in range(6)]
    return Supervised(nn.Sequential(*units, nn.LayerNorm(200), nn.Linear(200, 64)), units, functional.mse_loss)


def make_resnet18() -> Model:
    import torchvision  # The other models need only torch.

    network = torchvision.models.resnet18(num_classes=10)
    units = [*network.layer1, *network.layer2, *network.layer3, *network.layer4]
    return Supervised(network, units, functional.cross_entropy)


def head_loss(x: Tensor, norm: nn.Module, weight: Tensor, targets: Tensor) -> Tensor:
    logits = functional.linear(norm(x).flatten(0, 1), weight)
    return functional.cross_entropy(logits.float(), targets.flatten(), ignore_index=IGNORED, reduction="sum")


class LanguageModel(Model):
    """Its head is tied to its embedding."""

    def __init__(self, vocabulary: int, width: int, blocks: list[nn.Module], norm: nn.Module) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.blocks, self.units, self.norm = nn.ModuleList(blocks), blocks, norm
        self.head_loss = head_loss

    def compile_parts(self, dynamic: bool) -> None:
        super().compile_parts(dynamic)
        self.head_loss = torch.compile(head_loss, dynamic=dynamic, fullgraph=True)


@dataclass(frozen=True)
class GptShape:
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.to_heads(x).chunk(3, dim=-1)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(LanguageModel):
    def __init__(self, shape: GptShape) -> None:
        blocks: list[nn.Module] = [GptBlock(shape.width, shape.heads) for _ in range(shape.layers)]
        super().__init__(shape.vocabulary, shape.width, blocks, nn.LayerNorm(shape.width))
        self.positions = nn.Parameter(0.02 * torch.randn(shape.context, shape.width))

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head_loss(x, self.norm, self.tokens, targets)


@dataclass(frozen=True)
class LlamaShape:
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    key_value_heads: int
    hidden_width: int
    qkv_bias: bool
    norm_epsilon: float
    rope_theta: float


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cosines + torch.cat([-high, low], dim=-1) * sines


class LlamaBlock(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        width, self.head_size = shape.width, shape.width // shape.heads
        self.attention_norm = nn.RMSNorm(width, shape.norm_epsilon)
        self.query = nn.Linear(width, width, shape.qkv_bias)
        self.key = nn.Linear(width, shape.key_value_heads * self.head_size, shape.qkv_bias)
        self.value = nn.Linear(width, shape.key_value_heads * self.head_size, shape.qkv_bias)
        self.from_heads = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, shape.norm_epsilon)
        self.gate = nn.Linear(width, shape.hidden_width, bias=False)
        self.up = nn.Linear(width, shape.hidden_width, bias=False)
        self.down = nn.Linear(shape.hidden_width, width, bias=False)

    def forward(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_size)) for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(
            rotate(query, cosines, sines).transpose(1, 2),
            rotate(key, cosines, sines).transpose(1, 2),
            value.transpose(1, 2),
            is_causal=True,
            enable_gqa=True,
        )
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(LanguageModel):
    def __init__(self, shape: LlamaShape) -> None:
        blocks: list[nn.Module] = [LlamaBlock(shape) for _ in range(shape.layers)]
        super().__init__(shape.vocabulary, shape.width, blocks, nn.RMSNorm(shape.width, shape.norm_epsilon))
        head_size = shape.width // shape.heads
        frequencies = shape.rope_theta ** -(torch.arange(0, head_size, 2) / head_size)
        self.angles = torch.outer(torch.arange(shape.context), frequencies.repeat(2)).unsqueeze(1)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(ids, self.tokens)
        angles = self.angles[: ids.shape[1]]
        cosines, sines = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cosines, sines)
        return self.head_loss(x, self.norm, self.tokens, targets)


# These are the presets of models/presets.cpp, but for the last.
SHAPES: dict[str, GptShape | LlamaShape] = {
    "gpt-nano": GptShape(4, 4, 128, 64, 256),
    "gpt-mini": GptShape(6, 6, 384, 256, 256),
    "gpt2": GptShape(12, 12, 768, 1024, 50257),
    "gpt2-gpu": GptShape(12, 12, 768, 1024, 50304),
    "gpt2-xl-gpu": GptShape(48, 25, 1600, 1024, 50304),
    "llama-nano": LlamaShape(4, 4, 128, 64, 256, 2, 352, False, 1e-5, 1e4),
    "qwen-gpu": LlamaShape(28, 12, 1536, 32768, 151936, 2, 8960, True, 1e-6, 1e6),
    "libtorch": GptShape(14, 12, 768, 64, 256),  # The size of examples/libtorch_transformer 768 14.
}


def make_model(name: str) -> Model:
    if name not in SHAPES:
        return {"mlp": make_mlp, "resnet18": make_resnet18}[name]()
    shape = SHAPES[name]
    return Gpt(shape) if isinstance(shape, GptShape) else Llama(shape)
