import functools

import pytest

import command
import reference
from compare import assert_same_training, close_to
from reference import ADAMW, SGD

RANKS = [1, 2, 3, 4]


@pytest.fixture(scope="module", params=[SGD, ADAMW], ids=lambda recipe: recipe.optimizer)
def recipe(request):
    return request.param


@pytest.fixture(scope="module")
def expected(model, text, recipe):
    return reference.train(reference.load(model), text.read_bytes(), recipe)


@pytest.fixture(scope="module")
def run_on(model, text, recipe, tmp_path_factory):
    return functools.cache(
        lambda ranks: command.train(model, text, tmp_path_factory.mktemp("out") / "run", recipe, ranks)
    )


@pytest.mark.parametrize("ranks", RANKS)
def test_ten_steps_match_pytorch(run_on, expected, ranks):
    assert any(line["grad_norm"] > 1.1 * expected.recipe.clip for line in expected.metrics), "clipping is idle"
    assert_same_training(run_on(ranks), expected)


def test_any_number_of_ranks_writes_the_same_bytes(run_on):
    files = {ranks: (run_on(ranks).model / "model.safetensors").read_bytes() for ranks in RANKS}
    assert [ranks for ranks in RANKS if files[ranks] != files[1]] == []


@pytest.mark.parametrize(
    ("changed", "ranks"),
    [
        pytest.param(SGD.but(clip=0, lr=0.05, momentum=0, schedule="constant", min_lr=None), 2, id="no clipping"),
        pytest.param(SGD.but(global_batch=11, micro_batch=2, warmup=0), 4, id="an empty rank in the second round"),
        pytest.param(SGD.but(global_batch=1, micro_batch=1, seq_len=37), 3, id="one sample of the whole context"),
        pytest.param(ADAMW.but(freeze=["transformer.h.0.*", "*.wpe.*"]), 3, id="a frozen block"),
        pytest.param(SGD.but(freeze=["*.wte.weight", "*.mlp.c_fc.weight", "*.ln_1.bias"]), 2, id="frozen tensors"),
    ],
)
def test_other_settings_match_pytorch(model, text, tmp_path, changed, ranks):
    run = command.train(model, text, tmp_path / "run", changed, ranks)
    assert_same_training(run, reference.train(reference.load(model), text.read_bytes(), changed))


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": False},
        {"activation_function": "gelu", "n_inner": 45},
        {"n_head": 1, "n_layer": 3, "layer_norm_epsilon": 1e-2},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_other_architectures_match_pytorch(text, tmp_path, changes):
    folder = tmp_path / "start"
    reference.random_model(**changes).save_pretrained(folder)
    run = command.train(folder, text, tmp_path / "run", SGD, ranks=3)
    assert_same_training(run, reference.train(reference.load(folder), text.read_bytes(), SGD))
    exported = reference.load(run.model).config
    assert {key: getattr(exported, key) for key in changes} == changes


def test_validation_holds_out_the_end_of_the_data(model, text, tmp_path):
    tokens = text.read_bytes()
    kept = int(len(tokens) * 0.75)
    run = command.train(model, text, tmp_path / "run", SGD, ranks=3, val_fraction=0.25)
    trained = reference.load(model)
    assert_same_training(run, reference.train(trained, tokens[:kept], SGD))
    held_out = reference.mean_loss_of_stream(trained, tokens[kept:], SGD.seq_len)
    assert run.metrics()[-1]["val_loss"] == close_to(held_out.item())
