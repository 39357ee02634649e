import json
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import command
import reference
from compare import assert_same_training
from reference import SGD
from text_models import FAMILIES, hard_text, save_model, tokenize, write_records


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSDP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_same_ids(folder, tmp_path, ranks):
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = hard_text(150_000)  # Long enough to be cut into pieces, and cached.
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    assert tokenize(folder, tmp_path / "text.txt", ranks, threads=2) == [{"input_ids": oracle.encode(text).ids}]

    # Only records can hold carriage returns and zeros. They also try many starts and ends.
    texts = [hard_text(8, seed).replace("\t", "\r\n").replace("\x7f", "\0\r") for seed in range(2000)]
    records = tokenize(folder, write_records(tmp_path / "texts.jsonl", [{"text": each} for each in texts]), ranks)
    # A text that has the special token for its end already gets no second one.
    if end := oracle.get_added_tokens_decoder().get(records[0]["input_ids"][-1]):
        texts = [each[: each.rindex(end.content)] if each.rstrip().endswith(end.content) else each for each in texts]
    assert [each["input_ids"][:-1] for each in records] == [oracle.encode(each).ids for each in texts]


@pytest.mark.parametrize(("family", "ranks"), list(zip(FAMILIES, [1, 2, 3, 4], strict=True)))
def test_ids_are_those_of_the_tokenizers_library(tmp_path, cache, family, ranks):
    save_model(tmp_path / "model", family)
    assert_same_ids(tmp_path / "model", tmp_path, ranks)
    assert len(list(cache.glob("tokens/*"))) == 1


def test_ids_past_16_bits_and_merges_as_strings(tmp_path):
    save_model(tmp_path, "gpt2")
    file = json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = {f"unused{i}": i for i in range(65_000)} | {k: 65_000 + v for k, v in file["model"]["vocab"].items()}
    file["model"] |= {"vocab": vocabulary, "merges": [" ".join(pair) for pair in file["model"]["merges"]]}
    for token in file["added_tokens"]:
        token["id"] += 65_000
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    assert_same_ids(tmp_path, tmp_path, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers_give_the_same_ids(tmp_path, name):
    reference.random_model().config.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    shutil.copy(hf_hub_download(name, "tokenizer.json"), tmp_path)
    assert_same_ids(tmp_path, tmp_path, ranks=3)


def test_text_trains_like_pytorch_and_the_export_has_the_tokenizer(tmp_path):
    folder, text, recipe = tmp_path / "start", hard_text(300), SGD.but(steps=3, warmup=0)
    templates = {"default": "{{ messages[0].content }}", "other": "{{ bos_token }}"}
    tokenizer = save_model(folder, "llama3", templates)
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    run = command.train(folder, tmp_path / "text.txt", tmp_path / "run", recipe, ranks=2)
    assert_same_training(run, reference.train(reference.load(folder), tokenizer(text).input_ids, recipe))

    exported = AutoTokenizer.from_pretrained(run.model)
    assert (exported(text).input_ids, exported.chat_template) == (tokenizer(text).input_ids, templates)
    for name in ["generation_config.json", "tokenizer_config.json", "tokenizer.json"]:
        assert (run.model / name).read_bytes() == (folder / name).read_bytes()


def test_generation_decodes_like_transformers_and_stops_at_the_end_of_text(tmp_path):
    tokenizer = save_model(tmp_path, "llama3", tie_word_embeddings=False)
    prompt = tokenizer("a naïve 漢").input_ids
    tokens = reference.load(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0].tolist()
    end = tokens[-4]
    assert tokens.index(end) > len(prompt) + 5
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    printed = command.fsdp("generate", 2, model=tmp_path, prompt="a naïve 漢", tokens=16, temperature=0)
    assert printed.decode(errors="replace") == tokenizer.decode(tokens[1 : tokens.index(end)]) + "\n"
