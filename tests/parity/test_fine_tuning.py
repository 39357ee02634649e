"""The whole job: a model and text go in, the run is stopped and resumed, and transformers loads what comes out."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import command
import reference
from compare import PUBLISHED_TOLERANCE, assert_same_metrics, assert_same_training
from reference import ADAMW, SGD


@pytest.mark.parametrize("recipe", [SGD, ADAMW], ids=lambda recipe: recipe.optimizer)
def test_a_run_that_changes_its_ranks_and_settings_on_the_way_matches_pytorch(model, text, tmp_path, recipe):
    out = tmp_path / "run"
    command.train(model, text, out, recipe, ranks=4, shard_size=2, stop_after=3)
    command.train(model, text, out, recipe, ranks=3, offload="disk", recompute=True, resume=True, stop_after=7)
    run = command.train(model, text, out, recipe, ranks=1, resume=True)
    assert_same_training(run, reference.train(reference.load(model), text.read_bytes(), recipe))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_transformers_loads_a_split_export_with_pytorchs_rounding(model, text, tmp_path, name, dtype):
    run = command.train(model, text, tmp_path / "run", SGD.but(steps=2, warmup=0), ranks=3, save_every=2)
    folder = command.export(run.folder, tmp_path / "export", dtype=name, rounding="nearest", max_file_size="20kB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    loaded = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    torch.testing.assert_close(loaded, {key: value.to(dtype) for key, value in run.weights().items()}, rtol=0, atol=0)


def assert_fine_tunes_like_pytorch(name, data, folder):
    source = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
    recipe = ADAMW.but(lr=1e-4, min_lr=1e-5, seq_len=24, global_batch=3, micro_batch=2)
    # The bound on the logits is for these whole samples. The quick tests cover a short last one.
    tokenizer, prose = PreTrainedTokenizerFast.from_pretrained(source), data.read_text(encoding="utf-8")
    while len(tokens := tokenizer(prose).input_ids) % recipe.seq_len != 1:
        prose = prose[:-1]
    data.write_text(prose, encoding="utf-8")
    command.train(name, data, folder / "run", recipe, ranks=2, timeout_s=900, stop_after=5)
    run = command.train(name, data, folder / "run", recipe, ranks=2, timeout_s=900, resume=True, keep=1)

    oracle = reference.load(source)
    expected = reference.train(oracle, tokens, recipe)
    assert_same_metrics(run, expected, PUBLISHED_TOLERANCE, PUBLISHED_TOLERANCE)
    wanted = reference.logits_of(oracle, tokens, recipe.seq_len)
    for export in (run.model, command.export(run.folder, folder / "export")):
        assert PreTrainedTokenizerFast.from_pretrained(export)(prose).input_ids == tokens
        logits = reference.logits_of(reference.load(export), tokens, recipe.seq_len)
        # Softmax ignores a shift of all logits, so its gradient is rounding noise, which AdamW scales up to steps.
        torch.testing.assert_close(logits.log_softmax(-1), wanted.log_softmax(-1), rtol=0, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_fine_tunes_from_the_hugging_face_cache(text, tmp_path, name):
    # The token that ends a turn is also SmolLM2's padding.
    data = tmp_path / "text.txt"
    data.write_text(text.read_text(encoding="utf-8").replace("\n", "<|im_end|>\n"), encoding="utf-8")
    assert_fine_tunes_like_pytorch(name, data, tmp_path)
