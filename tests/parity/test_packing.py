"""Packed records against PyTorch, which takes them one by one, and the schedules against transformers'."""

import json
import random

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, get_linear_schedule_with_warmup, get_wsd_schedule

import command
import reference
from compare import assert_same_training, close_to
from reference import IGNORED, SGD, mean_loss_of_records
from test_llama import SIZES
from text_models import save_model, tokenize, write_records


def long_tailed_records(count):
    """Targets come in several runs, as in a chat. The longest come first, so a step needs more micro-batches."""
    chance, records = random.Random(0), []
    for length in sorted((min(38, 2 + int(6 * chance.lognormvariate(0, 1))) for _ in range(count)), reverse=True):
        ids = [chance.randrange(256) for _ in range(length)]
        labels = [token if i == length - 1 or (i > 0 and i % 7 > 2) else IGNORED for i, token in enumerate(ids)]
        records.append((ids, labels))
    return records


@pytest.mark.parametrize("tied", [False, True])
def test_packed_records_train_a_llama_as_pytorch_does_one_by_one(tmp_path, tied):
    start, records, recipe = tmp_path / "start", long_tailed_records(23), SGD.but(steps=5, warmup=0, seq_len=37)
    reference.random_model_of(LlamaConfig(**SIZES, tie_word_embeddings=tied)).save_pretrained(start)
    data = write_records(tmp_path / "data.jsonl", [{"input_ids": ids, "labels": labels} for ids, labels in records])
    run = command.train(start, data, tmp_path / "run", recipe, ranks=2, recompute=tied or None, val_data=data)

    model, first = reference.load(start), run.metrics()[0]
    assert first["initial_val_loss"] == close_to(mean_loss_of_records(model, records).item())
    assert first["tokens"] == sum(len(ids) - 1 for ids, _ in records[: recipe.global_batch])
    assert_same_training(run, reference.train_on_records(model, records, recipe))
    again = command.train(start, data, tmp_path / "again", recipe, ranks=3)
    assert (again.model / "model.safetensors").read_bytes() == (run.model / "model.safetensors").read_bytes()


@pytest.mark.parametrize("schedule", ["linear", "wsd"])
def test_a_decay_has_the_rates_of_transformers(model, text, tmp_path, schedule):
    recipe = SGD.but(steps=13, warmup="20%", schedule=schedule, min_lr=0)
    rates = [line["lr"] for line in command.train(model, text, tmp_path / "run", recipe, ranks=None).metrics()]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=recipe.lr)
    if schedule == "linear":
        theirs = get_linear_schedule_with_warmup(optimizer, 3, 13)
    else:
        theirs = get_wsd_schedule(optimizer, 3, 3, 13, decay_type="linear")
    # transformers spends its first step at a rate of 0, so its warm-up is one step behind.
    assert rates == pytest.approx([recipe.lr * theirs.lr_lambdas[0](step) for step in [1, 2, 3, *range(3, 13)]])


def test_a_base_model_exports_the_template_that_it_was_given_also_after_a_resume(tmp_path):
    base, out = tmp_path / "base", tmp_path / "run"
    save_model(base, "smollm2")
    chat = [{"role": "user", "content": "We are"}, {"role": "assistant", "content": " the king"}]
    data = write_records(tmp_path / "data.jsonl", [{"instruction": "We are", "output": " the king"}])
    command.train(base, data, out, SGD.but(steps=2, warmup=0, seq_len=37), 2, chat_template="chatml", stop_after=1)
    command.launch_fsdp("train", None, out=out, resume=True)

    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    [trained_on] = tokenize(base, data, chat_template="chatml")
    assert tokenizer.decode(trained_on["input_ids"]) == tokenizer.apply_chat_template(chat, tokenize=False)
    assert tokenize(out / "model", data) == [trained_on]
    stops = json.loads((out / "model/generation_config.json").read_text())["eos_token_id"]
    last_target = [label for label in trained_on["labels"] if label != IGNORED][-1]
    assert last_target in (stops if isinstance(stops, list) else [stops])
