"""LoRA against PEFT in fp64, adapters in both directions, and NF4 against bitsandbytes."""

import json
import subprocess

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import command
import families
import reference
from compare import assert_same_metrics, assert_same_tensors, close_to
from gguf_files import Gguf, export, save_case
from reference import SGD
from test_families import EMULATOR

RECIPE = SGD.but(steps=4, warmup=0, lr=0.05)
needs_emulator = pytest.mark.skipif(not EMULATOR.exists(), reason="the emulated GPU needs a CUDA toolkit")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It is in bf16, as published models are."""
    folder = tmp_path_factory.mktemp("base")
    reference.random_model_of(families.config_of("qwen2")).bfloat16().save_pretrained(folder)
    return folder


def save_adapter(base, folder, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(reference.load(base, torch.float32), config)
    reference.perturb(model).save_pretrained(folder, save_embedding_layers=False)
    return folder


def load_adapter(base, folder, dtype=torch.float64, **options):
    """Fails unless PEFT takes every tensor of the file, and wants no other."""
    model = peft.PeftModel.from_pretrained(reference.load(base, dtype, **options), folder).eval()
    stored = load_file(folder / "adapter_model.safetensors")
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert loaded.keys() == stored.keys()
    assert all(loaded[name].float().equal(stored[name]) for name in stored)
    return model


def train_in_peft(model, text, recipe):
    frozen = [name for name, _ in model.named_parameters() if "lora_" not in name]
    with reference.InFp64():
        return reference.train(model, text.read_bytes(), recipe.but(freeze=frozen))


def assert_same_tuning(run, base, outcome):
    assert_same_metrics(run, outcome)
    assert_same_tensors(reference.snapshot(load_adapter(base, run.folder / "adapter", torch.float32)), outcome)


def assert_same_logits(model, expected, text):
    with reference.InFp64():
        logits = [reference.logits_of(each, text.read_bytes(), 17) for each in (model, expected)]
    torch.testing.assert_close(*logits, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("ranks", "settings", "options"),
    [
        (None, {}, {}),
        (2, {"use_rslora": True, "target_modules": ["v_proj", "lm_head"]}, {"recompute": True}),
        (3, {"layers_to_transform": [1], "target_modules": ["q_proj", "down_proj"]}, {"offload": "disk"}),
        pytest.param(3, {}, {"device": "cuda", "recompute": True}, marks=needs_emulator),
    ],
)
def test_an_adapter_of_pefts_trains_on_as_it_does_there(base, text, tmp_path, monkeypatch, ranks, settings, options):
    monkeypatch.setenv("FSDP_CUDA_PLUGIN", str(EMULATOR))
    start = save_adapter(base, tmp_path / "start", **settings)
    run = command.train(start, text, tmp_path / "run", RECIPE, ranks, **options)
    assert_same_tuning(run, base, train_in_peft(load_adapter(base, start), text, RECIPE))
    assert_same_logits(reference.load(run.model), load_adapter(base, run.folder / "adapter"), text)


SLOW_FAMILIES = [pytest.param(family, marks=pytest.mark.slow) for family in families.SETTINGS]


@pytest.mark.parametrize("family", ["gpt2", *SLOW_FAMILIES])
def test_new_adapters_train_as_pefts_do(model, text, tmp_path, family):
    """A run at a rate of 0 shows the adapters that a run starts with."""
    base = model if family == "gpt2" else families.save_model(tmp_path / "base", family)
    first = command.train(base, text, tmp_path / "first", RECIPE.but(steps=1, lr=0, min_lr=0), None, lora=3)
    config = json.loads((first.folder / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (3, 6, str(base))
    for name, matrix in load_file(first.folder / "adapter/adapter_model.safetensors").items():
        bound = matrix.shape[1] ** -0.5 if "lora_A" in name else 0
        assert 0.8 * bound <= matrix.abs().max() <= bound, name

    run = command.train(base, text, tmp_path / "run", RECIPE, 3, lora=3)
    assert_same_tuning(run, base, train_in_peft(load_adapter(base, first.folder / "adapter"), text, RECIPE))
    assert_same_logits(reference.load(run.model), load_adapter(base, run.folder / "adapter"), text)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", families.MULTIMODAL)
def test_peft_finds_the_text_model_of_a_multimodal_base(text, tmp_path, model_type):
    base = families.save_multimodal_model(tmp_path / "base", model_type)
    run = command.train(base, text, tmp_path / "run", RECIPE, 2, lora=3)
    tuned = load_adapter(base, run.folder / "adapter", kind=AutoModelForImageTextToText)
    merged = command.export(run.folder / "adapter", tmp_path / "merged")
    assert_same_logits(reference.load(merged, kind=AutoModelForImageTextToText), tuned, text)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_every_way_to_the_merged_model_scores_as_the_trained_one_did(base, text, tmp_path, quantize):
    held_out = tmp_path / "held out.txt"
    held_out.write_bytes(text.read_bytes()[:200].decode(errors="ignore").encode())
    options = {"lora": 3, "quantize": quantize, "val_data": held_out, "save_every": 4}
    run = command.train(base, text, tmp_path / "run", RECIPE, 2, **options)
    adapter = command.export(run.folder, tmp_path / "adapter", adapter=True)
    for name in ["adapter_config.json", "adapter_model.safetensors"]:
        assert (adapter / name).read_bytes() == (run.folder / "adapter" / name).read_bytes()
    for i, source in enumerate([run.folder, adapter]):
        merged = load_file(command.export(source, tmp_path / str(i)) / "model.safetensors")
        torch.testing.assert_close(merged, run.weights(), rtol=0, atol=0)
    for model in [run.model, adapter]:
        assert command.evaluate(model, held_out, 3, seq_len=17)["loss"] == close_to(run.metrics()[-1]["val_loss"])
    further = command.train(adapter, text, tmp_path / "further", RECIPE.but(steps=1), None, val_data=held_out)
    assert further.metrics()[0]["initial_val_loss"] == close_to(run.metrics()[-1]["val_loss"])


def test_a_gguf_file_has_the_merged_weights(text, tmp_path):
    save_case(tmp_path / "base", "qwen3")
    run = command.train(tmp_path / "base", text, tmp_path / "run", RECIPE, 2, lora=3, quantize="nf4", save_every=4)
    for i, source in enumerate([run.folder, run.folder / "adapter"]):
        export(source, tmp_path / f"{i}.gguf")
        stored = Gguf(tmp_path / f"{i}.gguf").tensors["blk.1.ffn_up.weight"]
        assert stored.equal(run.weights()["model.layers.1.mlp.up_proj.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_emulator)])
def test_qlora_is_lora_over_the_values_of_bitsandbytes(base, text, tmp_path, monkeypatch, device):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    monkeypatch.setenv("FSDP_CUDA_PLUGIN", str(EMULATOR))
    weights = {name: weight.float() for name, weight in load_file(base / "model.safetensors").items()}
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            weights[name] = dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    unmoved = RECIPE.but(steps=1, lr=0, min_lr=0)
    first = command.train(base, text, tmp_path / "first", unmoved, 3, lora=3, quantize="nf4", device=device)
    torch.testing.assert_close(first.weights(), weights, rtol=0, atol=0)

    run = command.train(base, text, tmp_path / "run", RECIPE, 3, lora=3, quantize="nf4", device=device)
    assert_same_tuning(
        run, first.model, train_in_peft(load_adapter(first.model, first.folder / "adapter"), text, RECIPE)
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"next_years_variant": 3}, "next_years_variant"),
        ({"r": 4}, "at rank 4"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path"),
        ({}, "lora_embedding_A"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(base, text, tmp_path, change, named):
    start = save_adapter(base, tmp_path / "start")
    config, weights = start / "adapter_config.json", start / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    if not change:
        save_file(
            load_file(weights) | {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(3, 256)}, weights
        )
    words = [command.EXECUTABLE, "eval", "--model", start, "--data", text]
    result = subprocess.run(words, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 1
    assert named in result.stderr
