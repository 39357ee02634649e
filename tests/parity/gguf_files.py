"""Small models that llama.cpp can run, a reader of GGUF files, and a client of llama.cpp's server."""

import contextlib
import http.client
import json
import math
import os
import socket
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import command
import families
import reference
from piece_tokenizers import family_tokenizer, save_tokenizer

TYPES = {0: "fp32", 1: "fp16", 8: "q8_0", 30: "bf16"}
Q8_BLOCK = np.dtype([("scale", "<f2"), ("steps", "i1", 32)])

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "max_position_embeddings": 1024}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 256}
YARN = SCALED | {"rope_type": "yarn"}
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def long_rope(pairs, **more):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(2, 7, pairs).tolist()}
    return {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 512} | factors | more


# A case is a model_type, a tokenizer, and the config's settings.
CASES = {
    "llama": ("llama", "llama2", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama3": (
        "llama",
        "llama3",
        {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 16.0}},
    ),
    "llama-yarn": ("llama", "smollm2", {"rope_parameters": YARN | {"beta_fast": 9.0}, "tie_word_embeddings": True}),
    "llama-longrope": ("llama", "gpt2", {"rope_parameters": long_rope(8)}),
    "mistral": (
        "mistral",
        "mistral",
        {"sliding_window": 1024, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    ),
    "tekken": ("mistral", "tekken", {"sliding_window": None, "head_dim": 24}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 24, "rope_parameters": YARN | {"attention_factor": 1.3}}),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 5}),
    "gemma3": ("gemma3_text", "gemma3", families.SETTINGS["gemma3_text"] | {"head_dim": 24}),
    "phi3": ("phi3", "phi3", {"original_max_position_embeddings": 512, "rope_parameters": long_rope(8)}),
    "phi4": ("phi3", "phi4", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75}}),
    "qwen3_moe": (
        "qwen3_moe",
        "qwen2",
        {
            "head_dim": 24,
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        "qwen3_5",
        families.SETTINGS["qwen3_5_text"] | {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    ),
    "gpt2": ("gpt2", "gpt2", {}),
}


def save_case(folder, case, file=None, multimodal=None, settings=None, **changes):
    """Returns the model, whose vocabulary is padded beyond its tokenizer's."""
    model_type, tokenizer, own = CASES[case]
    file = file or family_tokenizer(tokenizer)
    added = [each["content"] for each in file["added_tokens"]]
    eos = next(each for each in ["<|im_end|>", "<|eot_id|>", "</s>"] if each in added)
    size = save_tokenizer(folder, file, **{"eos_token": eos} | (settings or {}))
    sizes = families.SIZES | SIZES | {"vocab_size": size + 5} | own | changes
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(sizes)))
    if multimodal:
        towers = json.loads(json.dumps(families.MULTIMODAL[multimodal][1]))
        config = transformers.AutoConfig.for_model(multimodal, text_config=config.to_dict(), **towers)
        torch.manual_seed(0)
        model = reference.perturb(transformers.AutoModelForImageTextToText.from_config(config))
    else:
        model = reference.random_model_of(config)
    model.save_pretrained(folder)
    return model.eval()


def export(source, out, **options):
    """Returns what was logged."""
    return command.launch(
        None, [command.EXECUTABLE, "export", source, out, *command.spell(options)], 600
    ).stderr.decode()


class Gguf:
    """`tensors` has each one's values in fp32, in PyTorch's order of dimensions, and `types` says how it was stored."""

    def __init__(self, path):
        self.bytes, self.at = path.read_bytes(), 0
        assert (self.take("4s"), self.take("I")) == (b"GGUF", 3)
        count, keys = self.take("Q"), self.take("Q")
        self.metadata = {self.value(8): self.value(self.take("I")) for _ in range(keys)}
        assert len(self.metadata) == keys
        headers = [
            (
                self.value(8),
                [self.take("Q") for _ in range(self.take("I"))][::-1],
                TYPES[self.take("I")],
                self.take("Q"),
            )
            for _ in range(count)
        ]
        self.types = {name: kind for name, _, kind, _ in headers}
        start = self.at + -self.at % 32
        self.tensors = {name: self.values(kind, start + at, shape) for name, shape, kind, at in headers}

    def take(self, code):
        (value,) = struct.unpack_from("<" + code, self.bytes, self.at)
        self.at += struct.calcsize(code)
        return value

    def value(self, tag):
        if tag == 8:
            return self.take(f"{self.take('Q')}s").decode()
        if tag == 9:
            inner = self.take("I")
            return [self.value(inner) for _ in range(self.take("Q"))]
        return self.take({4: "I", 5: "i", 6: "f", 7: "?"}[tag])

    def values(self, kind, at, shape):
        assert at % 32 == 0
        if kind == "q8_0":
            blocks = np.frombuffer(self.bytes, Q8_BLOCK, math.prod(shape) // 32, at)
            return torch.tensor(blocks["scale"].astype("f4")[:, None] * blocks["steps"]).reshape(shape)
        dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[kind]
        data = bytearray(self.bytes[at : at + math.prod(shape) * dtype.itemsize])
        return torch.frombuffer(data, dtype=dtype).float().reshape(shape)


@contextlib.contextmanager
def llama_server(file, context=512):
    """Yields a function that posts to the server. Its attention is in fp32, so that small differences show."""
    folder = os.environ.get("FSDP_LLAMA_CPP")
    assert folder, "Run scripts/test --all, or set FSDP_LLAMA_CPP to the folder that has llama-server"
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    options = ["--ctx-size", str(context), "--threads", "1", "--parallel", "1", "--no-warmup", "--offline", *exact]
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+", errors="replace") as log:
        address = f"{scratch}/llama.sock"

        def post(path, method="POST", **body):
            with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(300)
                connection.sock.connect(address)
                connection.request(method, path, json.dumps(body) if body else None)
                return json.loads(connection.getresponse().read())

        words = [Path(folder, "llama-server"), "--model", file, "--host", address, *options]
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + 120
                while not (Path(address).exists() and post("/health", "GET").get("status") == "ok"):
                    assert server.poll() is None, Path(log.name).read_text(errors="replace")[-3000:]
                    assert time.monotonic() < deadline
                    time.sleep(0.1)
                yield post
            finally:
                server.kill()
