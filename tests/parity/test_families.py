"""Each family of decoders against transformers in fp64: training, exports and generation."""

import functools
import json
import os

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import command
import families
import reference
from compare import assert_same_metrics, assert_same_tensors, close_to
from reference import SGD
from test_packing import long_tailed_records
from text_models import write_records

# A stream's samples are longer than a chunk of the DeltaNet.
RECIPES = {
    "stream": SGD.but(steps=3, warmup=0, seq_len=71, lr=0.05),
    "records": SGD.but(steps=3, warmup=0, seq_len=37, lr=0.05),
}
RECORDS = long_tailed_records(23)
EMULATOR = command.EXECUTABLE.parents[1] / "tests/emulator/libfsdp_cuda_emulated.so"
# Streams without recomputation and records with it are quick, so that CI sees both sides of either choice.
CASES = [
    ("stream", False),
    ("records", True),
    pytest.param("stream", True, marks=pytest.mark.slow),
    pytest.param("records", False, marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def data(text, tmp_path_factory):
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in RECORDS]
    return {"stream": text, "records": write_records(tmp_path_factory.mktemp("data") / "data.jsonl", rows)}


@pytest.fixture(scope="module", params=families.SETTINGS)
def start(request, tmp_path_factory):
    return families.save_model(tmp_path_factory.mktemp("start"), request.param)


@pytest.fixture(scope="module")
def expected(start, text):
    @functools.cache
    def train(kind):
        model = reference.load(start)
        with reference.InFp64():
            if kind == "stream":
                return reference.train(model, text.read_bytes(), RECIPES[kind])
            return reference.train_on_records(model, RECORDS, RECIPES[kind])

    return train


def assert_same_run(run, start, outcome, load=reference.load):
    """The export has the tensors of the folder that it started from, and transformers finds all that it expects."""
    assert_same_metrics(run, outcome)
    assert run.weights().keys() == load_file(start / "model.safetensors").keys()
    assert_same_tensors(reference.snapshot(load(run.model, torch.float32)), outcome)


@pytest.mark.parametrize(("kind", "recompute"), CASES)
def test_three_ranks_train_as_pytorch_does(start, data, expected, tmp_path, kind, recompute):
    run = command.train(start, data[kind], tmp_path / "run", RECIPES[kind], 3, recompute=recompute or None)
    assert_same_run(run, start, expected(kind))


@pytest.mark.slow
@pytest.mark.parametrize("kind", RECIPES)
def test_any_number_of_ranks_writes_the_same_bytes(start, data, tmp_path, kind):
    runs = [command.train(start, data[kind], tmp_path / str(ranks), RECIPES[kind], ranks) for ranks in (None, 2, 4)]
    assert len({(run.model / "model.safetensors").read_bytes() for run in runs}) == 1


@pytest.mark.slow
@pytest.mark.skipif(not EMULATOR.exists(), reason="the emulated GPU is built only where there is a CUDA toolkit")
@pytest.mark.parametrize(("kind", "recompute"), [("stream", True), ("records", False)])
def test_the_emulated_gpu_trains_as_pytorch_does(start, data, expected, tmp_path, monkeypatch, kind, recompute):
    monkeypatch.setenv("FSDP_CUDA_PLUGIN", os.fspath(EMULATOR))
    run = command.train(
        start, data[kind], tmp_path / "run", RECIPES[kind], 3, device="cuda", recompute=recompute or None
    )
    assert_same_run(run, start, expected(kind))


def test_greedy_generation_matches_transformers(start):
    """The oracle has no cache, and so takes LongRoPE's long frequencies for all positions once there are enough."""
    model, tokens = reference.load(start), list(b"rank")
    with torch.no_grad():
        for _ in range(20):
            logits = model(torch.tensor([tokens])).logits[0, -1]
            logits[tokens] *= torch.where(logits[tokens] < 0, 4, 1 / 4)
            tokens.append(logits.argmax().item())
    assert len(set(tokens)) > 15
    printed = command.fsdp("generate", None, model=start, prompt="rank", tokens=20, temperature=0, repetition_penalty=4)
    assert printed == bytes(tokens) + b"\n"


def test_the_balancing_loss_is_that_of_transformers_for_each_micro_batch(text, tmp_path):
    start = families.save_model(tmp_path / "start", "qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.3)
    model, recipe = reference.load(start), RECIPES["stream"].but(seq_len=17)
    samples, imbalances = reference.cut_samples(text.read_bytes(), recipe.seq_len), []

    def loss_of(chosen):
        imbalance = 0
        for part in samples[chosen].split(recipe.micro_batch):
            imbalance += load_balancing_loss_func(model(part[:, :-1]).router_logits, 7, 3) * len(part) / len(chosen)
        imbalances.append(imbalance.item())
        return reference.mean_loss(model, samples[chosen]) + 0.3 * imbalance

    first_loss = reference.mean_loss_of_stream(model, text.read_bytes(), recipe.seq_len).item()
    outcome = reference.optimize(model, loss_of, len(samples), recipe)
    run = command.train(start, text, tmp_path / "run", recipe, 3, recompute=True, val_data=text)
    assert_same_run(run, start, outcome)
    assert [line["balancing_loss"] for line in run.metrics()] == close_to(imbalances)
    assert all(1 < line["expert_load_max"] <= 7 / 3 and 0 <= line["experts_idle"] < 1 for line in run.metrics())
    assert run.metrics()[0]["initial_val_loss"] == close_to(first_loss)
    again = command.train(start, text, tmp_path / "again", recipe, 4)
    assert (again.model / "model.safetensors").read_bytes() == (run.model / "model.safetensors").read_bytes()


@pytest.mark.parametrize("model_type", families.MULTIMODAL)
def test_a_multimodal_model_trains_its_text_and_passes_on_the_rest(text, tmp_path, model_type):
    start, recipe = families.save_multimodal_model(tmp_path / "start", model_type), RECIPES["stream"]
    load = functools.partial(reference.load, kind=AutoModelForImageTextToText)
    run = command.train(start, text, tmp_path / "run", recipe, 2, save_every=3)
    assert_same_run(run, start, reference.train(load(start), text.read_bytes(), recipe), load)
    assert {parameter.dtype for parameter in load(run.model, "auto").parameters()} == {torch.float32}

    # A checkpoint holds all that its export needs.
    before = load_file(start / "model.safetensors")
    start.rename(tmp_path / "gone")
    export = command.export(run.folder / "checkpoints/step-3", tmp_path / "export", dtype="bf16")
    after, others = load_file(export / "model.safetensors"), [name for name in before if "vis" in name]
    assert others
    assert all(torch.equal(after[name], before[name]) for name in others)
    assert command.fsdp("generate", None, model=export, prompt="rank", tokens=2).startswith(b"rank")


def test_gemma_as_transformers_4_spells_it(text, tmp_path):
    families.save_model(tmp_path, "gemma3_text")
    config = json.loads((tmp_path / "config.json").read_text())
    config = {
        key: value
        for key, value in config.items()
        if key not in ("rope_parameters", "layer_types", "_sliding_window_pattern")
    }
    config |= {"rope_theta": 90, "rope_local_base_freq": 15, "sliding_window_pattern": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}))
    loss = reference.mean_loss_of_stream(reference.load(tmp_path), text.read_bytes(), 80)
    assert command.evaluate(tmp_path, text, ranks=None)["loss"] == close_to(loss.item())
