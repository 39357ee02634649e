import functools
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, Qwen2Config

import command
import families
import reference
from compare import assert_same_training, close_to
from reference import ADAMW, SGD, random_model_of

BRIEF = SGD.but(steps=3, warmup=0)
SIZES = {key: value for key, value in families.SIZES.items() if key != "pad_token_id"} | {"max_position_embeddings": 37}
# Of the five pairs of a head of 10, this keeps one, blends two and stretches two.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CONFIGS = {
    "llama3": lambda: LlamaConfig(**SIZES, head_dim=10, rope_parameters=dict(LLAMA3_ROPE), pad_token_id=ord(" ")),
    "tied llama": lambda: LlamaConfig(**SIZES, tie_word_embeddings=True, rms_norm_eps=1e-2, pad_token_id=ord(" ")),
    "qwen2": lambda: Qwen2Config(**SIZES, rope_parameters={"rope_type": "default", "rope_theta": 20.0}),
}


def assert_trains_like_transformers(folder, text, tmp_path):
    run = command.train(folder, text, tmp_path / "run", BRIEF, ranks=3)
    assert_same_training(run, reference.train(reference.load(folder), text.read_bytes(), BRIEF))
    return run


@pytest.fixture(scope="module", params=CONFIGS)
def start(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    random_model_of(CONFIGS[request.param]()).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run_on(start, text, tmp_path_factory):
    return functools.cache(lambda ranks: command.train(start, text, tmp_path_factory.mktemp("out") / "run", SGD, ranks))


@pytest.fixture(scope="module")
def trained(start, text):
    model = reference.load(start)
    return model, reference.train(model, text.read_bytes(), SGD)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ten_steps_match_pytorch(run_on, trained, ranks):
    assert_same_training(run_on(ranks), trained[1])


def test_any_number_of_ranks_writes_the_same_bytes(run_on):
    assert len({(run_on(ranks).model / "model.safetensors").read_bytes() for ranks in (2, 3)}) == 1


def test_transformers_gets_the_same_logits_from_an_export(run_on, trained, text):
    exported = reference.load(run_on(2).model)
    assert exported.config.architectures == [type(trained[0]).__name__]
    actual, expected = (reference.logits_of(each, text.read_bytes(), 37) for each in (exported, trained[0]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_greedy_generation_matches_transformers(tmp_path):
    random_model_of(CONFIGS["llama3"]()).save_pretrained(tmp_path)
    prompt = torch.tensor([list(b"rank")])
    expected = reference.load(tmp_path).generate(prompt, max_new_tokens=28, do_sample=False)[0]
    assert len(expected.unique()) > 9
    printed = command.fsdp("generate", 2, model=tmp_path, prompt="rank", tokens=28, temperature=0)
    assert printed == bytes(expected.tolist()) + b"\n"


def test_biases_and_a_single_key_match_pytorch(text, tmp_path):
    config = LlamaConfig(**SIZES | {"num_key_value_heads": 1}, attention_bias=True, mlp_bias=True)
    random_model_of(config).save_pretrained(tmp_path / "start")
    assert_trains_like_transformers(tmp_path / "start", text, tmp_path)


@pytest.mark.parametrize("scaling", [{"type": "linear", "factor": 3}, LLAMA3_ROPE], ids=["linear", "llama3"])
def test_rope_as_transformers_4_spells_it(text, tmp_path, scaling):
    random_model_of(CONFIGS["llama3"]()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 40, "rope_scaling": {key: each for key, each in scaling.items() if key != "rope_theta"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loss = reference.mean_loss_of_stream(reference.load(tmp_path), text.read_bytes(), 37)
    assert command.evaluate(tmp_path, text, ranks=2)["loss"] == close_to(loss.item())


@pytest.mark.parametrize(("family", "dtype"), [("llama3", torch.bfloat16), ("qwen2", torch.float16)], ids=str)
def test_a_16_bit_checkpoint_in_several_files_trains_in_fp32(text, tmp_path, family, dtype):
    folder = tmp_path / "start"
    random_model_of(CONFIGS[family]()).to(dtype).save_pretrained(folder, max_shard_size="20KB")
    parts = list(folder.glob("*.safetensors"))
    assert len(parts) > 2
    assert {tensor.dtype for part in parts for tensor in load_file(part).values()} == {dtype}
    run = assert_trains_like_transformers(folder, text, tmp_path)
    assert reference.load(run.model, dtype="auto").dtype == torch.float32


def test_transformers_computes_the_same_loss_from_a_trained_preset(text, tmp_path):
    export = command.train("llama-nano", text, tmp_path / "run", ADAMW.but(lr=2e-3), ranks=2).model
    loss = reference.mean_loss_of_stream(reference.load(export), text.read_bytes(), 64)
    assert command.evaluate(export, text, ranks=2)["loss"] == close_to(loss.item())
