import itertools
import json
import random
import shutil

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import command
import reference
from compare import assert_same_training, close_to
from reference import IGNORED, SGD, mean_loss_of_records
from text_models import CHATML, LLAMA, hard_text, save_model, tokenize, write_records

# Each has the features of its family's templates.
TEMPLATES = {
    "smollm2": (
        "{% for m in messages %}{% if loop.first and messages[0]['role'] != 'system' %}"
        "{{ '<|im_start|>system\nYou are small.<|im_end|>\n' }}{% endif %}"
        "{{'<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>' + '\n'}}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "qwen2": r"""
{%- if tools %}
    {%- for tool in tools %}{{- tool | tojson }}{%- endfor %}
{%- elif messages[0].role != "system" %}
<|im_start|>system
You are "helpful".<|im_end|>
{% endif %}
{%- for m in messages %}
    {%- if (m.role != "tool") and not m.tool_calls or messages[loop.index0 - 1].role == "tool" %}
        {{- '<|im_start|>' ~ m.role + '\n' + m.content + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
""",
    "llama3": r"""{{- bos_token }}
{%- if not year is defined %}
    {%- set year = strftime_now("%Y") if strftime_now is defined else "unknown" %}
{%- endif %}

{#- A system turn always comes first. #}
{%- set system = "" %}
{%- if messages[0]['role'] == 'system' %}
    {%- set system = messages[0]['content']|trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
{%- if tools is not none and messages | length != 0 %}{{ raise_exception("no tools") }}{% endif %}
{{- "<|start_header_id|>system<|end_header_id|>\n\nYear: " + year + "\n\n" + system + "<|eot_id|>" -}}
{%- for m in messages %}
    {%- if not (m.role == 'ipython' or 'tool_calls' in m) %}
        {{- '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n'+ m.content | trim + '<|eot_id|>' }}
    {%- endif %}
{%- endfor %}
""",
}


def make_chats(count):
    def says(role, seed):
        words = hard_text(6, seed)
        for marker in CHATML + LLAMA:
            words = words.replace(marker, "")
        return {"role": role, "content": words}

    orders = [
        ["user", "assistant"],
        ["system", "user", "assistant", "user", "assistant"],
        ["user", "assistant", "user"],
    ]
    return [[says(role, 10 * i + j) for j, role in enumerate(orders[i % 3])] for i in range(count)]


def expected_chat(tokenizer, chat, header, end):
    """A target is a token that reaches into an assistant's words or the marker after them."""
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    ids = tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
    starts = [i + len(header) for i in range(len(text)) if text.startswith(header, i)]
    turns = [(start, text.index(end, start) + len(end)) for start in starts]
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    is_target = [any(first < stop and last > start for start, stop in turns) for first, last in offsets]
    return {"input_ids": ids, "labels": [t if keep else IGNORED for t, keep in zip(ids, is_target, strict=True)]}


def ended_by_zero_byte(sample):
    """A model that reads bytes has no token for the end of a turn, so a zero follows its last answer."""
    length = max(i for i, label in enumerate(sample["labels"]) if label != IGNORED) + 1
    return {key: [*tokens[:length], 0] for key, tokens in sample.items()}


def assert_same_chats(folder, tokenizer, tmp_path, llama=False, end=lambda sample: sample):
    chats = make_chats(300)
    markers = ("assistant<|end_header_id|>\n\n", "<|eot_id|>") if llama else ("<|im_start|>assistant\n", "<|im_end|>")
    found = tokenize(folder, write_records(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats]), ranks=2)
    assert found == [end(expected_chat(tokenizer, chat, *markers)) for chat in chats]


@pytest.mark.parametrize("family", TEMPLATES)
def test_chats_are_those_of_apply_chat_template(tmp_path, family, monkeypatch):
    monkeypatch.delenv("SOURCE_DATE_EPOCH", raising=False)
    tokenizer = save_model(tmp_path, family, TEMPLATES[family])
    if family == "smollm2":  # Where transformers 4 keeps it.
        settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATES[family]}))
        (tmp_path / "chat_template.jinja").unlink()
    assert_same_chats(tmp_path, tokenizer, tmp_path, llama=family == "llama3")


TOOL_TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.role == 'assistant' %}
        {%- generation %}
            {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
            {{- m.content }}
            {%- for call in m.tool_calls %}{{ '<tool>' + call.function | tojson }}{% endfor %}
            {{- '<|im_end|>' }}
        {%- endgeneration %}
    {%- else %}{{ m.content + '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""


def make_tool_chat(seed):
    """Returns a record in the form that transformers takes. Its tool has keys that no other record's has."""

    def words(index):
        text = "We" + hard_text(6, 10 * seed + index) + "."
        for marker in CHATML:
            text = text.replace(marker, "")
        return text

    arguments = {f"z{seed}": words(0), "amount": seed / 4, "also": [True, {"deep": seed}]}
    schema = {"type": "object", "properties": {key: {"description": words(1)} for key in arguments}}
    call = {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
    messages = [
        {"role": "user", "content": words(2)},
        {"role": "assistant", "content": "", "reasoning_content": words(3), "tool_calls": [call] * (1 + seed % 2)},
        {"role": "tool", "content": words(4)},
        {"role": "assistant", "content": words(5), "reasoning_content": words(6)},
    ]
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": {"name": "look_up", "parameters": schema}}],
    }


def as_sharegpt(record):
    question, calls, result, answer = record["messages"]
    functions = json.dumps([call["function"] for call in calls["tool_calls"]])
    turns = [
        {"from": "human", "value": question["content"]},
        {"from": "function_call", "value": functions, "reasoning": calls["reasoning_content"]},
        {"from": "observation", "value": result["content"]},
        {
            "from": "gpt",
            "value": [{"type": "text", "text": answer["content"]}],
            "thinking": answer["reasoning_content"],
        },
    ]
    return {"conversations": turns, "tools": json.dumps([tool["function"] for tool in record["tools"]])}


def as_pandas_row(record):
    """Writing a CSV file, pandas gives each list to repr."""
    first, *rest = record["messages"]
    return {"Prompt": repr([first]), "Completion": repr(rest), "Tools": repr(record["tools"])}


def test_tools_and_reasoning_in_any_shape_are_those_of_apply_chat_template(tmp_path):
    tokenizer, records = save_model(tmp_path, "qwen2", TOOL_TEMPLATE), [make_tool_chat(seed) for seed in range(40)]
    expected = []
    for record in records:
        sample = tokenizer.apply_chat_template(
            record["messages"], tools=record["tools"], return_dict=True, return_assistant_tokens_mask=True
        )
        labels = [t if keep else IGNORED for t, keep in zip(sample.input_ids, sample.assistant_masks, strict=True)]
        expected.append({"input_ids": sample.input_ids, "labels": labels})
    shapes = [records, map(as_sharegpt, records), map(as_pandas_row, records), expected]
    assert tokenize(tmp_path, write_records(tmp_path / "all.jsonl", itertools.chain(*shapes))) == expected * len(shapes)


def test_the_date_can_be_fixed(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1000000000")
    tokenizer, chat = save_model(tmp_path, "llama3", TEMPLATES["llama3"]), make_chats(1)[0]
    [found] = tokenize(tmp_path, write_records(tmp_path / "chat.jsonl", [{"messages": chat}]))
    assert found["input_ids"] == tokenizer.apply_chat_template(chat, year="2001", return_dict=True)["input_ids"]


@pytest.mark.slow
def test_smollm2_chats_are_those_of_apply_chat_template(tmp_path):
    reference.random_model().config.save_pretrained(tmp_path)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), tmp_path)
    # AutoTokenizer would put GPT-2's pre-tokenizer in place of the file's.
    assert_same_chats(tmp_path, PreTrainedTokenizerFast.from_pretrained(tmp_path), tmp_path)


def test_a_preset_exports_the_template_and_the_end_of_text_that_it_was_trained_with(tmp_path):
    data = write_records(tmp_path / "data.jsonl", [{"messages": make_chats(1)[0]}, {"text": "é"}])
    run = command.train("gpt-nano", data, tmp_path / "run", SGD.but(steps=1, seq_len=64), ranks=2)
    assert tokenize(run.model, data) == tokenize("gpt-nano", data)
    assert tokenize(run.model, data)[1]["input_ids"] == [0xC3, 0xA9, 0]
    assert reference.load(run.model).generation_config.eos_token_id == 0
    assert_same_chats(run.model, AutoTokenizer.from_pretrained(run.model), tmp_path, end=ended_by_zero_byte)


def labelled(tokenizer, record, length):
    """A target is a token of the joined text that reaches past the prompt. Special tokens at its ends come once."""
    prompt, answer = record.get("prompt", ""), record.get("completion", record.get("text"))
    ended = answer.rstrip() if answer.rstrip().endswith(tokenizer.eos_token) else answer + tokenizer.eos_token
    start = "" if (prompt + ended).startswith(tokenizer.bos_token) else tokenizer.bos_token
    ids = tokenizer(start + prompt + ended, add_special_tokens=False).input_ids
    # Byte-level tokens are spelled with one character for each byte, and added ones here in ASCII.
    ends = itertools.accumulate(map(len, tokenizer.convert_ids_to_tokens(ids)))
    labels = [token if end > len((start + prompt).encode()) else IGNORED for token, end in zip(ids, ends, strict=True)]
    return ids[: length + 1], labels[: length + 1]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_uneven_records_train_and_validate_like_pytorch(tmp_path, ranks):
    folder, recipe, size = tmp_path / "start", SGD.but(steps=4, warmup=0, seq_len=35), random.Random(0).randrange
    tokenizer = save_model(folder, "llama3")
    records = [{"prompt": hard_text(size(16), i), "completion": hard_text(size(12), -i)} for i in range(16)]
    records[3:3] = [{"text": hard_text(size(30), i), "source": i} for i in range(3)]
    records[8:8] = [{"prompt": hard_text(100), "completion": "cut off"}]
    samples = [labelled(tokenizer, record, recipe.seq_len) for record in records]
    data = write_records(tmp_path / "my records.jsonl", records)
    parts = [write_records(tmp_path / f"{i}.jsonl", records[i : i + 5]) for i in range(0, 20, 5)]
    run = command.train(folder, parts[:3], tmp_path / "run", recipe, ranks, val_data=parts[3])

    model = reference.load(folder)
    with_targets = [(ids, labels) for ids, labels in samples[:15] if set(labels[1:]) - {IGNORED}]
    assert len(with_targets) < 15
    assert_same_training(run, reference.train_on_records(model, with_targets, recipe))
    assert run.metrics()[-1]["val_loss"] == close_to(mean_loss_of_records(model, samples[15:]).item())

    score = command.evaluate(run.model, data, ranks, seq_len=recipe.seq_len)
    assert score["loss"] == close_to(mean_loss_of_records(model, samples).item())
    assert score["targets"] == sum(label != IGNORED for _, labels in samples for label in labels[1:])
