"""DPO against its formula in fp64, and against TRL."""

import copy
import random

import pytest
import torch
import transformers

import command
import families
import reference
from compare import assert_same_metrics, assert_same_tensors
from reference import IGNORED, SGD
from test_llama import SIZES
from test_lora import EMULATOR, load_adapter, needs_emulator, save_adapter
from text_models import save_model, write_records

RECIPE = SGD.but(steps=4, warmup=0, lr=0.02, seq_len=37)
BETA = 0.3


def draw_pairs(count, words):
    chance = random.Random(0)

    def passage(most):
        return "".join(chance.choices(words, k=chance.randint(1, most)))

    return [{"prompt": passage(6), "chosen": passage(9), "rejected": passage(9)} for _ in range(count)]


# Some answers are cut to the recipe's length.
PAIRS = draw_pairs(17, ["a ", "rank ", "shards ", "it. "])
PAIRS = [pair | {"prompt": pair["prompt"][:30]} for pair in PAIRS]


def log_probability(model, pair, answer):
    """A model that reads bytes ends an answer with a zero byte."""
    ids = [*(pair["prompt"] + pair[answer]).encode(), 0][: RECIPE.seq_len + 1]
    labels = [IGNORED] * len(pair["prompt"]) + ids[len(pair["prompt"]) :]
    logits = model(torch.tensor([ids[:-1]])).logits[0]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")


def train_by_the_formula(model, recipe):
    start, rewards = copy.deepcopy(model).requires_grad_(False), []

    def reward(pair, answer):
        return BETA * (log_probability(model, pair, answer) - log_probability(start, pair, answer))

    def loss_of(chosen):
        both = torch.stack([reward(PAIRS[i], answer) for i in chosen for answer in ("chosen", "rejected")]).view(-1, 2)
        rewards.append(both.detach())
        return -torch.nn.functional.logsigmoid(both[:, 0] - both[:, 1]).mean()

    with reference.InFp64():
        return reference.optimize(model, loss_of, len(PAIRS), recipe), rewards


@pytest.mark.parametrize(
    ("start", "ranks", "options"),
    [
        ("model", None, {}),
        ("model", 3, {"recompute": True}),
        ("new adapter", 2, {"recompute": True}),
        ("trained adapter", 4, {}),
        pytest.param("model", 3, {"device": "cuda"}, marks=needs_emulator),
        pytest.param("new adapter", 2, {"device": "cuda"}, marks=[needs_emulator, pytest.mark.slow]),
    ],
)
def test_the_reference_is_the_starting_model(tmp_path, monkeypatch, start, ranks, options):
    monkeypatch.setenv("FSDP_CUDA_PLUGIN", str(EMULATOR))
    base = model = families.save_model(tmp_path / "base", "qwen3", attention_dropout=0.5)
    data, options = write_records(tmp_path / "pairs.jsonl", PAIRS), options | {"dpo_beta": BETA, "dropout": None}
    if start == "new adapter":
        options["lora"] = 3
        unmoved = command.train(base, data, tmp_path / "first", RECIPE.but(steps=1, lr=0, min_lr=0), None, **options)
        oracle = load_adapter(base, unmoved.folder / "adapter")
    elif start == "trained adapter":
        model = save_adapter(base, tmp_path / "start")
        oracle = load_adapter(base, model)
    else:
        oracle = reference.load(base)
    frozen = [name for name, _ in oracle.named_parameters() if start != "model" and "lora_" not in name]
    expected, rewards = train_by_the_formula(oracle, RECIPE.but(freeze=frozen))

    run = command.train(model, data, tmp_path / "run", RECIPE, ranks, **options)
    assert ("scoring" in run.log) == (start != "new adapter")
    # A margin is a difference of sums of about 100, which fp32 holds to 1e-5.
    assert_same_metrics(run, expected, loss_tolerance=2e-5, norm_tolerance=2e-5)
    for line, both in zip(run.metrics()[1:], rewards[1:], strict=True):
        margins = both[:, 0] - both[:, 1]
        wanted = [*both.mean(0).tolist(), margins.mean().item(), (margins > 0).double().mean().item()]
        found = [line[f"reward_{name}"] for name in ("chosen", "rejected", "margin", "accuracy")]
        assert found == pytest.approx(wanted, abs=2e-5)
    adapter = run.folder / "adapter"
    trained = (
        reference.load(run.model, torch.float32) if start == "model" else load_adapter(base, adapter, torch.float32)
    )
    assert_same_tensors(reference.snapshot(trained), expected, tolerance=1e-4)


@pytest.mark.slow
def test_the_first_losses_are_trls(tmp_path):
    import datasets
    import trl

    tokenizer = save_model(tmp_path / "base", "qwen2")
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 128})
    config.eos_token_id = tokenizer.eos_token_id
    reference.random_model_of(config).save_pretrained(tmp_path / "base")
    pairs = draw_pairs(16, [" the", " king", " will", " speak", " hear", " men"])
    recipe = SGD.but(steps=4, warmup=0, lr=0.02, min_lr=0.02, schedule="constant", momentum=0, weight_decay=0)
    recipe = recipe.but(global_batch=4, seq_len=128)
    run = command.train(tmp_path / "base", write_records(tmp_path / "pairs.jsonl", pairs), tmp_path / "run", recipe, 2)

    settings = {"max_steps": 4, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.02}
    settings |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none"}
    trainer = trl.DPOTrainer(
        reference.load(tmp_path / "base", torch.float32),
        args=trl.DPOConfig(tmp_path / "trl", **settings),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    trainer.train()
    for ours, theirs in [("loss", "loss"), ("reward_margin", "rewards/margins"), ("reward_chosen", "rewards/chosen")]:
        expected = [float(line[theirs]) for line in trainer.state.log_history[:4]]
        assert [line[ours] for line in run.metrics()] == pytest.approx(expected, abs=2e-5), ours
