"""The files beside tokenizer.json change the tokens as they do in transformers, and an export stops where it should."""

import json

import pytest
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import command
import reference
from reference import ADAMW
from text_models import CHATML, save_model, write_records

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def ids_of(folder, text):
    data = write_records(folder / "data.jsonl", [{"text": text}])
    return json.loads(command.fsdp("tokenize", None, model=folder, data=data, json=True))["input_ids"]


@pytest.mark.parametrize("place", ["by id", "by name", "in the older files"])
def test_tokens_that_are_declared_beside_the_tokenizer_count(tmp_path, place):
    size = len(save_model(tmp_path, "qwen2"))
    update(tmp_path / "config.json", vocab_size=size + 8)
    (tmp_path / "model.safetensors").unlink()
    settings, special = tmp_path / "tokenizer_config.json", tmp_path / "special_tokens_map.json"
    if place == "by id":
        tokens = {size + 1: {"content": "<b>", "special": False}, size: {"content": "<a>", "special": True}}
        update(settings, added_tokens_decoder=tokens)
        update(special, eos_token=CHATML[0])
    elif place == "by name":
        update(settings, pad_token="<b>", extra_special_tokens=["<a>"])
    else:
        update(tmp_path / "added_tokens.json", **{"<a>": size, "<b>": size + 1})
        update(special, eos_token=CHATML[0])
    oracle, text = PreTrainedTokenizerFast.from_pretrained(tmp_path), "one<a> two <b>three"
    expected = [*oracle(text).input_ids, oracle.eos_token_id]
    assert {size, size + 1} <= set(expected)
    assert ids_of(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config.json", "split_special_tokens", True),
        ("tokenizer_config.json", "add_prefix_space", True),
        ("config.json", "is_causal", False),
    ],
)
def test_a_setting_that_is_not_supported_is_refused_by_name(tmp_path, file, key, value):
    save_model(tmp_path, "qwen2")
    update(tmp_path / file, **{key: value})
    with pytest.raises(AssertionError, match=f"error: .*{key}"):
        ids_of(tmp_path, "one")


def test_a_base_model_that_is_tuned_on_chats_stops_at_the_end_of_its_turn(tmp_path):
    folder = tmp_path / "base"
    end_of_text = save_model(folder, "qwen2", TEMPLATE, n_positions=64).convert_tokens_to_ids("<|endoftext|>")
    update(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    for name in ["config.json", "generation_config.json"]:
        update(folder / name, eos_token_id=end_of_text)
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    data = write_records(tmp_path / "chats.jsonl", [{"messages": chat}])
    recipe = ADAMW.but(steps=40, seq_len=40, global_batch=1, micro_batch=1)
    run = command.train(folder, data, tmp_path / "run", recipe, ranks=None, save_every=40)

    for export in (run.model, command.export(run.folder, tmp_path / "export")):
        tokenizer, model = AutoTokenizer.from_pretrained(export), reference.load(export)
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, tokenize=False)
        ids = tokenizer(prompt).input_ids
        answer = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
        assert tokenizer.decode(answer) == "A<|im_end|>"
        assert end_of_text in model.generation_config.eos_token_id
        printed = command.fsdp("generate", None, model=export, prompt=prompt, tokens=8, temperature=0)
        assert printed.decode() == prompt + "A\n"
