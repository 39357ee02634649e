import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2LMHeadModel

import command
import reference
from compare import assert_same_training, close_to
from reference import ADAMW, SGD

BRIEF = SGD.but(steps=3, warmup=0)


def assert_trains_like(oracle, folder, text, tmp_path):
    run = command.train(folder, text, tmp_path / "run", BRIEF, ranks=3)
    assert_same_training(run, reference.train(oracle, text.read_bytes(), BRIEF))
    return run


@pytest.fixture(scope="module")
def export(text, tmp_path_factory):
    """From a preset, so that no part of the configuration was written by transformers."""
    recipe = ADAMW.but(lr=2e-3)
    return command.train("gpt-nano", text, tmp_path_factory.mktemp("out") / "run", recipe, ranks=2).model


def test_transformers_computes_the_same_loss_from_an_export(export, text):
    oracle = reference.load(export)
    loss = reference.mean_loss_of_stream(oracle, text.read_bytes(), oracle.config.n_positions)
    assert command.evaluate(export, text, ranks=2)["loss"] == close_to(loss.item())
    assert type(oracle) is GPT2LMHeadModel


def test_the_exported_tokenizer_gives_bytes_as_ids(export):
    tokenizer = AutoTokenizer.from_pretrained(export)
    sample = " two  spaces , 'n' \r\n" + "".join(map(chr, range(0x800))) + "→ 漢字 🙂 <|endoftext|>"
    ids = tokenizer(sample).input_ids
    assert ids == list(sample.encode())
    assert tokenizer.decode(ids) == sample


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_checkpoint_trains_in_fp32(text, tmp_path, dtype):
    folder = tmp_path / "start"
    reference.random_model().to(dtype).save_pretrained(folder)
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {dtype}
    run = assert_trains_like(reference.load(folder), folder, text, tmp_path)
    assert reference.load(run.model, dtype="auto").dtype == torch.float32


def test_a_checkpoint_in_several_files_loads(model, text, tmp_path):
    folder = tmp_path / "start"
    reference.random_model().save_pretrained(folder, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_trains_like(reference.load(model), folder, text, tmp_path)


def test_a_checkpoint_with_bare_names_and_masks_loads(model, text, tmp_path):
    """OpenAI's own has this form."""
    oracle, folder = reference.load(model), tmp_path / "start"
    tensors = {name.removeprefix("transformer."): each for name, each in load_file(model / "model.safetensors").items()}
    for layer in range(oracle.config.n_layer):
        tensors[f"h.{layer}.attn.bias"] = torch.ones(1, 1, oracle.config.n_positions, oracle.config.n_positions).tril()
        tensors[f"h.{layer}.attn.masked_bias"] = torch.tensor(-1e4)
    oracle.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_trains_like(oracle, folder, text, tmp_path)


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "header"),
    [
        pytest.param(40_003, "<u2", None, id="headerless"),
        pytest.param(1003, "<u2", (20240520, 1), id="llm.c uint16"),
        pytest.param(70_001, "<u4", (20240801, 7), id="llm.c uint32"),
    ],
)
def test_token_files_train_like_pytorch(tmp_path, vocabulary, dtype, header):
    folder = tmp_path / "start"
    reference.random_model(vocab_size=vocabulary).save_pretrained(folder)
    tokens = [vocabulary - 1, 0, *np.random.default_rng(0).integers(vocabulary, size=300).tolist()]
    data = command.write_tokens(tmp_path / "tokens.bin", tokens, dtype, header)
    run = command.train(folder, data, tmp_path / "run", BRIEF, ranks=2)
    assert_same_training(run, reference.train(reference.load(folder), tokens, BRIEF))
