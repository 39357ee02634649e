import math

import pytest
import torch

import command
import reference
from compare import LOSS_TOLERANCE, close_to


@pytest.mark.parametrize(
    ("ranks", "seq_len", "micro_batch"),
    [(1, None, None), (3, 17, 5), (4, 37, 8)],
    ids=["defaults", "uneven", "idle rank"],
)
def test_evaluation_counts_every_target_once(model, text, ranks, seq_len, micro_batch):
    oracle = reference.load(model)
    loss = reference.mean_loss_of_stream(oracle, text.read_bytes(), seq_len or oracle.config.n_positions).item()
    assert command.evaluate(model, text, ranks, seq_len=seq_len, micro_batch=micro_batch) == {
        "loss": close_to(loss),
        "perplexity": pytest.approx(math.exp(loss), rel=LOSS_TOLERANCE * loss),
        "targets": len(text.read_bytes()) - 1,
    }


@pytest.mark.parametrize("ranks", [1, 3])
def test_greedy_generation_matches_transformers(tmp_path, ranks):
    # With a tied head, a random model mostly repeats its last token, which would test little.
    reference.random_model(tie_word_embeddings=False).save_pretrained(tmp_path)
    prompt, tokens = "a naïve", 28
    expected = reference.load(tmp_path).generate(
        torch.tensor([list(prompt.encode())]), max_new_tokens=tokens, do_sample=False
    )[0]
    assert len(expected[-tokens:].unique()) > 5
    printed = command.fsdp("generate", ranks, model=tmp_path, prompt=prompt, tokens=tokens, temperature=0)
    assert printed == bytes(expected.tolist()) + b"\n"
